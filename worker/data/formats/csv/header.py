"""Tells the header of a CSV file, and any title above it, from the samples.

A row is left out of the samples only if the job names its cells, or if it could not be a sample. Where it
could be either, the error names the key that settles it.
"""

import re
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.worker.data.formats.csv.numbers import is_number
from pscluster.worker.data.samples.classes import MISSING, clean


class Row(NamedTuple):
    line: int
    cells: list[str]


class Header(NamedTuple):
    at: int
    """Its place among the rows of the file's head."""
    signs: frozenset[int] | None = None
    """If only its looks make it the header: the positions where it has a word above numbers."""


def header_names(cells: Sequence[str]) -> list[str]:
    """Returns the cells as names. numpy.savetxt writes "# " before the first."""
    names = [clean(cell) for cell in cells]
    return [names[0].removeprefix("# "), *names[1:]]


def looks_like_comment(cells: Sequence[str], comments: bool | None) -> bool:
    """Tells whether a row may be a comment. `comments` is the job's key, which leaves no doubt."""
    first = cells[0].strip()
    if comments is False or not first.startswith("#") or first.lower() in MISSING:
        return False
    return comments or not any(map(is_number, cells[1:]))


def header_or_sample(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, row {line}: this could be the header or a sample; "
        "say which with `header: true` or `header: false`"
    )


def filled(cells: Sequence[str]) -> list[int]:
    """Returns the positions of the cells that are not blank."""
    return [i for i, cell in enumerate(cells) if cell.strip()]


