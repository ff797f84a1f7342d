"""Reads starting values from files of three kinds, told apart by content. Each has its own matching rule.

| safetensors | by tensor name; a name that the model lacks is refused |
| Caffe       | by layer name; other layers are passed over            |
| SINGA       | by tensor name; other names are passed over            |

In all of them a tensor may be absent.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats, TensorSpec
from pscluster.common.spec.validate import suggest
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.engine.graph.caffe_weights import KEY, match_caffemodel
from pscluster.worker.engine.graph.phases import Structure
from pscluster.worker.proto.binary import Malformed
from pscluster.worker.proto.singa import is_checkpoint, read_checkpoint

DTYPES = ("F16", "F32", "F64")

Readers = dict[str, Callable[[], Floats]]


@contextmanager
def open_weights(paths: Sequence[str], graph: Structure) -> Iterator[Readers]:
    """Checks headers and lengths, and gives a reader for each of the graph's tensors that a file has."""
    readers: Readers = {}
    with ExitStack() as stack:
        for path in paths:
            if not os.path.isfile(path):
                raise InputError(f"there is no file {path}", key=KEY)
            try:
                readers |= _open(path, graph, stack)
            except Malformed as error:
                raise InputError(f"{path} {error}; fetch or write it again", key=KEY) from None
        yield readers


def _open(path: str, graph: Structure, stack: ExitStack) -> Readers:
    try:
        with open(path, "rb") as file:
            head = file.read(9)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", key=KEY) from None
    if head[5:] == b"\0\0\0{" or path.endswith(".safetensors"):
        try:
            opened = stack.enter_context(safe_open(path, framework="numpy"))
        except (SafetensorError, OSError) as error:
            problem = f"{path} is truncated, or is not a safetensors file ({error})"
            raise InputError(problem, key=KEY) from None
        return {name: partial(_read, opened, name) for name in _check_header(path, opened, graph.tensors)}
    if is_checkpoint(path):
        return _match_singa(path, graph.tensors)
    return match_caffemodel(path, graph)


def _match_singa(path: str, tensors: Sequence[TensorSpec]) -> Readers:
    """SINGA keeps filters as matrices, so only a tensor's number of values must agree."""
    saved, readers = read_checkpoint(path), Readers()
    for tensor in tensors:
        if (values := saved.get(tensor.name)) is None:
            continue
        if values.size != tensor.size:
            raise InputError(
                f"{tensor.name} is {describe(values.shape)} in {path} but {describe(tensor.shape)} in the "
                "model; change the layer to match, or give that tensor another name",
                key=KEY,
            )
        readers[tensor.name] = partial(np.array, values.reshape(tensor.shape), np.float32)
    return readers


def _read(file: Any, name: str) -> Floats:
    return np.array(file.get_tensor(name), np.float32)


def _check_header(path: str, file: Any, tensors: Sequence[TensorSpec]) -> set[str]:
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    # PyTorch saves a step counter beside batch norm's statistics. With a fixed momentum nothing reads it.
    norms = [name.removesuffix(".running_var") for name in shapes if name.endswith(".running_var")]
    counters = {f"{layer}.num_batches_tracked" for layer in norms}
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
