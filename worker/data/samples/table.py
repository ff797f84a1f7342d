"""Samples as files hold them, whatever the format."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import Key
from pscluster.worker.data.fetch.pages import release
from pscluster.worker.data.samples.form import Form

Numbers = NDArray[np.int64]

_SCAN_VALUES = 1 << 21
_PROBES = 64
_PROBE_VALUES = 1 << 14


class Field(ABC):
    """What a file holds for one of the net's inputs. Any thread may read it."""

    key: Key = ()
    """Its place in the job, for errors."""
    checked = False
    """Whether opening it has shown that all its values are finite."""
    unlike: str | None = None
    """If its samples differ in size, this says so in words. `shape` is then the most that all have."""

    def __init__(self, path: Path, rows: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.path, self.rows, self.shape, self.dtype = path, rows, shape, dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def belongs_to(self, set_key: Key) -> None:
        """Completes `key`, which a reader gives within its set, with the key of that set."""
        self.key = (*set_key, *(self.key or ("path",)))

    @abstractmethod
    def read(self, rows: Numbers, out: NDArray[Any]) -> None:
        """Reads samples into `out`, which is C-contiguous, of any type, and has room for exactly these."""

    def sample(self, row: int) -> NDArray[Any]:
        """Returns one sample in its own size."""
        values: NDArray[Any] = self.take(np.array([row]))[0]
        return values

    def smallest(self, axis: int) -> int:
        """Returns the row of a sample that is as short along that axis as any."""
        return 0

    def take(self, rows: Numbers) -> NDArray[Any]:
        out = np.empty((len(rows), *self.shape), self.dtype)
        self.read(rows, out)
        return out

    def scan(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields runs of rows, each with its first row's number. One run is in memory at a time."""
        step = 1 if self.unlike else max(_SCAN_VALUES // self.size, 1)
        for start in range(0, self.rows, step):
            stop = min(start + step, self.rows)
            yield start, self.sample(start)[None] if self.unlike else self._run(start, stop)

    def place(self, row: int) -> str:
        return f"{self.path}, row {row} (counting from 0)"

    def fingerprint(self) -> int:
        """Returns a checksum of evenly spread rows."""
        if self.size == 1:
            return checksum(self.take(spread_rows(self.rows, _PROBES * _PROBES)))
        return checksum(np.array([self._probe(int(row)) for row in spread_rows(self.rows, _PROBES)]) % 2**24)

    def _probe(self, row: int) -> int:
        return checksum(self.sample(row).flat[:_PROBE_VALUES])

    def _run(self, start: int, stop: int) -> NDArray[Any]:
        return self.take(np.arange(start, stop))


def spread_rows(rows: int, most: int) -> Numbers:
    return np.unique(np.arange(most) * (rows - 1) // (most - 1))


def checksum(values: NDArray[Any]) -> int:
    """Returns the same checksum for the same numbers, whatever type they are stored in."""
    with np.errstate(over="ignore"):
        return zlib.crc32(np.ascontiguousarray(values, "<f4").data)


class ArrayField(Field):
    """An array in memory or in a mapped file."""

    def __init__(
        self,
        path: Path,
        values: NDArray[Any],
        place: Callable[[int], str] | None = None,
        *,
        key: Key = (),
        rows: int = 0,
    ) -> None:
        """`rows` is the set's length, if `values` has only the first of them, as after a glance."""
        super().__init__(path, rows or len(values), values.shape[1:] or (1,), values.dtype)
        self.values, self._place, self.key = values, place, key

    def read(self, rows: Numbers, out: NDArray[Any]) -> None:
        out[...] = self.values[rows].reshape(out.shape)

    def place(self, row: int) -> str:
        return self._place(row) if self._place else super().place(row)

    def fingerprint(self) -> int:
        found = super().fingerprint()
        release(self.values)
        return found

    def _run(self, start: int, stop: int) -> NDArray[Any]:
        release(self.values)
        return self.values[start:stop]


class ParsedField(ArrayField):
    """Columns of a CSV file."""

    def fingerprint(self) -> int:
        return checksum(self.values)


class Known(msgspec.Struct, frozen=True):
    """What the training set settles for the other sets, and for predictions."""

    classes: tuple[str, ...] = ()
    """The names of the labels, or a text's vocabulary. Empty if the labels are plain numbers."""
    columns: tuple[str, ...] = ()
    """The names of the numeric inputs, for a CSV file with a header."""
    indexes: dict[str, bytes] = {}
    """For each `indexed` input, its sorted keys as little-endian int64."""
    width: int = 0
    """The number of a CSV file's columns, used or not."""


@dataclass(frozen=True)
class SampleTable:
    """All that one set's files hold: a field for each of the net's inputs, with the same number of rows."""

    fields: dict[str, Field]
    known: Known = field(default_factory=Known)
    forms: dict[str, Form] = field(default_factory=dict)

    def __len__(self) -> int:
        return next(iter(self.fields.values())).rows

    def fingerprint(self) -> int:
        """Returns a checksum of the fields, and of the means and deviations."""
        parts = [field.fingerprint() for field in self.fields.values()]
        parts += [
            checksum(v) for form in self.forms.values() for v in (form.mean, form.gain) if v is not None
        ]
        return zlib.crc32(np.array(parts, "<u4").data)
