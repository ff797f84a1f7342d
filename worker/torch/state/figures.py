"""Sums over a step's samples that a framework logs, such as its loss. They travel with the gradient."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pscluster.common.model.tensors import Floats

LOSS, LOSS_WEIGHT = " loss", " weight of the loss"
MAX_FIGURES = 256
ROOM = 2 * MAX_FIGURES + 2
"""Each figure has a value, and a mark if that is not finite. Then come the chief's unit and a checksum."""
_UNIT = 2.0**-40
"""A worker's weight may be tiny, and a sum that is divided by it must stay within float32."""


def checksum_of(names: Iterable[str]) -> float:
    """Returns a number between 0 and 1, which a mean over workers with the same names leaves as it is."""
    return zlib.crc32("\n".join(sorted(names)).encode()) / 2**32


class StepFigures:
    """Owns this worker's sums for the present step, and turns them into those of all workers.

    The servers take a mean by the workers' weights. So each worker sends its sums divided by its weight, and
    the chief sends a unit in the same way, which shows what the mean has divided by.
    """

    def __init__(self) -> None:
        self._own: dict[str, Any] = {}
        self.totals: dict[str, Any] = {}
        """The last step's sums. They are this worker's alone, unless the workers run the optimiser."""

    @property
    def are_of_all(self) -> bool:
        """Whether `totals` has the sums of all workers, for every name."""
        return self.totals is not self._own and len(self._own) <= MAX_FIGURES

    def begin_step(self) -> None:
        self._own = self.totals = {}

    def add(self, sums: Mapping[str, Any]) -> None:
        """Takes numbers or tensors. All workers must give the same names, if only with 0."""
        for name, value in sums.items():
            self._own[name] = self._own[name] + value if name in self._own else value

    def write(self, room: Floats, weight: float, *, is_chief: bool) -> None:
        room[:] = 0
        if names := self._names():
            with np.errstate(all="ignore"):
                values = np.float32(np.array([float(self._own[name]) for name in names]) * (_UNIT / weight))
            room[: len(names)] = np.nan_to_num(values, posinf=0, neginf=0)
            room[MAX_FIGURES:][: len(names)] = ~np.isfinite(values)
            room[-2:] = is_chief * _UNIT / weight, checksum_of(self._names())

    def read(self, mean: Floats) -> None:
        if not (self._own and mean[-2] and abs(mean[-1] - checksum_of(self._names())) < 1e-5):
            return  # The workers have given other names.
        values = np.where(mean[MAX_FIGURES:-2], np.nan, mean[:MAX_FIGURES].astype(float) / float(mean[-2]))
        self.totals = self._own | dict(zip(self._names(), values.tolist(), strict=False))

    def _names(self) -> list[str]:
        return sorted(self._own)[:MAX_FIGURES]
