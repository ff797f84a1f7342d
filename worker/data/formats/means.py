"""Reads a file of means or deviations: Caffe's .binaryproto, SINGA's kvfile, .npy, or text."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.text import NotText, decode, glimpse
from pscluster.worker.data.fetch.gather import File
from pscluster.worker.data.formats.arrays import read_npy
from pscluster.worker.data.formats.records import checked_record
from pscluster.worker.data.formats.stores import MAX_KEY_BYTES, MAX_VALUE_BYTES, kvfile_entries, store_file
from pscluster.worker.proto.binary import Malformed, read_message
from pscluster.worker.proto.schema import CAFFE


def read_mean(path: Path) -> NDArray[np.float32]:
    """Returns the values in the file's own shape. The format is told by the contents. Raises InputError."""
    file = File(store_file(path, "kvfile"))
    if not 0 < file.size <= MAX_VALUE_BYTES:
        fault = f"is larger than {MAX_VALUE_BYTES >> 20} MiB" if file.size else "is empty"
        raise InputError(f"{path} {fault}; it should hold one sample, as `ps-data mean` writes")
    start = file.read(0, min(file.size, 8))
    if start.startswith(b"\x93NUMPY"):
        values = read_npy(path)
    elif len(start) == 8 and int.from_bytes(start, "little") <= MAX_KEY_BYTES:
        values = _from_kvfile(file)
    elif re.match(r"[-+.0-9\s]", glimpse(start), re.ASCII):
        values = _from_text(file)
    else:
        values = _from_blob(file)
    if values.dtype.kind not in "biuf" or not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise InputError(f"{path} holds values that are not finite numbers; make it again")
    return np.array(values, np.float32, order="C")


def _from_text(file: File) -> NDArray[Any]:
    try:
        words = re.finditer(r"[^,;|\s]+", decode(file.read(0, file.size)))
        return np.fromiter((float(word[0]) for word in words), np.float64)
    except NotText as error:
        raise InputError(f"{file.path} {error}") from None
    except ValueError as error:
        raise InputError(f"{file.path} should hold only numbers, and does not: {str(error)[:100]}") from None


def _from_kvfile(file: File) -> NDArray[Any]:
    entries = kvfile_entries(file)
    if (entry := next(entries, None)) is None:
        raise InputError(f"{file.path} is truncated: it has no whole record; get it again")
    if next(entries, None):
        raise InputError(f"{file.path} has several records; make a file of one with `ps-data mean`")
    record = checked_record(file, entry, 0, "singa")
    if record.floats is None:
        return np.frombuffer(file.read(entry[0] + record.start, record.size), np.uint8).reshape(record.shape)
    return record.floats.reshape(record.shape)


def _from_blob(file: File) -> NDArray[Any]:
    cure = "get it again, or make it with `ps-data mean`"
    try:
        blob = read_message(CAFFE.Blob, file.path)
    except Malformed:
        raise InputError(f"{file.path} is truncated, or is not a mean file; {cure}") from None
    legacy = (blob.num, blob.channels, blob.height, blob.width)
    shape = legacy if any(legacy) else tuple(blob.shape.dim)
    values = np.array(blob.double_data or blob.data, np.float64)
    if not 0 < len(shape) <= 9 or min(shape) < 1 or values.size != math.prod(shape):
        raise InputError(f"{file.path} has {values.size:,} values for the shape {list(shape[:9])}; {cure}")
    return values.reshape(shape)
