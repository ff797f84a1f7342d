"""What `job.batches` returns: an iterator that notices how the script leaves its loop."""

import dis
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

from pscluster.common.errors import InputError
from pscluster.worker.script.participant import Participant

_LEAVING = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")


def is_breaking(frame: FrameType | None) -> bool:
    """Returns whether `frame` is dropping a loop's iterator by `break` or `return`, and not by an exception.

    Those two do it with an instruction of their own, and so does the end of a `zip` or `islice` around it.
    Generators in between, such as a progress bar's, are passed over.
    """
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _LEAVING


class ScriptBatches:
    """Python tells an iterator nothing about `break`, but it closes a generator when that is dropped.

    If the script has dropped this object too, the loop is over for good. If it still holds it, as a named
    progress bar does, another loop may yet go on with it.
    """

    def __init__(
        self, passes: Generator[Any, None, None], participant: Participant, leave: Callable[[bool], None]
    ) -> None:
        """`leave` is called whenever the loop may be over, with whether an exception has ended it."""
        self._passes, self._participant, self._leave = passes, participant, leave
        self._left = self._closed = self._is_replaced = False
        participant.at_failure(self.close)

    def __next__(self) -> Any:
        if self._is_replaced:
            raise InputError(
                "job.batches was called inside a loop over job.batches(), and one loop must end before the "
                "next begins; to go over a validation set, use job.evaluate"
            )
        if self._closed:
            raise StopIteration
        self._left = False
        self._participant.enter_loop()
        try:
            return next(self._passes)
        except BaseException as end:
            self._closed = True
            self._note_leaving(raised=not isinstance(end, StopIteration))
            raise

    def __iter__(self) -> Iterator[Any]:
        try:
            while True:
                yield next(self)
        except StopIteration:
            return
        except GeneratorExit:
            breaking = is_breaking(sys._getframe().f_back)
            if breaking or (self._participant.loop and self._participant.loop.between_steps):
                self._note_leaving(raised=not breaking)
            if breaking and not self._closed:
                self._participant.leave_loop(for_good=False)
            raise

    def __del__(self) -> None:
        broke_off = self._participant.has_left_loop and not self._closed
        self.close()
        if broke_off:
            self._participant.leave_loop(for_good=True)

    def finish(self) -> None:
        """The script goes on to another loop, so this one is over, though the script still holds it."""
        if not self._closed and inspect.getgeneratorstate(self._passes) != inspect.GEN_CREATED:
            self._note_leaving(raised=False)
        self._left, self._is_replaced = True, not self._closed
        self.close()

    def close(self) -> None:
        """Ends the loader's processes, and takes back a pass that has not become a step."""
        self._closed = True
        self._passes.close()
        self._note_leaving(raised=True)

    def _note_leaving(self, *, raised: bool) -> None:
        if not self._left:
            self._left = True
            self._leave(raised)
