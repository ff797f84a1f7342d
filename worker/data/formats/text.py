"""A text as windows of characters, each labelled with the character that follows it."""

import codecs
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import BYTES, SourceSpec
from pscluster.common.spec.text import OR_NAME_THE_ENCODING, decode_blocks
from pscluster.worker.data.fetch.cache import index_file, mapped
from pscluster.worker.data.fetch.files import blame, reading, stamp, unpacked_blocks
from pscluster.worker.data.fetch.pages import release
from pscluster.worker.data.samples.form import DATA, LABEL
from pscluster.worker.data.samples.table import Field, Known, Numbers, SampleTable

MAX_VOCABULARY = 1 << 16
MAX_UNPACKED_RATIO = 100
"""A packed text may grow this many times. Prose packs to about a third."""

_BLOCK = 1 << 18
_CODE_POINTS = 0x110000


def _blocks(path: Path) -> Iterator[bytes]:
    most = max(path.stat().st_size * MAX_UNPACKED_RATIO, 16 << 20)
    for block in unpacked_blocks(path):
        if (most := most - len(block)) < 0:
            raise InputError(f"{path} unpacks to over {MAX_UNPACKED_RATIO} times its size; unpack it first")
        yield block


def _text(path: Path, encoding: str | None) -> Iterator[str]:
    with reading(path):
        if encoding == BYTES:
            yield from (block.decode("latin-1") for block in _blocks(path))
        else:
            cure = f"{OR_NAME_THE_ENCODING}. To train on its bytes, set `encoding: bytes`"
            yield from (
                text.replace("\x1a", "") for text in decode_blocks(_blocks(path), encoding, cure=cure)
            )


def _write_codes(path: Path, encoding: str | None, out: IO[bytes]) -> dict[str, Any]:
    """Writes each character as two bytes: its place among the characters, in the order of their first use."""
    places, found, length = np.full(_CODE_POINTS, -1, np.int32), list[int](), 0
    for block in _text(path, encoding):
        points = np.frombuffer(codecs.encode(block, "utf-32-le", "replace"), "<u4")
        new = np.unique(points[places[points] < 0])
        places[new] = np.arange(len(found), len(found) + len(new))
        found += new.tolist()
        if len(found) > MAX_VOCABULARY:
            raise InputError(
                f"{path} has more than {MAX_VOCABULARY:,} different characters; check `encoding`"
            )
        out.write(places[points].astype("<u2").data)
        length += len(points)
    return {"length": length, "characters": found}


def read_vocabulary(path: Path, encoding: str | None) -> tuple[str, ...]:
    text = ""
    for block in _text(path, encoding):
        if len(text := text + block) > MAX_VOCABULARY + 2:
            raise InputError(f"{path} has more than {MAX_VOCABULARY:,} characters; list each one once")
    if text.endswith("\n") and text.count("\n") > 1:  # An editor has ended the file with a new line.
        text = text[:-1].removesuffix("\r") if text.count("\r") > 1 else text[:-1]
    if twice := [character for character, count in Counter(text).items() if count > 1]:
        raise InputError(f"{path} has {twice[0]!r} twice; list each character once, with nothing between")
    if not text:
        raise InputError(f"{path} is empty; list each character once, with nothing between")
    return tuple(text)


class _Windows(Field):
    """The windows of a text that is cut into `streams` parts.

    Sample i is window i // streams of part i % streams.
    """

    checked = True

    def __init__(
        self, path: Path, codes: NDArray[Any], numbers: Numbers, source: SourceSpec, shift: int
    ) -> None:
        assert source.window
        self._codes, self._numbers, self._shift = codes, numbers, shift
        self._streams, self._stride = source.streams or 1, source.stride or source.window
        self._span = len(codes) // self._streams
        # A part's last window runs into the next part, as in SINGA, but never beyond the text.
        last_start = min(self._span - 1, len(codes) - (self._streams - 1) * self._span - source.window - 1)
        rows = max(last_start // self._stride + 1, 0) * self._streams
        super().__init__(path, rows, (source.window,), np.dtype(np.int64))

    def read(self, rows: Numbers, out: NDArray[Any]) -> None:
        starts = rows % self._streams * self._span + rows // self._streams * self._stride + self._shift
        out[...] = self._numbers[self._codes[starts[:, None] + np.arange(self.size)]].reshape(out.shape)

    def place(self, row: int) -> str:
        return f"{self.path}, window {row} (counting from 0)"


def _first_line(codes: NDArray[Any], code: int, newline: int) -> int:
    line = 1
    for start in range(0, len(codes), _BLOCK):
        run = codes[start : start + _BLOCK]
        found = np.flatnonzero(run == code)
        line += int((run[: found[0] if found.size else None] == newline).sum())
        release(codes)
        if found.size:
            break
    return line


def read_text(
    path: Path, vocabulary: Path | None, source: SourceSpec, known: Sequence[str], holdout: float | None
) -> list[SampleTable]:
    """Returns one table or, with `holdout`, two, of which the second is that share of the text's end."""
    write = functools.partial(_write_codes, path, source.encoding)
    file, summary = index_file(path, ("characters", source.encoding), stamp(path), write)
    codes = mapped(file)[: 2 * summary["length"]].view("<u2")
    own = list(map(chr, summary["characters"]))
    with blame("vocabulary"):
        classes = read_vocabulary(vocabulary, source.encoding) if vocabulary else tuple(known or sorted(own))
        if known and classes != tuple(known):
            raise InputError(f"{vocabulary} is not the training set's vocabulary; remove this key")
    places = {character: place for place, character in enumerate(classes)}
    for code, character in enumerate(own):
        if character not in places:
            line = _first_line(codes, code, own.index("\n") if "\n" in own else -1)
            cure = f"add it to {vocabulary}" if vocabulary else "give data.train a `vocabulary` file with it"
            raise InputError(f"{path}:{line}: {character!r} is not in the vocabulary; {cure}, or remove it")
    numbers = np.array([places[character] for character in own], np.int64)
    cut = len(codes) - round(len(codes) * (holdout or 0))
    tables = []
    for part in (codes[:cut], codes[cut:]) if holdout else (codes,):
        inputs, labels = (_Windows(path, part, numbers, source, shift) for shift in (0, 1))
        if not inputs.rows:
            whole = "a part of " if holdout else ""
            raise InputError(
                f"{whole}{path} has {len(part):,} characters, too few for {source.streams or 1} of these "
                "windows and the character after; use a shorter window or a longer text",
                key=("window",),
            )
        tables.append(SampleTable({DATA: inputs, LABEL: labels}, Known(classes)))
    return tables
