"""Takes back what a script's hooks have done to their objects in a step that must be done again."""

from collections import deque
from typing import Any

TAIL = 256
"""A note has so many of a list's last items, and no dict or set that is larger."""


class Note:
    """The plain attributes of some objects at one moment. It is cheap enough to take in every step."""

    def __init__(self, things: list[Any], leave_out: frozenset[str] = frozenset()) -> None:
        self._values = [
            (vars(own), {name: value for name, value in vars(own).items() if name not in leave_out})
            for own in things
        ]
        self._leave_out = leave_out
        self._contents: list[tuple[Any, int, Any]] = []
        for _, values in self._values:
            for value in values.values():
                self._note(value, depth=2)

    def restore(self) -> None:
        for live, values in self._values:
            for name in live.keys() - values.keys() - self._leave_out:
                del live[name]
            live.update(values)
        for live, start, items in self._contents:
            if isinstance(live, list):
                live[start:] = items
            else:
                live.clear()
                live.extend(items) if isinstance(live, deque) else live.update(items)

    @property
    def holds(self) -> bool:
        """Whether no attribute has been set since, and no collection has another size."""
        return all(
            live.keys() - self._leave_out == values.keys()
            and all(live[name] is own for name, own in values.items())
            for live, values in self._values
        ) and all(len(live) == start + len(items) for live, start, items in self._contents)

    def _note(self, value: Any, depth: int) -> None:
        if isinstance(value, list):
            start = max(len(value) - TAIL, 0)
            self._contents.append((value, start, value[start:]))
        elif isinstance(value, dict | set | deque) and len(value) <= TAIL:
            self._contents.append((value, 0, dict(value) if isinstance(value, dict) else list(value)))
            for inner in value.values() if isinstance(value, dict) and depth else ():
                self._note(inner, depth - 1)
