"""The script's `for` statement over a prepared loader: what its body calls, and what counts its batches."""

import ctypes
import dis
import functools
import gc
import inspect
import itertools
import sys
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple, Self

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.variables import script_frames

_COUNTING = (zip, itertools.islice, itertools.cycle, itertools.zip_longest)
_PASSING_ON = (*_COUNTING, enumerate, map, filter, itertools.chain, tuple)


@functools.lru_cache(maxsize=256)
def _body(code: CodeType, offset: int) -> tuple[range, frozenset[str]] | None:
    """Returns the lines of the `for` that takes its next item at this offset, and the names in its body."""
    instructions = list(dis.get_instructions(code))
    head = [own for own in instructions if own.offset <= offset][-1]
    if head.opname != "FOR_ITER":
        return None
    inside = [own for own in instructions if head.offset <= own.offset < head.argval]
    lines = [own.positions.lineno for own in inside if own.positions and own.positions.lineno]
    names = (own.argval for own in inside if own.opcode in dis.hasname)
    return range(min(lines), max(lines) + 1), frozenset(names)


class ForStatement(NamedTuple):
    """It keeps no frame, since that would keep the frame's tensors too."""

    frame_id: int
    code: CodeType
    lines: range
    names: frozenset[str]

    @classmethod
    def asking(cls) -> Self | None:
        """Returns the one that is asking for a batch, or None if that is a call of `next`.

        Generators in between, such as a progress bar's, are passed over.
        """
        for frame in script_frames():
            body = _body(frame.f_code, frame.f_lasti)
            if not frame.f_code.co_flags & inspect.CO_GENERATOR or (body and "backward" in body[1]):
                return cls(id(frame), frame.f_code, *body) if body else None
        return None

    def frame(self) -> FrameType | None:
        """Returns the statement's frame, if the present call comes from within the statement."""
        frame: FrameType | None = sys._getframe()
        while frame and not (id(frame) == self.frame_id and frame.f_code is self.code):
            frame = frame.f_back
        return frame if frame and frame.f_lineno in self.lines else None


def _is_pulling(thing: Any, depth: int = 8) -> bool:
    """Whether this iterator is fed by a generator that has led to the present call."""
    if type(thing) is GeneratorType:
        return thing.gi_running
    inner = gc.get_referents(thing) if depth and type(thing) in _PASSING_ON else ()
    return any(_is_pulling(own, depth - 1) for own in inner)


def _count_of(counter: Any) -> ctypes.c_ssize_t:
    """Returns the field of an `enumerate` that has its next number. Python gives no other way to set that."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value != counter.__reduce__()[1][1]:
        raise InputError("this Python's enumerate is not what pscluster knows; upgrade pscluster")
    return field


class Counters:
    """Owns the `enumerate` objects around one pass over a loader. Call it while the script asks for a batch.

    A step may be done again, and a joiner begins in the middle. Their counts must jump along.
    """

    def __init__(self, *, holds: bool) -> None:
        """Finding them takes a look at all objects. If it `holds` them instead, no `break` drops them."""
        self._holds, self._next = holds, 0
        self._held: list[Any] | None = None

    def check(self) -> None:
        """Raises InputError if something counts the batches that cannot be made to jump."""
        self._find()

    def move_to(self, number: int) -> None:
        """The batch that is about to be handed out has this number in the pass."""
        for own in self._find() if number != self._next else ():
            _count_of(own).value += number - self._next
        self._next = number + 1

    def _find(self) -> list[Any]:
        if self._held is not None:
            return self._held
        kinds = {enumerate, *_COUNTING}
        found = [own for own in gc.get_objects() if type(own) in kinds and _is_pulling(own)]
        for own in found:
            if type(own) is not enumerate:
                raise InputError(
                    f"the training loop goes through {type(own).__name__}(), which would lose its place when "
                    "a step is done again or a worker joins. Loop over the prepared loader itself, in "
                    "enumerate or tqdm if you like; leave it with break, and put paired data into one dataset"
                )
            _count_of(own)
        self._held = found if self._holds else None
        return found
