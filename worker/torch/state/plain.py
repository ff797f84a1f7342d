"""Turns a `state_dict` into JSON's values and named tensors, and back. Nothing is ever pickled."""

import numbers
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pscluster.common.errors import InputError, JobFailed
from pscluster.worker.torch.state.files import storable

_TAG = "__type__"
MAX_DEPTH = 32
_DTYPES = {name: own for name, own in vars(torch).items() if isinstance(own, torch.dtype)}


def to_plain(value: Any, path: str, tensors: dict[str, Tensor] | None = None, depth: int = 0) -> Any:
    """Arrays go into `tensors`, uncopied, under their `path`. Without that, only single numbers can stay."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth > MAX_DEPTH:
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep; keep less there")

    def inner(item: Any, key: object) -> Any:
        return to_plain(item, f"{path}{'.' if tensors is None else '/'}{key}", tensors, depth + 1)

    if isinstance(value, list | tuple | set | deque):
        items = [inner(item, number) for number, item in enumerate(value)]
        if isinstance(value, deque):
            return {_TAG: "deque", "items": items, "maxlen": value.maxlen}
        return (
            items
            if isinstance(value, list)
            else {_TAG: "set" if isinstance(value, set) else "tuple", "items": items}
        )
    if isinstance(value, Mapping):
        # Functions are the script's code, which every worker has.
        pairs = {key: inner(item, key) for key, item in value.items() if not callable(item)}
        if type(value) is dict and all(isinstance(key, str) for key in pairs):
            return pairs
        items = [[to_plain(key, path), item] for key, item in pairs.items()]
        return {_TAG: "Counter" if isinstance(value, Counter) else "dict", "items": items}
    if isinstance(value, numbers.Real | np.bool_):
        return value.item() if isinstance(value, np.generic) else float(value)
    if isinstance(value, torch.dtype | torch.device):
        return {_TAG: type(value).__name__, "name": str(value).removeprefix("torch.")}
    if tensors is not None and isinstance(value, Tensor):
        tensors[path] = storable(value)
        return {
            _TAG: "tensor",
            "name": path,
            "on_gpu": value.is_cuda,
            "paired": value.dtype == torch.complex128,
        }
    if tensors is not None and isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[path] = torch.from_numpy(value.copy())
        return {_TAG: "array", "name": path}
    if isinstance(value, Tensor) and not value.dim():
        return value.item()
    allowed = (
        "numbers, strings, lists and dicts"
        if tensors is None
        else "tensors, numbers, strings, lists and dicts"
    )
    raise InputError(
        f"{path} is a {type(value).__name__}, which cannot be passed to a worker that joins later; "
        f"keep only {allowed} there"
    )


def from_plain(value: Any, tensors: Mapping[str, Tensor] | None = None, device: Any = "cpu") -> Any:
    """Returns new objects, with copies of the `tensors`. Those that were on a GPU go to `device`.

    Raises JobFailed for what `to_plain` cannot have made.
    """
    try:
        return _rebuilt(value, tensors or {}, device)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise JobFailed(f"the script's stored state is damaged: {error!r}") from None


def _rebuilt(value: Any, tensors: Mapping[str, Tensor], device: Any) -> Any:
    if isinstance(value, list):
        return [_rebuilt(item, tensors, device) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get(_TAG)
    if kind is None:
        return {key: _rebuilt(item, tensors, device) for key, item in value.items()}
    if kind in ("tensor", "array"):
        tensor = tensors[value["name"]].to(device if value.get("on_gpu") else "cpu", copy=True)
        return (
            tensor.numpy()
            if kind == "array"
            else torch.view_as_complex(tensor)
            if value["paired"]
            else tensor
        )
    if kind == "dtype":
        return _DTYPES[value["name"]]
    if kind == "device":
        return torch.device("cpu" if value["name"] == "cpu" else device)
    items = _rebuilt(value["items"], tensors, device)
    if kind == "deque":
        return deque(items, value["maxlen"])
    if kind in ("dict", "Counter"):
        return Counter(dict(items)) if kind == "Counter" else dict(items)
    return set(items) if kind == "set" else tuple(items)
