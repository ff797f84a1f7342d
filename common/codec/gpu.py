"""A codec on a GPU, so that only packed words cross the bus. CuPy or PyTorch lends it memory and a stream."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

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

    It owns the residual, which is zeroed at a view change, and the packed arrays on the device.
    """

    def __init__(self, gpu: CodecDevice, packing: PackedLayout) -> None:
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
        self._residual, self._absent = gpu.zeros(plan.size), gpu.zeros(len(plan.tensors))
        self._up, self._down = gpu.zeros(packing.offsets[-1]), gpu.zeros(packing.offsets[-1])
        self._view: int | None = None
        self._flagged: set[int] = set()

    def encode(
        self, view: int, chunks: Sequence[int], gradient: Any, absent: Collection[int], host: Floats | None
    ) -> None:
        """Packs some chunks of the flat `gradient`, and copies them to their places in `host`."""
        if view != self._view:
            self._view, self._residual[:] = view, 0
        if self._flagged != set(absent):
            self._flagged, flags = set(absent), np.zeros(len(self._absent), np.float32)
            flags[list(absent)] = 1
            self._gpu.upload(flags, self._absent)
        for some in stretches(chunks):
            self._launch("encode", some, self._absent, gradient, self._residual, self._up)
            if host is not None:
                self._gpu.download(self._up[self._span(some)], host[self._span(some)])

    def advance(self, chunks: Sequence[int], host: Floats, weights: Any) -> None:
        """Adds the packed replies that lie in `host` to the flat `weights`."""
        for some in stretches(chunks):
            self._gpu.upload(host[self._span(some)], self._down[self._span(some)])
            self._launch("advance", some, self._down, weights)

    def _span(self, chunks: range) -> slice:
        return slice(self._offsets[chunks.start], self._offsets[chunks.stop])

    def _launch(self, kernel: str, chunks: range, *arrays: Any) -> None:
        first, stop = self._rows[chunks.start], self._rows[chunks.stop]
        if stop > first:
            self._gpu.launch(kernel, -(-(stop - first) // RUNS_IN_A_BLOCK), self._runs, first, stop, *arrays)
