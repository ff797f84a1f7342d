"""Reads starting values from a safetensors file. Unknown names are refused; absent ones are allowed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from pscluster.common.errors import InputError
from pscluster.common.spec.validate import suggest
from pscluster.common.tensors import Floats, TensorSpec
from pscluster.worker.engine.shapes import describe

KEY = ("model", "weights")
DTYPES = ("F16", "F32", "F64")


@contextmanager
def open_weights(
    path: str | None, tensors: Sequence[TensorSpec]
) -> Iterator[dict[str, Callable[[], Floats]]]:
    """Checks the header and the length, and gives a reader for each tensor in the file, if there is one."""
    if path is None:
        yield {}
        return
    if not Path(path).is_file():
        raise InputError(f"there is no file {path}", key=KEY)
    try:
        opened = safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is truncated, or is not a safetensors file ({error})", key=KEY) from None
    with opened as file:
        yield {name: partial(_read, file, name) for name in _check_header(path, file, tensors)}


def _read(file: Any, name: str) -> Floats:
    return np.array(file.get_tensor(name), np.float32)


def _check_header(path: str, file: Any, tensors: Sequence[TensorSpec]) -> set[str]:
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    # PyTorch saves a step counter beside batch norm's statistics. With a fixed momentum nothing reads it.
    counters = {
        name.removesuffix("running_var") + "num_batches_tracked"
        for name in shapes
        if name.endswith(".running_var")
    }
    names = set(file.keys()) - counters - {alias for tensor in tensors for alias in tensor.aliases}
    if not names:
        raise InputError(f"{path} holds no tensors", key=KEY)
    for name in sorted(names):
        if name not in shapes:
            hint = suggest(name, shapes, "model's tensors")
            raise InputError(f"{path} has a tensor {name!r} that the model does not; {hint}", key=KEY)
        entry = file.get_slice(name)
        if tuple(entry.get_shape()) != shapes[name]:
            raise InputError(
                f"{name} is {describe(entry.get_shape())} in {path} but {describe(shapes[name])} in the "
                "model; change the layer to match, or take that tensor out of the file",
                key=KEY,
            )
        if entry.get_dtype() not in DTYPES:
            raise InputError(f"{name} is {entry.get_dtype()} in {path}; save it as float32", key=KEY)
    return names
