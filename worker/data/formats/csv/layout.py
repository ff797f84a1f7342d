"""Finds the table in a CSV file: its delimiter, its header and its first row.

A guess here may lead to an error further on, but never drops a row that could be a sample.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.worker.data.formats.csv.header import Head, Row, filled, header_names, looks_like_comment
from pscluster.worker.data.formats.csv.numbers import is_number
from pscluster.worker.data.formats.csv.text import CsvText

MAX_COLUMNS = 1_000_000
MAX_PREAMBLE = 10_000
"""The table must begin within this many lines."""

# The layout is judged from this many rows or cells, whichever is reached first.
_HEAD_ROWS = 100
_HEAD_CELLS = 3000
_MIN_HEAD_ROWS = 12
# Commas come late because they also occur inside numbers, and spaces last because they occur anywhere.
_DELIMITERS = "\t;|, "
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    first_line: int
    """Samples begin at or after this line."""
    positions: list[int]
    """Where the columns are in a row. Those with neither a name nor a value are left out."""
    header: list[str] | None
    """The name of each of `positions`."""
    header_line: int = 0
    signs: frozenset[int] | None = None
    """If only its looks make a row the header: the positions where it has a word above numbers."""


def find_layout(
    text: CsvText, source: SourceSpec, names: Collection[str], expected: Collection[str]
) -> CsvLayout:
    """Returns where the table is.

    `names` are the columns that the job asks for by name, and `expected` is the training set's header.
    """
    path, start = text.path, (source.skip or 0) + 1
    declared = _EXCELS_HINT.fullmatch(next(text.lines(), ""))
    if declared:
        start = max(start, 2)
    delimiter = source.delimiter or (declared[1] if declared else _find_delimiter(text, start))
    head = _head(text, delimiter, start, source.comments)
    if not head:
        raise InputError(f"{path} holds no samples")
    judged = Head(path, head, source)
    found = judged.header(names, expected)
    header = header_names(head[found.at].cells) if found else []
    body = head[found.at + 1 :] if found else judged.without_header()
    if not body:
        raise InputError(f"{path} holds no samples, only a header")
    plain = [row for row in body if not looks_like_comment(row.cells, source.comments)] or body
    # A row with more cells than the rest is at fault, and must not widen the table.
    lengths = Counter(len(row.cells) for row in plain)
    usual = max(lengths, key=lambda length: (lengths[length], length > 1))
    used = {i for row in plain for i in filled(row.cells[:usual])}
    positions = sorted(used | set(filled(header)))
    if not found:
        return CsvLayout(delimiter, body[0].line, positions, None)
    line = head[found.at].line
    if max(used, default=0) >= len(header):
        raise InputError(
            f"{path}, row {line}: the header has {len(header)} cells, and the rows have {usual}; name every "
            f"column, and put quotes around numbers that hold the delimiter. If this row is a title, set "
            f"`skip: {line}`"
        )
    return CsvLayout(delimiter, body[0].line, positions, [header[i] for i in positions], line, found.signs)


def _head(text: CsvText, delimiter: str, start: int, comments: bool | None) -> list[Row]:
    head: list[Row] = []
    cells = 0
    for run in text.runs(delimiter, start, 1):
        for row in map(Row, run.lines, run.rows):
            if row.line >= start + MAX_PREAMBLE:
                if not cells and all(one.cells[0].startswith("# ") for one in head):
                    raise InputError(
                        f"{text.path} begins with {MAX_PREAMBLE:,} blank lines or comments, the limit; "
                        "set `skip` to the number of lines above the table"
                    )
                return head
            if len(row.cells) > MAX_COLUMNS:
                raise InputError(
                    f"{text.path}, row {row.line}: there are {len(row.cells):,} cells, and the limit is "
                    f"{MAX_COLUMNS:,}; put each sample on a line of its own, or use npy"
                )
            if filled(row.cells):
                head.append(row)
                # Comments do not count, since a file may open with many of them.
                if not looks_like_comment(row.cells, comments):
                    cells += max(len(row.cells), _HEAD_CELLS // _HEAD_ROWS)
        if cells >= _HEAD_CELLS and len(head) >= _MIN_HEAD_ROWS:
            break
    return head


def _find_delimiter(text: CsvText, start: int) -> str:
    """Returns the first candidate that cuts numbers out of about as many rows as any candidate does."""

    def first_lines(unless: tuple[str, ...]) -> list[str]:
        lines = itertools.islice(text.lines(start), MAX_PREAMBLE)
        kept = (line[:20_000] for line in lines if not line.startswith(unless))
        return list(itertools.islice(kept, _HEAD_ROWS))

    # Samples may begin with the mark of a comment too.
    sample = first_lines(("\n", "#")) or first_lines(("\n",))
    scores = {}
    for delimiter in _DELIMITERS:
        rows = (
            next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True)) for line in sample
        )
        scores[delimiter] = sum(len(cells) > 1 and any(map(is_number, cells)) for cells in rows)
    best = max(scores.values())
    if best == 0:
        # There is no number anywhere. Whatever splits the rows lets the error name a cell.
        return max(_DELIMITERS[:-1], key=lambda delimiter: sum(delimiter in line for line in sample))
    return next(delimiter for delimiter, score in scores.items() if score > best / 2)
