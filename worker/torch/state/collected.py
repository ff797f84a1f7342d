"""What a script collects in its variables as it trains: a list of scores, or a copy of its best weights."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.plain import from_plain, to_plain
from pscluster.worker.torch.state.variables import assign, key_of, script_frames, variables_of


def _containers() -> Iterator[tuple[str, Any]]:
    for frame in script_frames():
        for name, value in variables_of(frame).items():
            if isinstance(value, list | dict) and not name.startswith("_"):
                yield key_of(frame, name), value


def _is_empty(value: Any) -> bool:
    """A dict of empty lists counts too."""
    return not value or (
        isinstance(value, dict) and all(type(own) is list and not own for own in value.values())
    )


def _is_of_tensors(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(own, Tensor) for own in value.values())


def _edits(tensors: Mapping[str, Tensor]) -> int:
    return sum(0 if own.is_inference() else own._version for own in tensors.values())


class Collected:
    """Knows the script's lists and dicts as they were when its first loop began. The keeper calls it.

    Joiners and resumes get those that were empty then, and any copy of the model's tensors that has been made
    or changed since. Without that copy, a resumed script that loads its best weights would load its first.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._empty: set[str] = set()
        self._first: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        """For each dict of tensors, its first tensor and the count of all their edits."""

    def discover(self) -> None:
        for key, value in _containers():
            if _is_empty(value):
                self._empty.add(key)
            elif _is_of_tensors(value):
                self._first[key] = weakref.ref(next(iter(value.values()))), _edits(value)

    def export(self, tensors: dict[str, Tensor], most_values: int) -> dict[str, Any]:
        """Returns their plain values, and adds their tensors to `tensors`, uncopied."""
        of_model = self._model.state_dict()
        addresses = {own.data_ptr() for own in of_model.values() if type(own) is Tensor}
        exported = {}
        for key, value in _containers():
            is_copy = _is_of_tensors(value) and value.keys() <= of_model.keys() and self._is_new(key, value)
            if is_copy or (key in self._empty and not any(map(callable, tree_leaves(value)))):
                found: dict[str, Tensor] = {}
                with contextlib.suppress(InputError):  # It holds the script's own objects.
                    plain = to_plain(value, f"collected {key}", found)
                    is_shared = any(own.data_ptr() in addresses for own in found.values())
                    if not is_shared and sum(own.numel() for own in found.values()) <= most_values:
                        exported[key] = plain
                        tensors |= found
        return exported

    def load(self, exported: Mapping[str, Any], tensors: Mapping[str, Tensor], device: Any) -> None:
        for frame in script_frames() if exported else ():
            prefix, variables = key_of(frame, ""), variables_of(frame)
            for name in (key.removeprefix(prefix) for key in exported if key.startswith(prefix)):
                own, value = variables.get(name), from_plain(exported[prefix + name], tensors, device)
                self._first.pop(prefix + name, None)
                if isinstance(own, list) and isinstance(value, list):
                    own[:] = value  # Other code may hold it too.
                elif isinstance(own, dict) and isinstance(value, dict):
                    own.clear()
                    own.update(value)
                else:
                    assign(frame, name, value)

    def _is_new(self, key: str, value: Mapping[str, Tensor]) -> bool:
        first, edits = self._first.get(key, (lambda: None, 0))
        return first() is not next(iter(value.values())) or edits != _edits(value)
