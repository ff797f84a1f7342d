"""Tensors of any type as the bytes of a safetensors file, and digests of those bytes."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.model.tensors import TensorSpec
from pscluster.common.stored.tensorfile import COPY_BYTES, Damaged, contents_in_memory, make_header

FLOATS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
DTYPES = FLOATS | {
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}
_DIGEST_WORDS = 1 << 20


def real(tensor: Tensor) -> Tensor:
    """Returns a complex tensor as pairs of real numbers, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def storable(tensor: Tensor) -> Tensor:
    """Returns a tensor of a type that safetensors has. It shares the memory of a plain dense one."""
    if tensor.is_quantized:
        return tensor.int_repr()
    tensor = tensor.detach().as_subclass(Tensor) if tensor.layout == torch.strided else tensor.to_dense()
    if tensor.dtype in DTYPES:
        return tensor
    return real(tensor) if tensor.is_complex() else tensor.view(torch.uint8)


def plain_parts(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields what an entry of a `state_dict` consists of. A quantised tensor may wrap several others."""
    if hasattr(value, "__tensor_flatten__"):
        for inner in value.__tensor_flatten__()[0]:
            yield from plain_parts(f"{name}.{inner}", getattr(value, inner))
    elif isinstance(value, Tensor):
        yield name, storable(value)
    elif isinstance(value, tuple):
        for number, item in enumerate(value):
            yield from plain_parts(f"{name}.{number}", item)
    elif not (value is None or isinstance(value, torch.dtype)):
        raise InputError(
            f"{name} is in the model's state_dict but is no parameter or buffer, so it cannot be kept in "
            "step; make it a buffer"
        )


def spec_of(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name, tuple(tensor.shape), dtype=DTYPES[tensor.dtype])


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    return (2 * torch.arange(_DIGEST_WORDS, device=device) + 1) * 0x2545F4914F6CDD1D


def digests(tensors: Iterable[Tensor]) -> list[int]:
    """Returns a hash of each tensor's bytes.

    It is computed on the tensor's device, and is the same on any.
    """
    totals = []
    for tensor in tensors:
        data, total = _bytes_of(tensor), torch.zeros((), dtype=torch.int64, device=tensor.device)
        for block in data.split(8 * _DIGEST_WORDS) if len(data) else ():
            if len(block) % 8 or block.storage_offset() % 8:
                block = torch.cat([block, block.new_zeros(-len(block) % 8)])
            words = block.view(torch.int64)
            total = (
                total * 31
                + (words >> 29).bitwise_xor_(words).mul_(_multipliers(data.device)[: len(words)]).sum()
            )
        totals.append(total)
    return torch.stack([total.to(totals[0].device) for total in totals]).tolist() if totals else []


class TensorBytes:
    """A safetensors file that is read straight from its tensors, so they must not change meanwhile."""

    def __init__(self, tensors: Mapping[str, Tensor], **metadata: str) -> None:
        self._tensors = tensors
        self._header, self._spans = make_header([spec_of(*pair) for pair in tensors.items()], **metadata)
        self.size = len(self._header) + sum(map(len, self._spans.values()))
        self._open: tuple[str, Tensor] | None = None

    def read(self, offset: int, count: int) -> bytes | None:
        parts = [self._header[offset : offset + count]]
        for name, span in self._spans.items():
            start, stop = max(span.start, offset), min(span.stop, offset + count)
            if start >= stop:
                continue
            if not (self._open and self._open[0] == name):
                if (tensor := self._tensor(name)) is None:
                    return None
                self._open = name, _bytes_of(tensor)
            parts.append(self._open[1][start - span.start : stop - span.start].cpu().numpy().tobytes())
        if offset + count >= self.size:
            self._open = None
        return b"".join(parts)

    def _tensor(self, name: str) -> Tensor | None:
        return self._tensors[name]


def write_tensors(tensors: Mapping[str, Tensor], target: Path) -> None:
    """Writes a safetensors file, whole or not at all. No more than a block of it is in memory at once."""
    content, partial = TensorBytes(tensors), target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.writelines(content.read(at, COPY_BYTES) or b"" for at in range(0, content.size, COPY_BYTES))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read_tensors(name: str, file: bytearray) -> dict[str, Tensor]:
    """Returns the tensors of a whole file, in its memory. An empty file has none. Raises JobFailed."""
    if not file:
        return {}
    data = torch.frombuffer(file, dtype=torch.uint8)
    try:
        contents = contents_in_memory(file)
    except Damaged as why:
        raise JobFailed(f"the {name} that this worker was sent {why}") from None
    return {
        spec.name: data[span.start : span.stop].view(_BY_NAME[spec.dtype]).view(spec.shape)
        for spec, span in contents.values()
    }


def text_tensor(text: bytes) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def tensor_text(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes().rstrip(b"\0")