class Head:
    """The first rows of a file that are not blank. `find_layout` asks it which of them is the header."""

    def __init__(self, path: Path, rows: list[Row], source: SourceSpec) -> None:
        self._path, self._rows, self._source = path, rows, source
        self._numbers = [{i for i, cell in enumerate(row.cells) if is_number(cell)} for row in rows]
        self._filled = [filled(row.cells) for row in rows]
        everything = list(range(len(rows)))
        self._plain = [n for n in everything if not self._is_remark(n)] or everything
        samples = [n for n in self._plain if self._numbers[n]]
        self._first_sample = min(samples, default=len(rows))
        typical = [self._filled[n] for n in samples or self._plain]
        self._width = _usual([len(positions) for positions in typical])
        self._last = _usual([positions[-1] for positions in typical])

    def header(self, names: Collection[str], expected: Collection[str]) -> Header | None:
        """Returns the header, if there is one. Raises InputError if a row could be lost by that answer.

        `names` are the columns that the job asks for by name, and `expected` is the training set's header.
        """
        if self._source.header is False:
            return None
        # A sample may read like a header of numbers.
        numbered = all(map(is_number, expected))
        at = self._row_with(names) if names else None
        if at is None and not numbered:
            at = self._row_with(expected)
        if at is not None:
            self._check_titles(at)
            return Header(at)
        at = self._candidate()
        if not self._numbers[at] and any(self._row_with([name]) == at for name in names):
            self._check_titles(at)
            return Header(at)  # The error about the columns that it lacks says more than a question would.
        signs = (
            frozenset() if self._numbers[at] or self._recurs(at, at) else self._words_above_numbers(at, at)
        )
        if self._source.header or (signs and self._is_wide(at)):
            self._check_titles(at, allowed=bool(signs))
            return Header(at, None if self._source.header else signs)
        first = self._plain[0]
        worded = not self._numbers[first] and self._is_wide(first)
        if worded or _counts_up(self._rows[first].cells) or (expected and self._row_with(expected) == first):
            raise header_or_sample(self._path, self._rows[first].line)
        return None

    def without_header(self) -> list[Row]:
        """Returns the rows of a file that has no header, from the first one that could be a sample."""
        start, one_column = 0, all(len(self._filled[n]) == 1 for n in self._plain)
        for n in self._plain:
            line, cells = self._rows[n]
            alone = len(self._filled[n]) == 1 and _is_word(word := cells[self._filled[n][0]])
            if one_column or not alone or self._recurs(n, n):
                break
            # A lone word above a column of numbers is not even a sample that was cut short.
            if len(cells) == 1 and self._words_above_numbers(n, n):
                start = n + 1
            elif self._source.skip == line - 1:
                break
            else:
                raise InputError(
                    f"{self._path}, row {line}: {word[:40]!r} could be a title or a sample; leave it out "
                    f"with `skip: {line}`, or keep it with `skip: {line - 1}`"
                )
        return self._rows[start:]

    def _is_remark(self, n: int) -> bool:
        cells = self._rows[n].cells
        marked = self._source.comments is not False and cells[0].lstrip().startswith("# ")
        return marked or looks_like_comment(cells, self._source.comments)

    def _is_wide(self, n: int) -> bool:
        return len(self._filled[n]) >= max(min(2, self._width), self._width / 2)

    def _row_with(self, names: Collection[str]) -> int | None:
        wanted = {clean(name).casefold() for name in names}
        found = [
            n
            for n, row in enumerate(self._rows)
            if self._is_wide(n) and wanted <= {name.casefold() for name in header_names(row.cells)}
        ]
        # A comment above the header may mention the columns too.
        plain = [n for n in found if n in self._plain and n <= self._first_sample]
        return min(plain or found, default=None)

    def _candidate(self) -> int:
        """Returns the row that is the header if the file has one."""
        if worded := [n for n in self._plain if n < self._first_sample and self._is_wide(n)]:
            return next((n for n in worded if self._filled[n][-1] >= self._last), worded[-1])
        first = self._plain[0]
        if first > 0 and not self._numbers[first - 1] and len(self._filled[first - 1]) == self._width:
            return first - 1  # numpy.savetxt writes the header as a comment.
        return first

    def _body(self, header: int) -> list[list[str]]:
        """Returns the rows below `header`, without those that repeat it."""
        names = header_names(self._rows[header].cells)
        below = (self._rows[n].cells for n in self._plain if n > header)
        return [cells for cells in below if cells[-1].strip() != names[-1] or header_names(cells) != names]

    def _words_above_numbers(self, n: int, header: int) -> frozenset[int]:
        body = self._body(header)

        def holds_numbers(i: int) -> bool:
            cells = [row[i] for row in body if i < len(row) and row[i].strip().lower() not in MISSING]
            return 2 * sum(map(is_number, cells)) > len(cells)

        return frozenset(
            i for i, cell in enumerate(self._rows[n].cells) if _is_word(cell) and holds_numbers(i)
        )

    def _recurs(self, n: int, header: int) -> bool:
        """Tells whether a word of the row comes again in its column, as a sample's class would."""
        body = self._body(header)
        words = [(i, cell.strip()) for i, cell in enumerate(self._rows[n].cells) if _is_word(cell)]
        return any(i < len(row) and row[i].strip() == word for row in body for i, word in words)

    def _is_title(self, n: int, header: int) -> bool:
        narrow = len(self._filled[n]) < min(self._width, len(self._filled[header]))
        if self._recurs(n, header) or (self._numbers[n] and not narrow):
            return False
        alone = narrow and len(self._filled[n]) == 1 and not self._numbers[n]
        return alone or bool(self._words_above_numbers(n, header))

    def _check_titles(self, header: int, *, allowed: bool = True) -> None:
        for n in range(header):
            cells, line = self._rows[n].cells, self._rows[header].line
            is_comment = self._is_remark(n) and (self._source.comments or not self._recurs(n, header))
            if not (is_comment or (allowed and self._is_title(n, header))):
                raise InputError(
                    f"{self._path}, row {self._rows[n].line}: {cells[self._filled[n][0]][:40]!r} could "
                    f"begin a title or a sample, above what looks like the header in row {line}; leave a "
                    f"title out with `skip: {line - 1}`, and move samples below the header"
                )


def _usual(values: Sequence[int]) -> int:
    """Returns the commonest value, or the largest of several."""
    return max(statistics.multimode(values))


def _is_word(cell: str) -> bool:
    """Tells whether a cell could be a name, and is not just a number that is missing or badly written."""
    text = cell.strip().lower()
    if text in MISSING or text.lstrip("+-") in ("inf", "infinity", "none") or is_number(text):
        return False
    return any(map(str.isalpha, text))


def _counts_up(cells: Sequence[str]) -> bool:
    """Tells whether a row reads 0, 1, 2, ..., like the header that pandas gives to columns without names."""
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,9}", cell.strip())]
    if len(numbers) < max(3, len(filled(cells)) - 1) or (numbers[0] != 0 and len(numbers) < 5):
        return False
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))
