"""A safetensors file that is written and read in pieces, as the float32 values in which tensors travel.

The `safetensors` library wants all tensors in memory at once, which a coordinator cannot afford.
"""

import contextlib
import hashlib
import json
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pscluster.common.model.tensors import ITEM_BYTES, Floats, TensorSpec

MAX_HEADER_BYTES, COPY_BYTES = 64 << 20, 8 << 20


def _width(tensor: TensorSpec) -> int:
    """Returns how many bytes of a file each float32 value that travels stands for."""
    return 1 if tensor.kind == "bytes" else ITEM_BYTES[tensor.dtype]


def _encode(tensor: TensorSpec, values: Floats) -> Any:
    if tensor.kind == "bytes":
        return values.astype(np.uint8)
    if tensor.dtype == "BF16":  # The upper half of a float32, rounded to the nearest even.
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return values.astype(np.float16) if tensor.dtype == "F16" else values


def _decode(tensor: TensorSpec, data: bytes) -> Floats:
    if tensor.kind == "bytes":
        return np.frombuffer(data, np.uint8).astype(np.float32)
    if tensor.dtype == "BF16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, np.float16 if tensor.dtype == "F16" else np.float32).astype(
        np.float32, copy=False
    )


def make_header(tensors: Sequence[TensorSpec], **metadata: str) -> tuple[bytes, dict[str, range]]:
    """Returns the start of a safetensors file, and which bytes of the file each name will have."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    spans, end = {}, 0
    for tensor in sorted(tensors, key=lambda tensor: -ITEM_BYTES[tensor.dtype]):  # So each is aligned.
        for name in (tensor.name, *tensor.aliases):
            start, end = end, end + _width(tensor) * tensor.size
            spans[name] = start, end
            entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": spans[name]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(len(header) + 8) % 64)
    header = struct.pack("<Q", len(header)) + header
    return header, {
        name: range(len(header) + start, len(header) + stop) for name, (start, stop) in spans.items()
    }


class Header(NamedTuple):
    tensors: dict[str, tuple[TensorSpec, range]]
    """By name, each tensor and its bytes in the file."""
    metadata: dict[str, str]


def read_header(read: Callable[[int], bytes]) -> Header:
    """`read` gives a file's next bytes. The file is not checked, so it must be one that we have written."""
    (length,) = struct.unpack("<Q", read(8))
    entries = json.loads(read(min(length, MAX_HEADER_BYTES)))
    metadata, tensors = entries.pop("__metadata__", {}), {}
    for name, entry in entries.items():
        start, stop = (8 + length + offset for offset in entry["data_offsets"])
        tensors[name] = TensorSpec(name, tuple(entry["shape"]), dtype=entry["dtype"]), range(start, stop)
    return Header(tensors, metadata)


def merge(paths: Sequence[Path], target: Path) -> None:
    """Writes the tensors of several files into one. Of two with one name, the later counts."""
    with contextlib.ExitStack() as stack:
        sources: dict[str, tuple[Any, TensorSpec, range]] = {}
        for file in (stack.enter_context(path.open("rb")) for path in paths):
            sources |= {name: (file, *own) for name, own in read_header(file.read).tensors.items()}
        header, spans = make_header([spec for _, spec, _ in sources.values()])
        out = stack.enter_context(target.open("wb"))
        out.write(header)
        for file, _, span in map(sources.__getitem__, spans):
            for start in span[::COPY_BYTES]:
                out.write(os.pread(file.fileno(), min(COPY_BYTES, span.stop - start), start))


class TensorFile:
    """Owns one open safetensors file, in which any part of any tensor can be written or read."""

    def __init__(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        self._descriptor, self._offsets = descriptor, offsets

    @classmethod
    def create(cls, path: Path, tensors: Sequence[TensorSpec]) -> "TensorFile":
        """Reserves the whole file, so that a full disk shows at once."""
        header, spans = make_header(tensors)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o666)
        file = cls(descriptor, {name: span.start for name, span in spans.items()})
        try:
            size = len(header) + sum(map(len, spans.values()))
            getattr(os, "posix_fallocate", lambda *_: None)(descriptor, 0, size)
            file._write_at(memoryview(header), 0)
        except OSError:
            file.close()
            raise
        return file

    @classmethod
    def open(cls, path: Path) -> "TensorFile":
        """Opens a file without checking it, so its checksum must have been verified."""
        with path.open("rb") as file:
            tensors = read_header(file.read).tensors
            return cls(os.dup(file.fileno()), {name: span.start for name, (_, span) in tensors.items()})

    def write(self, tensor: TensorSpec, start: int, values: Floats) -> None:
        """Writes a part of a tensor. `start` counts values of the flattened tensor."""
        data = _encode(tensor, values).data.cast("B")
        for name in (tensor.name, *tensor.aliases):
            self._write_at(data, self._offsets[name] + _width(tensor) * start)

    def read(self, tensor: TensorSpec, start: int, count: int) -> Floats:
        width = _width(tensor)
        return _decode(
            tensor, os.pread(self._descriptor, width * count, self._offsets[tensor.name] + width * start)
        )

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _write_at(self, data: memoryview, offset: int) -> None:
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written:], offset + written


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
