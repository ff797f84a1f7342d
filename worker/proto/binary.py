"""Reads a message in protobuf's binary format, and words what can be wrong with its file."""

import mmap
import os
from pathlib import Path
from typing import Any

MAX_BYTES = 2**31 - 1
"""This is protobuf's own limit."""


class Malformed(ValueError):
    """The message is worded to follow the file's name."""


def decode(message: Any, data: bytes | memoryview) -> Any:
    """Returns `data` as an instance of the class `message`. Raises Malformed."""
    from google.protobuf.message import DecodeError

    try:
        return message.FromString(data)
    except (DecodeError, UnicodeError):
        raise Malformed("is truncated or damaged, or is of another format") from None


def read_message(message: Any, path: Path | str) -> Any:
    """Returns a file as an instance of the class `message`. Raises Malformed."""
    if not os.path.isfile(path):
        raise Malformed("is not a file")
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
                raise Malformed("is 2 GiB or larger, which no protobuf message can be")
            # Mapping the file leaves the parser's copy as the only one in memory.
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")
    except OSError as error:
        raise Malformed(f"cannot be read: {error.strerror}") from None
    return decode(message, data)


def text_of(value: str | bytes) -> str:
    """Returns a string field as text. protobuf gives bytes for one that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
