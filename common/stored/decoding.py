"""Decodes the JSON that we have stored, with one kind of error for whatever has become of it."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def decode_json(text: Any, kind: type[T]) -> T:
    """Raises `msgspec.DecodeError`, also for bytes that are not UTF-8 and for nesting beyond the stack."""
    try:
        return msgspec.json.decode(text, type=kind)
    except UnicodeError:
        raise msgspec.DecodeError("it is not UTF-8 text") from None
    except RecursionError:
        raise msgspec.DecodeError("it is nested too deeply") from None
