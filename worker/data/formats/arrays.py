"""Memory-maps idx and npy files. A header is believed only once the file's size agrees with it."""

import gzip
import math
import os
import struct
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.worker.data.fetch.cache import derived, mapped
from pscluster.worker.data.fetch.files import GZIP_MAGIC, reading, stamp

MAX_AXES = 9

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NPY_MAGIC = b"\x93NUMPY"
_UNPACK_IN_MEMORY = 1 << 20
_BLOCK = 1 << 20


def read_idx(path: Path) -> NDArray[Any]:
    """Returns an IDX file's array. A large gzipped one is unpacked into the cache, once for each host."""
    with reading(path), open(path, "rb") as raw:
        packed = raw.peek(2)[:2] == GZIP_MAGIC
        file = gzip.GzipFile(fileobj=raw) if packed else raw
        dtype, shape = _idx_header(path, file)
        if not packed:
            return _map(path, raw, raw.tell(), dtype, shape)
        size = math.prod(shape) * dtype.itemsize
        if size > _UNPACK_IN_MEMORY:
            with _unpacked(path, file, size) as unpacked:
                return _map(path, unpacked, 0, dtype, shape)
        data = file.read(size + 1)
        _check_size(path, len(data), size)
        return np.frombuffer(data, dtype).reshape(shape)


def read_npy(path: Path) -> NDArray[Any]:
    with reading(path), open(path, "rb") as file:
        start = file.peek(8)[:8]
        if start.startswith(b"PK"):
            raise InputError(f"{path} is an .npz archive; save each array by itself with numpy.save")
        if start.startswith(GZIP_MAGIC):
            raise InputError(f"{path} is gzipped; unpack it, because npy files are memory-mapped")
        if not start.startswith(_NPY_MAGIC):
            raise InputError(f"{path} is {'not an npy file' if start else 'empty'}; write it with numpy.save")
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
        except Exception:  # the header is a Python literal, and a damaged one fails in many ways
            raise InputError(
                f"{path} is truncated or damaged: its header cannot be read; write it again"
            ) from None
        if dtype.kind not in "biufUS" or dtype.itemsize == 0:
            held = "Python objects, which are never loaded" if dtype.hasobject else f"values of type {dtype}"
            raise InputError(
                f"{path} holds {held}; save an array of numbers, such as array.astype('float32')"
            )
        _check_shape(path, shape)
        if fortran:
            return _map(path, file, file.tell(), dtype, shape[::-1]).T
        return _map(path, file, file.tell(), dtype, shape)


def _idx_header(path: Path, file: BufferedIOBase) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic = file.read(4)
    if not magic:
        raise InputError(f"{path} is empty; get it again")
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        cure = "write `format: npy`" if magic == _NPY_MAGIC[:4] else "check `format`, or get the file again"
        raise InputError(f"{path} is not an IDX file: it begins with {magic!r}; {cure}")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise InputError(f"{path} is truncated: it ends inside its header; get it again")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    _check_shape(path, shape)
    return np.dtype(_IDX_TYPES[magic[2]]), shape


def _check_shape(path: Path, shape: tuple[int, ...]) -> None:
    if not 1 <= len(shape) <= MAX_AXES:
        raise InputError(
            f"{path} has {len(shape)} axes; expected 1 to {MAX_AXES}, of which the first counts samples"
        )
    if min(shape) < 1:
        raise InputError(f"{path} holds no samples: its shape is {list(shape)}")


def _check_size(path: Path, found: int, promised: int) -> None:
    if found < promised:
        raise InputError(
            f"{path} is truncated: its header promises {promised:,} bytes of data, and {found:,} follow; "
            "get it again"
        )
    if found > promised:
        raise InputError(
            f"{path} has more than the {promised:,} bytes of data that its header describes; write it again"
        )


def _map(
    path: Path, file: IO[bytes], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    _check_size(path, os.fstat(file.fileno()).st_size - offset, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(mapped(file), dtype, offset=offset).reshape(shape)


def _unpacked(path: Path, packed: BufferedIOBase, size: int) -> IO[bytes]:
    """Returns a file of the `size` bytes that are left in `packed`. It stops soon after that many."""
    start = packed.tell()

    def write(file: IO[bytes]) -> None:
        packed.seek(start)
        done = 0
        while done <= size:
            with reading(path):
                block = packed.read(_BLOCK)
            if not block:
                break
            done += file.write(block)
        _check_size(path, done, size)
        file.flush()

    return derived("unpacked", path, None, stamp(path), write)
