"""A safetensors file that is written and read in pieces, as the float32 values in which tensors travel.

The `safetensors` library wants all tensors in memory at once, which a coordinator cannot afford.
"""

import hashlib
import json
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pscluster.common.model.tensors import ITEM_BYTES, Floats, TensorSpec

MAX_HEADER_BYTES = 64 << 20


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


class TensorFile:
    """Owns one open safetensors file, in which any part of any tensor can be written or read."""

    def __init__(self, descriptor: int, offsets: Mapping[str, int]) -> None:
        self._descriptor, self._offsets = descriptor, offsets

    @classmethod
    def create(cls, path: Path, tensors: Sequence[TensorSpec]) -> "TensorFile":
        """Reserves the whole file, so that a full disk shows at once."""
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        for tensor in sorted(tensors, key=lambda tensor: -ITEM_BYTES[tensor.dtype]):  # So each is aligned.
            for name in (tensor.name, *tensor.aliases):
                starts[name], end = end, end + _width(tensor) * tensor.size
                entries[name] = {
                    "dtype": tensor.dtype,
                    "shape": tensor.shape,
                    "data_offsets": [starts[name], end],
                }
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-(len(header) + 8) % 64)
        header = struct.pack("<Q", len(header)) + header
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o666)
        file = cls(descriptor, {name: len(header) + start for name, start in starts.items()})
        try:
            getattr(os, "posix_fallocate", lambda *_: None)(descriptor, 0, len(header) + end)
            file._write_at(memoryview(header), 0)
        except OSError:
            file.close()
            raise
        return file

    @classmethod
    def open(cls, path: Path) -> "TensorFile":
        """Opens a file without checking it, so its checksum must have been verified."""
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            entries = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
            entries.pop("__metadata__", None)
            offsets = {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}
            return cls(os.dup(file.fileno()), offsets)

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

    def sync(self) -> None:
        os.fsync(self._descriptor)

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
