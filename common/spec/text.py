"""Turns the bytes of users' files into text.

A byte-order mark says which encoding a file has. Without one, it is the stated encoding or else UTF-8, and
bytes that do not fit are an error. Nothing is guessed, since a wrong guess changes names in silence.
"""

import codecs
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from pscluster.common.errors import InputError

SAVE_AS_UTF8 = "save it again as UTF-8"
OR_NAME_THE_ENCODING = f"{SAVE_AS_UTF8}, or name its encoding, as in `encoding: cp1252` for western Windows"
NOT_UTF8 = "is not UTF-8 text; if it is a path, rename the file or folder whose name has the `?`"


class NotText(ValueError):
    """The message is worded to follow the file's name."""


def decode_blocks(
    blocks: Iterable[bytes], encoding: str | None = None, *, cure: str = SAVE_AS_UTF8, errors: str = "strict"
) -> Iterator[str]:
    """Yields the text in pieces, with no byte-order mark and with "\\n" ending every line.

    `encoding` is the name of one of Python's codecs. Raises NotText, whose message ends with `cure`.
    """
    codec = codecs.lookup(encoding or "utf-8")
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), errors)
    line, held = 1, ""
    for block in itertools.chain(filter(None, blocks), [b""]):
        try:
            text = held + decoder.decode(block, final=not block)
        except UnicodeError as error:
            sound = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            line += max(sound.count(b"\n"), sound.count(b"\r"))
            name = (decoder.encoding or codec).name.upper()
            raise NotText(f"is not valid {name} text in line {line}; {cure}") from None
        # What a last CR means depends on the next block. So does a Ctrl-Z, with which DOS tools end a file.
        held = text[-1] if block and text.endswith(("\r", "\x1a")) else ""
        text = text.removesuffix(held if block else "\x1a")
        # Files that were joined have marks in the middle.
        text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise NotText(
                f"is not a text file: line {line} has a zero byte, as binary files, UTF-32 and UTF-16 "
                f"without a byte-order mark do; {cure}"
            )
        line += text.count("\n")
        if text:
            yield text


def decode(data: bytes) -> str:
    """Returns the text of a whole file, as `decode_blocks` reads it. Raises NotText."""
    return "".join(decode_blocks([data]))


def glimpse(start: bytes) -> str:
    """Returns the start of any file as characters, which serve only to tell the file's format."""
    text: str = webencodings.decode(start, webencodings.UTF8)[0]
    return text


def read_text_file(path: Path | str, limit: int, what: str, *, named: str = "", cure: str = "") -> str:
    """Returns the text of a file of at most `limit` bytes, the limit for `what`. Raises InputError.

    If the file cannot be read, the message calls it `named`, and ends with `cure`.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise InputError(f"{path} is larger than {limit >> 20} MiB, the limit for {what}")
        return decode(data)
    except OSError as error:
        raise InputError(f"cannot read {named or path}: {error.strerror}{cure}") from None
    except NotText as error:
        raise InputError(f"{path} {error}") from None


def is_utf8(name: str | os.PathLike[str]) -> bool:
    """Tells whether a path or an argument is text. Python keeps its other bytes as lone surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in os.fspath(name))
