"""A codec on a GPU, so that only packed words cross the bus. CuPy or PyTorch lends it memory and a stream."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pscluster.common.codec.feedback import Attempt, Ledger
from pscluster.common.codec.runs import FORMATS, KIND, LOSSY, START, WORD, PackedLayout
from pscluster.common.model.plan import stretches
from pscluster.common.model.tensors import Floats

THREADS, RUNS_IN_A_BLOCK = 256, 8


def cuda_source() -> str:
    """Returns the text of the kernels `encode` and `advance`, which handle every registered codec."""
    lines = [f"namespace codec{number} {{{module.CUDA}}}" for number, module in enumerate(FORMATS.values())]
    lines.append("#define FOR_EACH_CODEC(DO) " + " ".join(f"DO({n}, codec{n})" for n in range(len(FORMATS))))
    return Path(__file__).with_name("kernels.cu").read_text().replace("#error CODECS", "\n".join(lines))


class CodecDevice(Protocol):
    """What `GpuCodec` needs from CuPy or PyTorch.

    Arrays are flat float32. Everything is queued on the library's current stream.
    """

    def zeros(self, count: int) -> Any: ...

    def upload(self, host: Floats, out: Any) -> None: ...

    def download(self, array: Any, host: Floats) -> None: ...

    def launch(self, kernel: str, blocks: int, *arguments: Any) -> None:
        """Starts a kernel of `cuda_source`, with `THREADS` in a block. Arguments are arrays or int64s."""


class GpuCodec:
    """Packs a worker's pushes and unpacks its replies on the GPU. Each may have a stream of its own.

    It owns the residual and the packed arrays on the device.
    """

    def __init__(self, gpu: CodecDevice, packing: PackedLayout, *, repeats: bool = False) -> None:
        """If it `repeats`, a step may be packed twice, which takes a second residual."""
        self.packing, self._ledger = packing, Ledger(repeats=repeats)
        self._gpu, self._offsets, plan = gpu, packing.offsets, packing.plan
        tables = [packing.runs(chunk).astype(np.int64) for chunk in plan.chunks]
        for chunk, table in enumerate(tables):
            table[:, START] += plan.span(chunk).start
            table[:, WORD] += packing.offsets[chunk]
            table[table[:, KIND] == LOSSY, KIND] += list(FORMATS).index(packing.name)
        self._rows = [0, *itertools.accumulate(map(len, tables))]
        self._table = np.concatenate(tables).reshape(-1).view(np.float32)
        self._runs = gpu.zeros(len(self._table))
        gpu.upload(self._table, self._runs)
        self._absent, self._down = gpu.zeros(len(plan.tensors)), gpu.zeros(packing.offsets[-1])
        self._up: Any = None
        self._residuals: list[Any] = []
        """These two are made with the first push, since a worker in a pool packs none here."""
        self._flagged: set[int] = set()

    def encode(
        self,
        attempt: Attempt,
        chunks: Sequence[int],
        gradient: Any,
        absent: Collection[int],
        host: Floats | None,
    ) -> None:
        """Packs some chunks of the flat `gradient`, and copies them to their places in `host`."""
        if not self._residuals:
            self._up = self._gpu.zeros(self._offsets[-1])
            self._residuals = [self._gpu.zeros(self.packing.plan.size) for _ in range(self._ledger.arrays)]
        if self._ledger.must_forget(attempt):
            self._residuals[0][:] = 0
        if self._flagged != set(absent):
            self._flagged, flags = set(absent), np.zeros(len(self._absent), np.float32)
            flags[list(absent)] = 1
            self._gpu.upload(flags, self._absent)
        sides = {chunk: self._ledger.sides(attempt, chunk) for chunk in chunks}
        for pair in set(sides.values()):
            residual, left = (self._residuals[side] for side in pair)
            for some in stretches([chunk for chunk in chunks if sides[chunk] == pair]):
                self._launch("encode", some, self._absent, gradient, residual, left, self._up)
                if host is not None:
                    self._gpu.download(self._up[self._span(some)], host[self._span(some)])

    def receive(self, chunks: Sequence[int], host: Floats) -> None:
        """Copies the packed replies that lie in `host` to the device."""
        for some in stretches(chunks):
            self._gpu.upload(host[self._span(some)], self._down[self._span(some)])

    def advance(self, chunks: Sequence[int], weights: Any) -> None:
        """Adds the replies that were received to the flat `weights`. Added to zeros, they give a mean."""
        for some in stretches(chunks):
            self._launch("advance", some, self._down, weights)

    def _span(self, chunks: range) -> slice:
        return slice(self._offsets[chunks.start], self._offsets[chunks.stop])

    def _launch(self, kernel: str, chunks: range, *arrays: Any) -> None:
        first, stop = self._rows[chunks.start], self._rows[chunks.stop]
        if stop > first:
            self._gpu.launch(kernel, -(-(stop - first) // RUNS_IN_A_BLOCK), self._runs, first, stop, *arrays)
