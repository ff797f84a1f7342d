"""How a chunk is cut into runs, and where each lies in the packed chunk. CPU and GPU share this format.

A packed chunk is an array of 32-bit words, typed float32 so that it travels like any other. A run has at most
512 values of one tensor, in groups of 16; the zeros behind a tensor fill its last group.

    EXACT   the float32 values
    BYTES   a byte for each value
    LOSSY   whatever the codec's own module makes of them
"""

import importlib
import itertools
from typing import cast

import numpy as np
import numpy.typing as npt

from pscluster.common.codec.format import RunFormat
from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import LINE, Plan
from pscluster.common.model.tensors import TensorSpec

RUN = 512
EXACT, BYTES, LOSSY = range(3)
START, COUNT, WORD, KIND, TENSOR = range(5)
"""The columns of a table of runs. START and WORD count from the beginning of the chunk."""

Runs = npt.NDArray[np.int32]

FORMATS = {
    name: cast(RunFormat, importlib.import_module(codec.module))
    for name, codec in CODECS.items()
    if codec.module
}
"""The module of each codec that packs. All are loaded at once, so that a change of codec need not wait."""


class PackedLayout:
    """Says where each run of a model lies when it is packed. It holds no values.

    Packed chunks lie one behind the other in a flat array, which is never longer than the plain one.
    """

    def __init__(self, plan: Plan, codec: str) -> None:
        self.plan, self.name, self._format = plan, codec, FORMATS[codec]
        self._kinds = [self._kind(tensor) for tensor in plan.tensors]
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
                words = word + np.arange(len(starts)) * self._words(kind, RUN)
                columns = np.broadcast_arrays(starts, np.minimum(stop - starts, RUN), words, kind, index)
                tables.append(np.stack(columns, 1).astype(np.int32))
                word += self._segment_words(index, stop - start)
            self._runs[chunk] = np.concatenate(tables)
        return self._runs[chunk]

    def _segment_words(self, tensor: int, count: int) -> int:
        kind, (whole, rest) = self._kinds[tensor], divmod(count, RUN)
        return whole * self._words(kind, RUN) + (self._words(kind, rest) if rest else 0)

    def _kind(self, tensor: TensorSpec) -> int:
        if tensor.kind == "bytes":
            return BYTES
        return LOSSY if tensor.kind == "param" and tensor.size >= self._format.SMALLEST else EXACT

    def _words(self, kind: int, count: int) -> int:
        if kind == LOSSY:
            return self._format.words(count)
        padded = -(-count // LINE) * LINE
        return padded // 4 if kind == BYTES else padded
