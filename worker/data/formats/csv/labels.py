"""Reads a CSV file's labels, which turn out to be either numbers or class names."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import MAX_CLASSES
from pscluster.worker.data.formats.csv.numbers import is_number
from pscluster.worker.data.formats.csv.samples import SampleRows, cells_of
from pscluster.worker.data.formats.csv.text import Run
from pscluster.worker.data.samples.classes import MISSING, number_classes

_MAX_SPELLINGS = 4 * MAX_CLASSES
_CHUNK = 1 << 20


class Labels:
    """Gathers the label columns run by run for `read_csv`, in 8 bytes a cell.

    A column of mostly words holds class names. In one of mostly numbers, a word is a fault. Until that is
    known, each row holds the number of its label's spelling, and each spelling is kept once.
    """

    def __init__(self, samples: SampleRows, columns: list[int], classes: Sequence[str], rows: int) -> None:
        self._samples, self._columns, self._classes = samples, columns, tuple(classes)
        self._values = np.empty((rows, len(columns)), np.float64)
        self._codes = self._values.view(np.int64).reshape(-1)
        self._rows = 0
        self._are_numbers = len(columns) > 1
        self._spellings: dict[str, int] = {}
        self._first_lines: list[int] = []
        self.counts: Counter[str] = Counter()
        """How often each spelling came while the labels could still be class names."""

    def add(self, run: Run) -> None:
        cells = cells_of(run.rows, self._columns)
        start, self._rows = self._rows, self._rows + len(run.rows)
        if self._are_numbers:
            self._values[start : self._rows] = self._samples.numbers(cells, run.lines, self._columns)
            return
        self.counts.update(cells)
        if len(self.counts) > len(self._spellings):
            for cell, line in zip(cells, run.lines, strict=True):
                if cell not in self._spellings:
                    self._spellings[cell] = len(self._spellings)
                    self._first_lines.append(line)
        self._codes[start : self._rows] = list(map(self._spellings.__getitem__, cells))
        if len(self._spellings) > _MAX_SPELLINGS and not self._take_as_numbers():
            raise InputError(
                f"{self._place(_MAX_SPELLINGS)}: more than {MAX_CLASSES:,} class names; "
                "check that these are the labels"
            )

    def finish(self) -> tuple[NDArray[Any], tuple[str, ...]]:
        """Returns the labels, and the class names if there are any."""
        if self._are_numbers or self._take_as_numbers():
            return self._values[: self._rows], self._classes
        for cell, spelling in self._spellings.items():
            if "\n" in cell.strip():
                raise InputError(f"{self._place(spelling)}: the label spans lines; look for a stray quote")
        numbers, classes = number_classes(list(self._spellings), self._classes, self._place)
        self._translate(numbers, self._codes)
        return self._codes[: self._rows], classes

    def _place(self, spelling: int) -> str:
        return self._samples.place(self._first_lines[spelling], self._columns[0])

    def _take_as_numbers(self) -> bool:
        """Turns the labels so far into numbers, unless they are class names. Returns whether it did."""
        numeric = sum(count for cell, count in self.counts.items() if is_number(cell))
        given = sum(count for cell, count in self.counts.items() if cell.strip().lower() not in MISSING)
        # Numbers beside `classes` are positions in that list, unless the list names numbers itself.
        self._are_numbers = 2 * numeric >= given and not any(map(is_number, self._classes))
        if self._are_numbers:
            numbers = self._samples.numbers(list(self._spellings), self._first_lines, self._columns)
            self._translate(numbers[:, 0], self._values[:, 0])
        return self._are_numbers

    def _translate(self, meanings: NDArray[Any], out: NDArray[Any]) -> None:
        """Replaces each spelling's number in place, so that a long column is never held twice."""
        for start in range(0, self._rows, _CHUNK):
            part = slice(start, min(start + _CHUNK, self._rows))
            out[part] = meanings[self._codes[part]]
