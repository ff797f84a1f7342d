"""How a chunk is cut into runs, and where each lies in the packed chunk. CPU and GPU share this format.

A packed chunk is an array of 32-bit words, typed float32 so that it travels like any other. A run has at most
512 values of one tensor, in groups of 16; the zeros behind a tensor fill its last group.

    EXACT   the float32 values
    BYTES   a byte for each value
    BF16    the upper half of each float32, rounded to the nearest even
    ONEBIT  the mean of the values >= 0, the mean of the others, and a bit for each value: 1 if it is >= 0
"""

import itertools

import numpy as np
import numpy.typing as npt

from pscluster.common.model.plan import LINE, Plan
from pscluster.common.model.tensors import TensorSpec

RUN = 512
LEAST_FOR_ONEBIT = 4096
"""Smaller tensors go exactly: they would save little, and a bias suffers most."""
NEGLIGIBLE = 1e-30
"""A smaller mean is sent as 0, or a dead unit's residual would decay into subnormals, which are slow."""
EXACT, BYTES, BF16, ONEBIT = range(4)
START, COUNT, WORD, KIND, TENSOR = range(5)
"""The columns of a table of runs. START and WORD count from the beginning of the chunk."""

Runs = npt.NDArray[np.int32]


def _kind(tensor: TensorSpec, codec: str) -> int:
    if tensor.kind != "param":
        return BYTES if tensor.kind == "bytes" else EXACT
    if codec == "bf16":
        return BF16
    return ONEBIT if tensor.size >= LEAST_FOR_ONEBIT else EXACT


def _words(kind: int, count: int) -> int:
    groups = -(-count // LINE)
    return 2 + -(-groups // 2) if kind == ONEBIT else groups * {EXACT: 16, BYTES: 4, BF16: 8}[kind]


class Packing:
    """Packed chunks lie one behind the other in a flat array, which is never longer than the plain one."""

    def __init__(self, plan: Plan, codec: str) -> None:
        self.plan = plan
        self._kinds = [_kind(tensor, codec) for tensor in plan.tensors]
        lengths = (
            sum(self._segment_words(index, stop - start) for index, start, stop, _ in segments)
            for segments in plan.segments
        )
        self.offsets = [0, *itertools.accumulate(lengths)]
        self._runs: dict[int, Runs] = {}

    def span(self, chunk: int) -> slice:
        return slice(self.offsets[chunk], self.offsets[chunk + 1])

    def length(self, chunk: int) -> int:
        return self.offsets[chunk + 1] - self.offsets[chunk]

    def runs(self, chunk: int) -> Runs:
        if chunk not in self._runs:
            tables, word = [np.empty((0, 5), np.int32)], 0
            for index, start, stop, _ in self.plan.segments[chunk]:
                kind, starts = self._kinds[index], np.arange(start, stop, RUN)
                words = word + np.arange(len(starts)) * _words(kind, RUN)
                columns = np.broadcast_arrays(starts, np.minimum(stop - starts, RUN), words, kind, index)
                tables.append(np.stack(columns, 1).astype(np.int32))
                word += self._segment_words(index, stop - start)
            self._runs[chunk] = np.concatenate(tables)
        return self._runs[chunk]

    def _segment_words(self, tensor: int, count: int) -> int:
        kind, (whole, rest) = self._kinds[tensor], divmod(count, RUN)
        return whole * _words(kind, RUN) + (_words(kind, rest) if rest else 0)
