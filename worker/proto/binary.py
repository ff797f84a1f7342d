"""Finds the fields of a large binary message without copying it. The library would hold it all twice,
and would spend gigabytes on a small file of empty messages."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 2**31 - 1
"""Protobuf's own limit."""
MAX_FIELDS = 100_000
"""Of one message."""
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5


class Malformed(ValueError):
    """Worded to follow the file's name."""


class Field(NamedTuple):
    number: int
    kind: int
    body: memoryview
    whole: memoryview
    """With its tag and length."""


def mapped(path: Path | str) -> memoryview:
    """The file's bytes, which are read only when they are touched. Raises Malformed."""
    try:
        if not os.path.isfile(path):
            raise Malformed("is not a file")
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
                raise Malformed("is 2 GiB or larger, which no protobuf message can be")
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")
    except OSError as error:
        raise Malformed(f"cannot be read: {error.strerror}") from None


def fields(data: memoryview, most: int = MAX_FIELDS) -> Iterator[Field]:
    """Raises Malformed."""
    at = 0
    for _ in range(most):
        if at == len(data):
            return
        tag, start = _varint(data, at)
        number, kind = divmod(tag, 8)
        if not number or kind not in (VARINT, FIXED64, SIZED, FIXED32):
            raise Malformed("is damaged, or is of another format")
        if kind == SIZED:
            size, start = _varint(data, start)
        else:
            size = _varint(data, start)[1] - start if kind == VARINT else 8 if kind == FIXED64 else 4
        if start + size > len(data):
            raise Malformed(f"is truncated: a field of {size:,} bytes has only {len(data) - start:,}")
        yield Field(number, kind, data[start : start + size], data[at : start + size])
        at = start + size
    raise Malformed(f"has a message of {most:,} fields or more, which is over the limit")


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise Malformed("is truncated, or is of another format")
