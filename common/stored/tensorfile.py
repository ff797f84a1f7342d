"""A safetensors file that is written and read in pieces, as the float32 values in which tensors travel.

The `safetensors` library wants all tensors in memory at once, which a coordinator cannot afford.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
import numpy as np

from pscluster.common.model.tensors import ITEM_BYTES, Floats, TensorSpec
from pscluster.common.protocol.view import Natural

MAX_HEADER_BYTES, COPY_BYTES = 64 << 20, 8 << 20
MAX_AXES = 64
CHECKSUM_ROOM = "0" * 64
_OWN_CHECKSUM = re.compile(rb'"__metadata__":\{"format":"pt","sha256":"(.{64})"', re.DOTALL)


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


class Damaged(ValueError):
    """A file is not a safetensors file. The message is worded to follow its name."""


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Natural, ...], msgspec.Meta(max_length=MAX_AXES)]
    data_offsets: tuple[Natural, Natural]


Contents = dict[str, tuple[TensorSpec, range]]
"""By name, each tensor and its bytes in the file."""


def _read_contents(read: Callable[[int, int], bytes | bytearray], size: int) -> Contents:
    """`read` takes a count and an offset. Raises `Damaged`, unless the tensors fill the file exactly."""
    data_start = end = 8 + int.from_bytes(read(8, 0), "little")
    if data_start > min(size, MAX_HEADER_BYTES):
        raise Damaged("is truncated, or is not a safetensors file")
    try:
        raw = msgspec.convert(json.loads(read(data_start - 8, 8)), dict[str, Any])
        raw.pop("__metadata__", None)
        entries = msgspec.convert(raw, dict[str, _Entry])
    except (ValueError, RecursionError) as error:
        raise Damaged(f"has a header that cannot be read ({error})") from None
    contents = {}
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        span, width = range(*(data_start + at for at in entry.data_offsets)), ITEM_BYTES.get(entry.dtype)
        is_possible = math.prod(filter(None, entry.shape)) < 2**60  # Even if one axis is empty.
        fits = width and span.stop - span.start == width * math.prod(entry.shape) and not end % width
        if not (is_possible and fits and span.start == end):
            raise Damaged(f"has a header in which {name[:100]!a} does not fit its place")
        contents[name], end = (TensorSpec(name, entry.shape, dtype=entry.dtype), span), span.stop
    if end != size:
        raise Damaged(f"has {size:,} bytes, and its header describes {end:,}")
    return {name: contents[name] for name in entries}


def contents_in_memory(file: bytearray) -> Contents:
    """Raises `Damaged`."""
    return _read_contents(lambda count, at: file[at : at + count], len(file))


def _contents_on_disk(file: IO[bytes]) -> Contents:
    return _read_contents(functools.partial(os.pread, file.fileno()), os.fstat(file.fileno()).st_size)


def _checksums(file: IO[bytes]) -> tuple[int, bytes, bytes] | None:
    """Returns where a file's header has room for its checksum, what stands there, and what should."""
    if not (found := _OWN_CHECKSUM.search(start := file.read(256))):
        return None
    blank = start[: found.start(1)] + CHECKSUM_ROOM.encode() + start[found.end(1) :]
    digest = hashlib.sha256(blank)
    while block := file.read(COPY_BYTES):
        digest.update(block)
    return found.start(1), found[1], digest.hexdigest().encode()


def seal(path: Path) -> None:
    """Writes a file's checksum into its header, if that was made with `sha256=CHECKSUM_ROOM`."""
    with path.open("r+b") as file:
        if found := _checksums(file):
            os.pwrite(file.fileno(), found[2], found[0])


def check_sealed(path: Path) -> None:
    """Raises `Damaged` or OSError. Of a file that has no checksum, only the header can be checked."""
    with path.open("rb") as file:
        _contents_on_disk(file)
        if (found := _checksums(file)) and found[1] != found[2]:
            raise Damaged("does not match its checksum")


def merge(paths: Sequence[Path], target: Path) -> None:
    """Writes several files' tensors into one. Of two with one name, the later counts. Raises OSError."""
    with contextlib.ExitStack() as stack:
        sources: dict[str, tuple[Any, TensorSpec, range]] = {}
        for file in (stack.enter_context(path.open("rb")) for path in paths):
            try:
                sources |= {name: (file, *own) for name, own in _contents_on_disk(file).items()}
            except Damaged as why:
                raise OSError(f"{file.name} {why}") from None
        header, spans = make_header([spec for _, spec, _ in sources.values()])
        out = stack.enter_context(target.open("wb"))
        out.write(header)
        for file, _, span in map(sources.__getitem__, spans):
            for start in span[::COPY_BYTES]:
                out.write(os.pread(file.fileno(), min(COPY_BYTES, span.stop - start), start))


class TensorFile:
    """Owns one open safetensors file, in which any part of any tensor can be written or read."""

    def __init__(self, descriptor: int, spans: Mapping[str, range]) -> None:
        self._descriptor, self._spans = descriptor, spans

    @classmethod
    def create(cls, path: Path, tensors: Sequence[TensorSpec]) -> "TensorFile":
        """Reserves the whole file, so that a full disk shows at once."""
        header, spans = make_header(tensors)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o666)
        file = cls(descriptor, spans)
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
        """Checks the header, and no value. Raises `Damaged` or OSError."""
        with path.open("rb") as file:
            spans = {name: span for name, (_, span) in _contents_on_disk(file).items()}
            return cls(os.dup(file.fileno()), spans)

    def has(self, tensor: TensorSpec) -> bool:
        return tensor.name in self._spans and len(self._spans[tensor.name]) == _width(tensor) * tensor.size

    def write(self, tensor: TensorSpec, start: int, values: Floats) -> None:
        """Writes a part of a tensor. `start` counts values of the flattened tensor."""
        data = _encode(tensor, values).data.cast("B")
        for name in (tensor.name, *tensor.aliases):
            self._write_at(data, self._spans[name].start + _width(tensor) * start)

    def read(self, tensor: TensorSpec, start: int, count: int) -> Floats:
        width = _width(tensor)
        return _decode(
            tensor, os.pread(self._descriptor, width * count, self._spans[tensor.name].start + width * start)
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
