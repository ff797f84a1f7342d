"""Reads HDF5 files as a table.

h5py finds where each data set's values lie (hdf5_survey.py), and batches are then read straight from there.
h5py reads under one lock, and takes three times as long over a batch of small samples.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.worker.data.fetch.cache import index_file
from pscluster.worker.data.fetch.files import reading, stamp
from pscluster.worker.data.fetch.gather import File
from pscluster.worker.data.formats.listing import listed_file, listed_lines
from pscluster.worker.data.samples.table import Field, Numbers
from pscluster.worker.proto.caffemodel import HDF5_MARK

MAX_FILES = 100_000

_OPEN_FILES = 64
_SMALL_ROW = 1 << 16  # Smaller rows that follow one another are read in one piece.


class _Part(NamedTuple):
    """One file's rows of a data set."""

    file: str
    shape: list[int]
    dtype: str
    offset: int
    copied: bool
    """Whether the offset is in the cache's file."""


def _is_hdf5(path: Path) -> bool:
    """Looks for HDF5's signature, which follows a user's block if there is one, as in MATLAB's files."""
    with reading(path), open(path, "rb") as file:
        return any(os.pread(file.fileno(), 8, at) == HDF5_MARK for at in (0, *(512 << n for n in range(12))))


def _files(path: Path, root: Path | None) -> list[Path]:
    if _is_hdf5(path):
        if root is not None:
            raise InputError(f"this is for a list of files, and {path} is HDF5; remove it", key=("root",))
        return [path]
    if path.suffix.lower() in (".h5", ".hdf5"):
        raise InputError(f"{path} is not an HDF5 file; get it again")
    files, root = [], root or path.parent
    for number, line in listed_lines(path):
        # Caffe also takes several names on a line.
        for name in [line] if line[0] == '"' or os.path.exists(root / line) else line.split():
            files.append(root / listed_file(name, root, f"{path}:{number}")[0])
        if len(files) > MAX_FILES:
            raise InputError(f"{path} lists more than {MAX_FILES:,} files; join some of them")
    if not files:
        raise InputError(f"{path} lists no files; write the name of an HDF5 file on each line")
    return files


class _Dataset(Field):
    """One data set, across all the files of a list."""

    def __init__(self, name: str, parts: Sequence[_Part], open_part: Callable[[_Part], File]) -> None:
        for part in parts:
            if part.shape[1:] != parts[0].shape[1:]:
                raise InputError(
                    f"the samples of {name!r} have the shape {part.shape[1:]} in {part.file}, and "
                    f"{parts[0].shape[1:]} in {parts[0].file}; make them alike"
                )
        self._name, self._parts, self._open = name, parts, open_part
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        dtype = np.result_type(*{part.dtype for part in parts})
        super().__init__(Path(parts[0].file), int(self._starts[-1]), tuple(parts[0].shape[1:]) or (1,), dtype)

    def place(self, row: int) -> str:
        at = int(self._starts.searchsorted(row, "right")) - 1
        return (
            f"{self._parts[at].file}, data set {self._name!r}, row {row - self._starts[at]} (counting from 0)"
        )

    def read(self, rows: Numbers, out: NDArray[Any]) -> None:
        owners = self._starts.searchsorted(rows, "right") - 1
        for owner in np.unique(owners).tolist():
            part, places = self._parts[owner], np.flatnonzero(owners == owner)
            own = rows[places] - self._starts[owner]
            direct = len(places) == len(rows) and out.dtype == part.dtype
            values = out if direct else np.empty((len(own), *out.shape[1:]), part.dtype)
            offsets = part.offset + own * (self.size * values.itemsize)
            if values[0].nbytes < _SMALL_ROW and (np.diff(own) == 1).all():
                self._open(part).gather(offsets[:1], values[None])
            else:
                self._open(part).gather(offsets, values)
            if not direct:
                out[places] = values


def read_hdf5(path: Path, root: Path | None, source: SourceSpec, *, glance: bool = False) -> dict[str, Field]:
    files = _files(path, root)
    names = list(dict.fromkeys(source.datasets.values())) if source.datasets else None
    state = [(str(file), stamp(file)) for file in files]

    def write(out: IO[bytes]) -> dict[str, list[Any]]:
        # This is imported late so that a worker that finds the index in the cache does not load h5py.
        from pscluster.worker.data.formats.hdf5_survey import survey

        return survey(files, names, None if glance else out)

    cached, summary = index_file(path, ("hdf5", names, str(root)), state, write, keep=not glance)
    with cached:
        copy = File(path, os.dup(cached.fileno()))
    parts = {name: [_Part(*part) for part in own] for name, own in summary.items()}
    _check(parts, [os.path.getsize(file) for file in files])
    open_file = functools.lru_cache(_OPEN_FILES)(lambda name: File(Path(name)))
    fields: dict[str, Field] = {
        name: _Dataset(dataset, parts[dataset], lambda part: copy if part.copied else open_file(part.file))
        for name, dataset in (source.datasets or dict(zip(parts, parts, strict=True))).items()
    }
    if not next(iter(fields.values())).rows:
        raise InputError(f"{path} holds no samples")
    return fields


def _check(parts: dict[str, list[_Part]], sizes: Sequence[int]) -> None:
    first = next(iter(parts))
    for name, own in parts.items():
        for part, like, size in zip(own, parts[first], sizes, strict=True):
            if part.shape[0] != like.shape[0]:
                raise InputError(
                    f"{part.file} has {part.shape[0]:,} samples in {name!r} and {like.shape[0]:,} in "
                    f"{first!r}; list only those that belong together in `datasets`"
                )
            if not part.copied and part.offset + math.prod(part.shape) * np.dtype(part.dtype).itemsize > size:
                raise InputError(f"{part.file} is truncated: it ends inside {name!r}; get it again")
