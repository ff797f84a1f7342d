"""Opens HDF5 files with h5py, checks their data sets, and finds where their values lie.

A data set that is not one plain run of bytes in its file is written out as one. Reading a random row of a
compressed one would otherwise unpack the row's whole chunk.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from pscluster.common.errors import InputError
from pscluster.worker.data.formats.arrays import MAX_AXES
from pscluster.worker.data.formats.stores import MAX_VALUE_BYTES
from pscluster.worker.proto.binary import Malformed

MAX_CHUNK_BYTES = 1 << 30
MAX_DATASETS = 256
# Deflate packs at most 1,032 bytes into one. Beyond that, most of a data set was never written.
_MAX_RATIO = 1100
_SMALL_BYTES = 16 << 20
_BLOCK_BYTES = 16 << 20
# HDF5's own filters, and h5py's. For any other, the library would look for a plugin and load it.
_FILTERS = (1, 2, 3, 4, 5, 6, h5py.h5z.FILTER_LZF)


def _dataset(file: Any, name: str) -> Any:
    node = file
    for part in filter(None, name.split("/")):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            raise Malformed(
                f"has no data set {name!r}; it has {', '.join(map(str, list(file)[:30])) or 'none'}"
            )
        if not isinstance(link, h5py.HardLink):
            raise Malformed(
                f"has a link as {name!r}, and links are not followed; store the values in the file"
            )
        node = node[part]
    if not isinstance(node, h5py.Dataset):
        raise Malformed(f"has a group as {name!r}; name the data sets in it with `datasets`")
    if node.is_virtual or node.external:
        raise Malformed(
            f"keeps {name!r} in other files, which are not followed; store the values in the file"
        )
    storage = node.id.get_create_plist()
    if any(storage.get_filter(index)[0] not in _FILTERS for index in range(storage.get_nfilters())):
        raise Malformed(f"packs {name!r} with a plugin's filter; write it again with gzip, lzf or none")
    if node.dtype.kind not in "biuf" or node.dtype.itemsize > 8:
        raise Malformed(
            f"holds {node.dtype} in {name!r}; inputs must be numbers, so leave it out of `datasets`"
        )
    if not node.shape or len(node.shape) > MAX_AXES or 0 in node.shape[1:]:
        raise Malformed(
            f"has {name!r} in the shape {list(node.shape or ())}; its first axis must count samples"
        )
    if math.prod(node.shape[1:]) * node.dtype.itemsize > MAX_VALUE_BYTES:
        raise Malformed(
            f"has samples of more than {MAX_VALUE_BYTES >> 20} MiB in {name!r}; make them smaller"
        )
    return node


def _write_out(dataset: Any, name: str, file_size: int, out: IO[bytes]) -> None:
    row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    size, chunk = row_bytes * dataset.shape[0], dataset.chunks or (1,)
    if (
        size > max(_SMALL_BYTES, _MAX_RATIO * file_size)
        or math.prod(chunk) * dataset.dtype.itemsize > MAX_CHUNK_BYTES
    ):
        raise Malformed(f"claims {size:,} bytes for {name!r}, and has {file_size:,} in all; write it again")
    disk = os.fstatvfs(out.fileno())
    if size > disk.f_bavail * disk.f_frsize:
        raise Malformed(f"unpacks to {size:,} bytes; set PSCLUSTER_CACHE to a folder with room for that")
    step = max(_BLOCK_BYTES // row_bytes, 1)
    if chunk[0] * row_bytes <= MAX_CHUNK_BYTES:  # Whole chunks, so that none is unpacked twice.
        step = -(-step // chunk[0]) * chunk[0]
    for start in range(0, dataset.shape[0], step):
        out.write(np.ascontiguousarray(dataset[start : start + step]).data)


def _find(dataset: Any, name: str, path: Path, out: IO[bytes] | None) -> tuple[int, bool]:
    """Returns the offset of a data set's values, and whether that is in `out` and not in its own file."""
    plain = dataset.chunks is None and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if plain and dataset.id.get_storage_size() and (offset := dataset.id.get_offset()) is not None:
        return offset, False
    if out is None:
        return 0, True
    offset = out.tell()
    _write_out(dataset, name, os.path.getsize(path), out)
    return offset, True


def _is_group(file: Any, name: str) -> bool:
    return isinstance(file.get(name, getlink=True), h5py.HardLink) and isinstance(file[name], h5py.Group)


def survey(files: Sequence[Path], names: list[str] | None, out: IO[bytes] | None) -> dict[str, list[Any]]:
    """Returns the fields of an `hdf5._Part` for each data set and file. Raises InputError.

    Without `names`, the data sets are those at the first file's top level. Without `out`, none is unpacked.
    """
    parts: dict[str, list[Any]] = {}
    for path in files:
        try:
            with h5py.File(path, "r", locking=False) as file:
                names = names or [name for name in file if not _is_group(file, name)]
                if not 0 < len(names) <= MAX_DATASETS:
                    raise Malformed(
                        f"has {len(names)} data sets at its top level; name the inputs with `datasets`"
                    )
                for name in names:
                    dataset = _dataset(file, name)
                    part = str(path), dataset.shape, dataset.dtype.str, *_find(dataset, name, path, out)
                    parts.setdefault(name, []).append(part)
        except Malformed as fault:
            raise InputError(f"{path} {fault}") from None
        except Exception as error:  # h5py turns the library's errors into most of Python's.
            raise InputError(f"{path} is truncated or damaged ({str(error)[:200]}); get it again") from None
    return parts
