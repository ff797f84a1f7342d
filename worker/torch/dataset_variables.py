"""The variables that a dataset's samples can depend on, found by looking through its objects."""

import dis
import functools
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

MAX_OBJECTS, MAX_ITEMS = 200, 32
"""How far the search goes: so many datasets and transforms, in lists and dicts of so many items."""

_PLAIN = (bool, int, float, str)


def _globals_read(function: Any) -> list[str]:
    instructions = dis.get_instructions(function)
    return [line.argval for line in instructions if line.opname == "LOAD_GLOBAL"]


class Namespaces:
    """The attributes of datasets and transforms, and the global variables that their code reads."""

    def __init__(self, *roots: Any) -> None:
        self._spaces: list[tuple[Mapping[str, Any], list[str] | None]] = []
        self._closures: list[Any] = []
        queue, seen = deque(roots), {id(root) for root in roots}
        for _ in range(MAX_OBJECTS):
            for value in self._open(queue.popleft()) if queue else ():
                items = value.values() if isinstance(value, dict) else value
                is_small = isinstance(value, list | tuple | dict) and len(value) <= MAX_ITEMS
                for item in items if is_small else [value]:
                    leads_on = isinstance(item, Dataset) or (callable(item) and not inspect.isclass(item))
                    if leads_on and id(item) not in seen:
                        seen.add(id(item))
                        queue.append(item)

    def _open(self, thing: Any) -> Iterator[Any]:
        """Notes where the variables of `thing` are, and yields their values."""
        if isinstance(thing, functools.partial):
            yield from (thing.func, thing.args, thing.keywords)
        elif inspect.ismethod(thing):
            yield thing.__func__
            yield from self._open(thing.__self__)
        elif inspect.isfunction(thing):
            if not (thing.__module__ or "").startswith(("torch.", "numpy.")):
                names = _globals_read(thing)
                self._spaces.append((thing.__globals__, names))
                self._closures += inspect.getclosurevars(thing).nonlocals.values()
                yield from map(thing.__globals__.get, names)
        elif hasattr(thing, "__dict__") and not (isinstance(thing, Tensor) or inspect.isclass(thing)):
            self._spaces.append((vars(thing), None))
            yield from list(vars(thing).values())
            yield from (getattr(type(thing), name, None) for name in ("__getitem__", "__call__", "forward"))

    def values(self) -> list[Any]:
        """Those that are there now. It takes a few microseconds."""
        found = [*self._closures]
        for space, names in self._spaces:
            found += space.values() if names is None else map(space.get, names)
        return found


class Watch:
    """Notices when a variable gets another value, or a list or dict another length."""

    def __init__(self, namespaces: Namespaces) -> None:
        self._namespaces = namespaces
        self._values = namespaces.values()
        self._lengths = [(value, len(value)) for value in self._values if isinstance(value, list | dict)]

    @property
    def changed(self) -> bool:
        now = self._namespaces.values()
        return (
            len(now) != len(self._values)
            or any(len(value) != length for value, length in self._lengths)
            or not all(
                old is new or (type(old) is type(new) and type(old) in _PLAIN and old == new)
                for old, new in zip(self._values, now, strict=True)
            )
        )
