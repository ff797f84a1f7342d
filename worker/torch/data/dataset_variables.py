"""The variables that a dataset's samples can depend on, found by following the names in its code."""

import dis
import functools
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from torch import Tensor, nn

MAX_OBJECTS, MAX_ITEMS = 300, 32
"""How far the search goes: through so many objects, and lists and dicts of so many items."""

_PLAIN = (bool, int, float, str)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    """Yields the code of a function, and that of its comprehensions and lambdas."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


class DatasetVariables:
    """The attributes, dict items and globals that the code of some datasets and transforms names."""

    def __init__(self, *roots: Any) -> None:
        self._names: set[str] = set()
        self._spaces: list[tuple[Mapping[str, Any], list[str]]] = []
        self._classes: set[type] = {object, nn.Module}
        queue, seen = deque(roots), {id(root) for root in roots}
        for _ in range(MAX_OBJECTS):
            if not queue:
                break
            for value in self._open(queue.popleft()):
                if id(value) not in seen and value is not None and not isinstance(value, _PLAIN):
                    seen.add(id(value))
                    queue.append(value)

    def values(self) -> list[Any]:
        """Returns their present values, which takes a few microseconds."""
        return [space.get(name) for space, names in self._spaces for name in names]

    def _open(self, thing: Any) -> list[Any]:
        """Notes the variables of `thing`, and returns the objects to which it leads."""
        if isinstance(thing, functools.partial):
            return [thing.func, *thing.args, *thing.keywords.values()]
        if inspect.ismethod(thing):
            return [thing.__self__]
        if inspect.isfunction(thing):
            return [*self._read_code(thing), *inspect.getclosurevars(thing).nonlocals.values()]
        if isinstance(thing, list | tuple):
            return list(thing) if len(thing) <= MAX_ITEMS else []
        if isinstance(thing, dict):
            return self._note(
                thing, [key for key in thing if key in self._names] if len(thing) <= MAX_ITEMS else []
            )
        if isinstance(thing, Tensor | type) or inspect.ismodule(thing) or not hasattr(thing, "__dict__"):
            return []
        found = []
        self._note({"all": vars(thing)}, ["all"])  # A new attribute shows in the length of this dict.
        for kind in set(type(thing).__mro__) - self._classes:
            self._classes.add(kind)
            for method in filter(inspect.isfunction, vars(kind).values()):
                if method.__name__ != "__init__":
                    found += self._read_code(method)
        children = list(thing.children()) if isinstance(thing, nn.Module) else []
        return [
            *self._note(vars(thing), [name for name in vars(thing) if name in self._names]),
            *children,
            *found,
        ]

    def _read_code(self, function: Any) -> list[Any]:
        """Notes the names that the function uses. A library's globals are no business of the script's."""
        codes = list(_with_inner(function.__code__))
        for code in codes:
            self._names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
        if "site-packages" in function.__code__.co_filename:
            return []
        loads = (
            line for code in codes for line in dis.get_instructions(code) if line.opname == "LOAD_GLOBAL"
        )
        return self._note(function.__globals__, sorted({line.argval for line in loads}))

    def _note(self, space: Mapping[str, Any], names: list[str]) -> list[Any]:
        if names:
            self._spaces.append((space, names))
        return [space.get(name) for name in names]


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) in _PLAIN and bool(old == new)


class Watch:
    """Notices when one of the variables gets another value, or a list or dict another length."""

    def __init__(self, variables: DatasetVariables) -> None:
        self._variables = variables
        self._values = variables.values()
        self._lengths = [(value, len(value)) for value in self._values if isinstance(value, list | dict)]

    @property
    def changed(self) -> bool:
        resized = any(len(value) != length for value, length in self._lengths)
        return resized or not all(map(_is_same, self._values, self._variables.values()))
