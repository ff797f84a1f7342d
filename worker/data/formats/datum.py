"""Finds the shape, the label and the values in Caffe's Datum or SINGA's RecordProto.

A protobuf library would have to read and copy all the pixels to get at the label behind them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pscluster.worker.data.fetch.gather import File
from pscluster.worker.proto.binary import Malformed

PIXELS, FLOATS, ENCODED = range(3)

_WINDOW = 64
_MAX_FIELDS = 4096
_MAX_AXES = 8
_FIELDS = {"caffe": (6, 4, 5), "singa": (4, 3, 2)}
"""The numbers of the fields that hold the floats, the bytes and the label."""


class Record(NamedTuple):
    kind: int
    shape: tuple[int, ...]
    """The shape is empty for an encoded image."""
    label: int
    start: int
    size: int
    """`start` and `size` say where the pixels or the image's file lie within the record."""
    floats: NDArray[Any] | None


class _Cursor:
    """Reads a record's fields for `parse`. It fetches only their heads, unless it is asked for more."""

    def __init__(self, file: File, offset: int, size: int, head: bytes) -> None:
        self._file, self._offset, self.size = file, offset, size
        self._window, self._base, self.at = head, 0, 0

    def varint(self) -> int:
        if self.at + 10 > self._base + len(self._window) < self.size:
            self._window = self._file.read(self._offset + self.at, min(_WINDOW, self.size - self.at))
            self._base = self.at
        value = shift = 0
        place = self.at - self._base
        for byte in self._window[place : place + 10]:
            value |= (byte & 127) << shift
            shift += 7
            if byte < 128:
                self.at += shift // 7
                return value
        raise Malformed("ends inside a number")

    def skip(self, size: int) -> None:
        if size > self.size - self.at:
            raise Malformed(f"has a field of {size:,} bytes where {self.size - self.at:,} are left")
        self.at += size

    def rest(self) -> memoryview:
        if self._base or len(self._window) < self.size:
            self._window, self._base = self._file.read(self._offset, self.size), 0
        return memoryview(self._window)[self.at :]

    def packed_floats(self, size: int) -> NDArray[Any]:
        data = self.rest()[:size]
        self.skip(size)
        if size % 4:
            raise Malformed("has floats that are cut off")
        return np.frombuffer(data, "<f4")

    def tagged_floats(self, tag: int) -> NDArray[Any]:
        """Reads a run of floats that each follow their own tag. The first one's tag has been read already."""
        data = self.rest()
        count = (len(data) + 1) // 5
        others = np.frombuffer(data, np.uint8)[4::5][: max(count - 1, 0)] != tag
        count = int(others.argmax()) + 1 if others.any() else max(count, 1)
        self.skip(5 * count - 1)
        return np.ndarray((count,), "<f4", data, strides=(5,))


def parse(file: File, offset: int, size: int, head: bytes, dialect: str) -> Record:
    """Reads the record at `offset`. `head` is as much of its start as is at hand. Raises Malformed."""
    cursor, singa = _Cursor(file, offset, size, head), dialect == "singa"
    floats_field, bytes_field, label_field = _FIELDS[dialect]
    numbers: dict[int, int] = {}
    axes: list[int] = []
    floats: list[NDArray[Any]] = []
    start = length = fields = 0
    while cursor.at < size:
        if (fields := fields + 1) > _MAX_FIELDS:
            raise Malformed(f"has more than {_MAX_FIELDS:,} fields")
        tag = cursor.varint()
        field, wire = tag >> 3, tag & 7
        if field == 0 or wire not in (0, 1, 2, 5) or (field == 3 and wire != (2 if singa else 0)):
            raise Malformed(f"has a field that does not belong, at its byte {cursor.at - 1:,}")
        if wire == 0:
            numbers[field] = cursor.varint()
            if singa and field == 1:
                axes.append(numbers[1])
        elif field == floats_field and wire != 1:
            floats.append(cursor.tagged_floats(tag) if wire == 5 else cursor.packed_floats(cursor.varint()))
        elif wire != 2:
            cursor.skip(8 if wire == 1 else 4)
        else:
            count = cursor.varint()
            if field == bytes_field:
                start, length = cursor.at, count
            end = cursor.at + count
            while singa and field == 1 and cursor.at < end and len(axes) <= _MAX_AXES:
                axes.append(cursor.varint())
            cursor.skip(max(end - cursor.at, 0))
    label = (numbers.get(label_field, 0) + 2**31) % 2**32 - 2**31
    values = np.concatenate(floats) if floats and (singa or not length) else None
    values = values if values is not None and values.size else None
    count = length if values is None else values.size
    if not count:
        raise Malformed("holds no values")
    if not singa and numbers.get(7) and length:
        return Record(ENCODED, (), label, start, length, None)
    shape = tuple(axes) if singa else (numbers.get(1, 0), numbers.get(2, 0), numbers.get(3, 0))
    if singa and (not 0 < len(shape) <= _MAX_AXES or math.prod(shape) != count):
        shape = (count,)  # SINGA goes by the job's shape, so writers need not get this one right.
    if math.prod(shape) != count:
        raise Malformed(f"has the shape {list(shape)} and {count:,} values")
    return Record(PIXELS if values is None else FLOATS, shape, label, start, length, values)
