"""An LMDB or a kvfile as a table: checked and indexed once, and then read a record at a time."""

import contextlib
import io
import itertools
import logging
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.worker.data.fetch.cache import index_file, mapped
from pscluster.worker.data.fetch.files import stamp
from pscluster.worker.data.fetch.gather import File
from pscluster.worker.data.formats.datum import ENCODED, FLOATS, PIXELS, Record, parse
from pscluster.worker.data.formats.pictures import INDEX, ROW, Decoding, IndexedField, decode, measure
from pscluster.worker.data.formats.stores import (
    MAX_VALUE_BYTES,
    Lmdb,
    StoredValue,
    kvfile_entries,
    store_file,
)
from pscluster.worker.data.samples.table import Numbers
from pscluster.worker.proto.binary import Malformed

log = logging.getLogger(__name__)

_SLOW_TO_INDEX = 1 << 30
_PROBE_BYTES = 1 << 14


def _place(path: Path, row: int) -> str:
    return f"{path}, record {row} (counting from 0)"


def checked_record(file: File, entry: StoredValue, row: int, dialect: str) -> Record:
    offset, size, head = entry
    try:
        if size > MAX_VALUE_BYTES:
            raise Malformed(f"has {size:,} bytes, and the limit is {MAX_VALUE_BYTES >> 20} MiB")
        record = parse(file, offset, size, head, dialect)
    except Malformed as fault:
        own, other = ("Caffe", "singa") if dialect == "caffe" else ("SINGA", "caffe")
        hint = "" if row else f" or, if its records are not {own}'s, set `records: {other}`"
        raise InputError(f"{_place(file.path, row)} {fault}; make the data set again{hint}") from None
    if record.floats is not None and not np.isfinite(record.floats).all():
        at = int(np.isfinite(record.floats).argmin())
        raise InputError(
            f"{_place(file.path, row)}, value {at}: {record.floats[at]} is not a finite number; correct or "
            "remove the record"
        )
    return record


def _dialect_of(file: File, lmdb: Lmdb) -> str:
    """Tells whether Caffe or SINGA wrote an LMDB. A damaged first record is Caffe's, and is refused later."""
    for offset, size, head in itertools.islice(lmdb, 1):
        if size > MAX_VALUE_BYTES:
            break
        for dialect in ("caffe", "singa"):
            with contextlib.suppress(Malformed):
                parse(file, offset, size, head, dialect)
                return dialect
    return "caffe"


def _write_index(file: File, entries: Iterable[StoredValue], dialect: str, out: IO[bytes]) -> dict[str, Any]:
    count, first = 0, tuple[int, ...]()
    with open(file.descriptor, "rb", closefd=False) as stream:
        for entry in entries:
            kind, shape, label, start, size, _ = checked_record(file, entry, count, dialect)
            if kind == ENCODED:
                from PIL.ContainerIO import ContainerIO

                shape = measure(ContainerIO(stream, entry[0] + start, size), _place(file.path, count))
            first = first or shape
            if len(shape) != 3:
                shape = (shape[0], 1, 1) if len(shape) == 1 else (math.prod(shape[:-2]), *shape[-2:])
            place = entry[:2] if kind == FLOATS else (entry[0] + start, size)
            out.write(ROW.pack(*place, kind, label, *shape))
            count += 1
    if not count:
        raise InputError(f"{file.path} holds no records; make the data set again")
    return {"rows": count, "shape": first}


class Records(IndexedField):
    """The samples of an LMDB or a kvfile. It owns the open file and its index.

    A `glance` looks at one record and leaves no index, so that only the shape and the length are known.
    """

    def __init__(self, path: Path, source: SourceSpec, *, glance: bool) -> None:
        self._file = file = File(store_file(path, source.kind))
        lmdb = Lmdb(file) if source.kind == "lmdb" else None
        self._dialect = dialect = source.records or ("singa" if lmdb is None else _dialect_of(file, lmdb))

        def write(out: IO[bytes]) -> dict[str, Any]:
            if file.size > _SLOW_TO_INDEX and not glance:
                log.info("indexing %s, once", file.path)
            entries = itertools.islice(lmdb or kvfile_entries(file), 1 if glance else None)
            return _write_index(file, entries, dialect, out)

        body, summary = index_file(
            file.path, (source.kind, dialect), stamp(file.path), write, keep=not glance
        )
        index = mapped(body)[: summary["rows"] * INDEX.itemsize].view(INDEX)
        how = Decoding.of(source, "gray" if index["shape"][0, 0] == 1 else "bgr")
        super().__init__(file.path, index, how, converts=bool(source.color), any_shape=bool(source.shape))
        if len(summary["shape"]) not in (2, 3):
            if self.unlike:
                raise InputError(f"{self.unlike}; make them alike")
            self.shape = tuple(summary["shape"])
        if glance:
            first_end = int(index["offset"][0] + index["size"][0])
            self.rows = lmdb.count if lmdb else max(file.size // first_end, 1)
        if source.resize and self.kinds != {ENCODED}:
            cure = "use `crop`, or make the set again with `ps-data --resize`"
            raise InputError(
                f"{path} holds raw records, and only JPEG and PNG are resized; {cure}", key=("resize",)
            )
        if source.color and len(self.shape) == 3 and self.shape[0] != (1 if source.color == "gray" else 3):
            problem = f"{path} holds raw records of the shape {list(self.shape)}, which are not converted"
            raise InputError(f"{problem}; remove this key", key=("color",))

    def place(self, row: int) -> str:
        return _place(self.path, row)

    def read(self, rows: Numbers, out: NDArray[Any]) -> None:
        if self.kinds != {PIXELS}:
            super().read(rows, out)
        elif out.dtype == np.uint8:
            self._file.gather(self.index["offset"][rows], out)
        else:
            out[...] = self.take(rows).reshape(out.shape)

    def sample(self, row: int) -> NDArray[Any]:
        offset, size, kind, _, shape = self.index[row].item()
        data = self._file.read(offset, size)
        if kind == ENCODED:
            return decode(io.BytesIO(data), self.place(row), self.how)
        floats = checked_record(self._file, (offset, size, data), row, self._dialect).floats if kind else None
        return (np.frombuffer(data, np.uint8) if floats is None else floats).reshape(shape)

    def _probe(self, row: int) -> int:
        """Sums up bytes and not pixels, since two hosts' JPEG libraries may round differently."""
        offset, size, *_ = self.index[row].item()
        return zlib.crc32(self._file.read(offset + max(size - _PROBE_BYTES, 0) // 2, min(size, _PROBE_BYTES)))
