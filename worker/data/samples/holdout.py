"""Splits a test set off the training file."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.splitmix import mix

_SEED = 0x686F6C646F7574  # fixed, so that jobs with different seeds are tested on the same rows


@dataclass(frozen=True)
class Holdout:
    """Cuts the file into `held` runs of rows and holds out one row of each, chosen by a hash.

    Both parts keep the file's order, a file sorted by class is split in proportion, and no table of
    rows is stored. Needs 0 < held < rows, and rows * held < 2**63.
    """

    rows: int
    held: int

    @classmethod
    def of(cls, rows: int, fraction: float) -> "Holdout":
        held = round(rows * fraction)
        if not 0 < held < rows:
            raise InputError(
                f"{fraction:g} of the {rows:,} samples leaves nothing to {'train' if held else 'test'} on; "
                f"choose a {'smaller' if held else 'larger'} part",
                key=("data", "holdout"),
            )
        if held * rows >= 2**63:
            raise InputError("too many samples to split; hold out a smaller part", key=("data", "holdout"))
        return cls(rows, held)

    def test_rows(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        start = indices * self.rows // self.held
        length = (indices + 1) * self.rows // self.held - start
        draw = (mix(indices.astype(np.uint64) + _SEED) >> 1).astype(np.int64)
        return start + draw % length

    def train_rows(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        # The runs before run r hold r * (rows - held) // held training rows, and r test rows.
        run = ((indices + 1) * self.held - 1) // (self.rows - self.held)
        rows = indices + run
        return rows + (rows >= self.test_rows(run))

    def is_held(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        run = ((rows + 1) * self.held - 1) // self.rows
        return np.equal(self.test_rows(run), rows)
