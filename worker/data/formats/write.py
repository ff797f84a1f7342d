"""Writes the records, data sets and mean files that Caffe and SINGA read. Nothing that exists is replaced."""

import contextlib
import itertools
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.worker.proto.schema import CAFFE, SINGA

Entries = Iterable[tuple[bytes, bytes]]

_COMMIT_BYTES = 64 << 20
_FLOAT_DATA_TAG = 6 << 3 | 5  # Field 6, of 32 bits.


def datum(sample: NDArray[Any] | bytes, label: int = 0) -> bytes:
    """Returns Caffe's Datum of a JPEG or PNG file, or of an array [C, H, W], [H, W] or [C].

    An array of uint8 is stored as pixels, and any other as floats.
    """
    if isinstance(sample, bytes):
        return bytes(CAFFE.Datum(data=sample, label=int(label), encoded=True).SerializeToString())
    channels, height, width = {1: (len(sample), 1, 1), 2: (1, *sample.shape)}.get(sample.ndim, sample.shape)
    record = CAFFE.Datum(channels=channels, height=height, width=width, label=int(label))
    if sample.dtype == np.uint8:
        record.data = sample.tobytes()
        return bytes(record.SerializeToString())
    # Each float follows a tag of its own. protobuf, which takes them one by one, is ten times slower.
    floats = np.empty(sample.size, [("tag", "u1"), ("value", "<f4")])
    floats["tag"], floats["value"] = _FLOAT_DATA_TAG, sample.ravel()
    return bytes(record.SerializeToString() + floats.tobytes())


def singa_record(sample: NDArray[Any], label: int = 0) -> bytes:
    """Returns SINGA's record of an array, as pixels if it is of uint8, and otherwise as floats."""
    record = SINGA.RawRecord(shape=sample.shape, label=int(label))
    if sample.dtype == np.uint8:
        record.pixel = sample.tobytes()
    else:
        record.data = sample.astype("<f4").tobytes()
    return bytes(record.SerializeToString())


def numbered(values: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Gives the values the keys 00000000, 00000001 and so on."""
    return ((b"%08d" % number, value) for number, value in enumerate(values))


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is never replaced; remove it, or choose another name")


@contextlib.contextmanager
def _new(path: Path) -> Iterator[Path]:
    """Yields a place to make a file or a folder, which becomes `path` once it is complete."""
    refuse_existing(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=path.parent))
        try:
            yield scratch / "new"
            refuse_existing(path)
            os.rename(scratch / "new", path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def write_lmdb(path: str | Path, entries: Entries) -> int:
    """Makes the folder `path` from (key, value) pairs, and returns their number. Raises InputError."""
    import lmdb

    count, pairs = 0, iter(entries)
    with _new(Path(path)) as folder:
        try:
            with lmdb.open(str(folder), map_size=1 << 20, sync=False) as database:
                while run := _run(pairs):
                    # Values round up to whole pages, and leaves may be half empty.
                    used = (database.info()["last_pgno"] + 1) * (page := database.stat()["psize"])
                    database.set_mapsize(used + sum(4 * len(v) + page for _, v in run) + 1024 * page)
                    with database.begin(write=True) as transaction:
                        for key, value in run:
                            if not transaction.put(key, value, append=True):
                                transaction.put(key, value)
                    count += len(run)
                database.sync(True)
        except lmdb.Error as error:
            raise InputError(f"cannot write {path}: {error}") from None
    return count


def _run(pairs: Iterator[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    run, size = [], 0
    for pair in itertools.islice(pairs, 10_000):
        run.append(pair)
        if (size := size + len(pair[1])) > _COMMIT_BYTES:
            break
    return run


def write_kvfile(path: str | Path, entries: Entries) -> int:
    """Writes (key, value) pairs as a kvfile, and returns their number. Raises InputError."""
    count = 0
    with _new(Path(path)) as target, open(target, "wb") as file:
        for key, value in entries:
            file.write(struct.pack("<Q", len(key)) + key + struct.pack("<Q", len(value)) + value)
            count += 1
    return count


def mean_format(path: Path) -> str:
    formats = {".binaryproto": "binaryproto", ".npy": "npy", ".bin": "kvfile", ".kvfile": "kvfile"}
    if path.suffix.lower() not in formats:
        raise InputError(
            f"{path}: the name does not tell the format; end it in .binaryproto (Caffe), .bin (SINGA) or .npy"
        )
    return formats[path.suffix.lower()]


def write_mean(path: str | Path, mean: NDArray[Any]) -> None:
    """Writes one sample's values as .binaryproto, .npy or a kvfile (.bin), by the name. Raises InputError."""
    kind, mean = mean_format(Path(path)), np.asarray(mean, "<f4")
    if kind == "kvfile":
        write_kvfile(path, [(b"mean", singa_record(mean))])
        return
    with _new(Path(path)) as target, open(target, "wb") as file:
        if kind == "npy":
            np.save(file, mean)
            return
        blob = CAFFE.RawBlob(data=[mean.tobytes()])
        if mean.ndim <= 4:
            blob.num, blob.channels, blob.height, blob.width = (1,) * (4 - mean.ndim) + mean.shape
        else:
            blob.shape.dim.extend(mean.shape)
        file.write(blob.SerializeToString())
