"""Reads a CSV file's text and cuts it into rows. The text is never in memory as a whole."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.text import OR_NAME_THE_ENCODING, decode_blocks
from pscluster.worker.data.fetch.files import lines_of, unpacked_blocks, whole_lines

MAX_CSV_BYTES = 1 << 30  # unpacked
MAX_LINE = 1 << 24

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an .xlsx workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x93NUM": "an npy file; give it as `inputs`, with `labels`",
    b"PAR1": "a Parquet file; convert it to CSV or npy",
}
_END = "\0"


class Run(NamedTuple):
    """Rows that follow one another."""

    lines: Sequence[int]
    """The line on which each row begins."""
    rows: list[list[str]]


class CsvText:
    """A file that has been read through once, and so is known to be text within the limits.

    The reader goes through it again for the layout and for the samples. All methods raise InputError.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._encoding = path, encoding
        self.line_count = self.length = 0
        self.marks: set[str] = set()
        """Which of quote, comma and point occur in the file."""
        for piece in self._pieces():
            self.line_count += piece.count("\n")
            self.length += len(piece)
            self.marks.update(mark for mark in '",.' if mark in piece)

    def _blocks(self) -> Iterator[bytes]:
        size = 0
        for block in unpacked_blocks(self.path):
            if size == 0 and (other := _OTHER_FORMATS.get(block[:4])):
                raise InputError(f"{self.path} is {other}")
            size += len(block)
            if size > MAX_CSV_BYTES:
                raise InputError(
                    f"{self.path} holds more than {MAX_CSV_BYTES >> 20} MiB, the limit for CSV, which every "
                    "worker keeps in memory; convert it to npy, which is memory-mapped"
                )
            yield block

    def _pieces(self) -> Iterator[str]:
        text = decode_blocks(self._blocks(), self._encoding, cure=OR_NAME_THE_ENCODING)
        return whole_lines(self.path, text, MAX_LINE, "put each sample on a line of its own, or use npy")

    def lines(self, first_line: int = 1) -> Iterator[str]:
        return itertools.islice(lines_of(self._pieces()), min(first_line - 1, self.line_count), None)

    def runs(self, delimiter: str, first_line: int, size: int) -> Iterator[Run]:
        """Yields every row from `first_line` on, blank or not, `size` at a time."""
        lines = self.lines(first_line)
        if delimiter == " ":
            lines = map(_single_words, lines)
        # Text holds no NUL, so this last row is swallowed only by a quote that was never closed.
        lines, copies = itertools.tee(itertools.chain(lines, [_END]))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        while True:
            rows: list[list[str]] = []
            before = reader.line_num
            try:
                rows.extend(itertools.islice(reader, size))
            except csv.Error:
                line = first_line + before + sum(map(_height, rows))
                raise InputError(
                    f"{self.path}, row {line}: a cell is longer than {csv.field_size_limit():,} characters; "
                    "look for a quote that is never closed, or set `delimiter`"
                ) from None
            if not rows:
                return
            written = list(itertools.islice(copies, reader.line_num - before))
            starts: Sequence[int] = range(first_line + before, first_line + reader.line_num)
            if len(written) > len(rows):
                starts = list(self._starts(rows, written, delimiter, starts[0]))
            count = len(rows) - (rows[-1] == [_END])
            yield Run(starts[:count], rows[:count])

    def _starts(self, rows: list[list[str]], written: list[str], delimiter: str, first: int) -> Iterator[int]:
        """Yields the line of each row, where some rows span lines, and checks the quotes of those."""
        at = 0
        for cells in rows:
            if (height := _height(cells)) > 1:
                place = f"{self.path}, row {first + at}"
                if cells[-1].endswith(_END):
                    raise InputError(f'{place}: a quote (") is never closed; close it or remove it')
                if not _is_well_quoted(written[at : at + height], delimiter):
                    raise InputError(
                        f'{place}: a quote (") opens a cell that swallows the rows up to row '
                        f"{first + at + height - 1}; close it or remove it"
                    )
            yield first + at
            at += height


def _single_words(line: str) -> str:
    """Prepares a line whose delimiter is any white space. A comment's mark stays with its first word."""
    return re.sub(r'^# +([^\s"]+)', r'"# \1"', line.replace("\t", " ").strip()) + "\n"


def _height(cells: list[str]) -> int:
    return 1 + sum(cell.count("\n") for cell in cells)


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    """Tells whether each closing quote ends its cell. A stray quote is closed by the next one, anywhere."""
    padding = re.compile(rf'" +(?=[{re.escape(delimiter)}\n])')
    unpadded = [padding.sub('"', line) for line in lines]
    try:
        next(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True
