"""The program that opens HDF5 files, so that a damaged one can crash or hang nothing else.

It reads a JSON request, and prints a JSON line for each file that it opens and each data set that it finds.
A data set that is not one plain run of bytes in its file is written out as one, to the descriptor in argv.
"""

import json
import math
import os
import sys
from typing import IO, Any

import h5py
import numpy as np

MAX_SAMPLE_BYTES = 256 << 20
MAX_CHUNK_BYTES = 1 << 30
MAX_AXES = 9
MAX_DATASETS = 256
# Deflate packs at most 1,032 bytes into one. Beyond that, most of a data set was never written.
_MAX_RATIO = 1100
_SMALL_BYTES = 16 << 20
_BLOCK_BYTES = 16 << 20


class _Refused(Exception):
    pass


def _say(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def _dataset(file: Any, name: str) -> Any:
    node = file
    for part in filter(None, name.split("/")):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            raise _Refused(
                f"has no data set {name!r}; it has {', '.join(map(str, list(file)[:30])) or 'none'}"
            )
        if not isinstance(link, h5py.HardLink):
            raise _Refused(
                f"has a link as {name!r}, and links are not followed; store the values in the file"
            )
        node = node[part]
    if not isinstance(node, h5py.Dataset):
        raise _Refused(f"has a group as {name!r}; name the data sets in it with `datasets`")
    if node.is_virtual or node.external:
        raise _Refused(f"keeps {name!r} in other files, which are not followed; store the values in the file")
    if node.dtype.kind not in "biuf" or node.dtype.itemsize > 8:
        raise _Refused(
            f"holds {node.dtype} in {name!r}; inputs must be numbers, so leave it out of `datasets`"
        )
    if not node.shape or len(node.shape) > MAX_AXES or 0 in node.shape[1:]:
        raise _Refused(
            f"has {name!r} in the shape {list(node.shape or ())}; its first axis must count samples"
        )
    if math.prod(node.shape[1:]) * node.dtype.itemsize > MAX_SAMPLE_BYTES:
        raise _Refused(
            f"has samples of more than {MAX_SAMPLE_BYTES >> 20} MiB in {name!r}; make them smaller"
        )
    return node


def _write_out(dataset: Any, name: str, file_size: int, out: IO[bytes]) -> None:
    row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    size, chunk = row_bytes * dataset.shape[0], dataset.chunks or (1,)
    if (
        size > max(_SMALL_BYTES, _MAX_RATIO * file_size)
        or math.prod(chunk) * dataset.dtype.itemsize > MAX_CHUNK_BYTES
    ):
        raise _Refused(f"claims {size:,} bytes for {name!r}, and has {file_size:,} in all; write it again")
    disk = os.fstatvfs(out.fileno())
    if size > disk.f_bavail * disk.f_frsize:
        raise _Refused(f"unpacks to {size:,} bytes; set PSCLUSTER_CACHE to a folder with room for that")
    step = max(_BLOCK_BYTES // row_bytes, 1)
    if chunk[0] * row_bytes <= MAX_CHUNK_BYTES:  # Whole chunks, so that none is unpacked twice.
        step = -(-step // chunk[0]) * chunk[0]
    for start in range(0, dataset.shape[0], step):
        out.write(np.ascontiguousarray(dataset[start : start + step]).data)
        _say()


def _survey(path: str, names: list[str] | None, out: IO[bytes] | None) -> list[str]:
    with h5py.File(path, "r", locking=False) as file:
        names = names or [name for name in file if not _is_group(file, name)]
        if not 0 < len(names) <= MAX_DATASETS:
            raise _Refused(f"has {len(names)} data sets at its top level; name the inputs with `datasets`")
        for name in names:
            dataset = _dataset(file, name)
            plain = dataset.chunks is None and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
            offset = dataset.id.get_offset() if plain and dataset.id.get_storage_size() else None
            copied = offset is None
            if copied and out:
                offset = out.tell()
                _write_out(dataset, name, os.path.getsize(path), out)
            _say(name=name, shape=dataset.shape, dtype=dataset.dtype.str, offset=offset or 0, copied=copied)
    return names


def _is_group(file: Any, name: str) -> bool:
    return isinstance(file.get(name, getlink=True), h5py.HardLink) and isinstance(file[name], h5py.Group)


def main() -> None:
    request = json.load(sys.stdin)
    names = request["names"]
    with open(int(sys.argv[1]), "wb") as out:
        for path in request["files"]:
            _say(file=path)
            try:
                names = _survey(path, names, None if request["glance"] else out)
            except _Refused as fault:
                return _say(problem=str(fault))
            except Exception as error:  # h5py turns the library's errors into most of Python's.
                return _say(problem=f"is truncated or damaged ({str(error)[:200]}); get it again")


if __name__ == "__main__":
    main()
