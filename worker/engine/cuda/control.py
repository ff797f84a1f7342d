"""A step's numbers reach a CUDA graph through a ring in pinned memory, which its first kernel reads."""

from collections.abc import Mapping
from typing import Any

import cupy
import cupyx
import numpy as np

from pscluster.worker.engine.cuda.compiler import BLOCK, kernels

RING_BYTES = 1 << 20
QUARTERS, MAX_IN_A_QUARTER = 4, 64


class RingControl:
    """A GPU's `Control`, which owns the ring.

    The host may be nearly a whole ring ahead of the GPU, and checks that once for each quarter.
    """

    def __init__(self, dtype: np.dtype[Any], stream: Any) -> None:
        self._stream, self._words = stream, dtype.itemsize // 8
        self._quarter = max(1, min(MAX_IN_A_QUARTER, RING_BYTES // QUARTERS // dtype.itemsize))
        self._ring = cupyx.empty_pinned(QUARTERS * self._quarter * dtype.itemsize, np.uint8).view(dtype)
        self._passed: list[Any] = [None] * QUARTERS
        self._sent = 0
        self._fetched, self._control = cupy.zeros(1, np.uint64), cupy.zeros(dtype.itemsize, np.uint8)
        self.fields: Mapping[str, Any] = {
            name: self._control[offset : offset + kind.itemsize].view(kind.base).reshape(kind.shape)
            for name, (kind, offset, *_) in (dtype.fields or {}).items()
        }

    def send(self, values: tuple[Any, ...]) -> None:
        slot = self._sent % len(self._ring)
        if self._sent and slot % self._quarter == 0:
            quarter = slot // self._quarter
            self._passed[quarter - 1] = self._stream.record()
            if event := self._passed[quarter]:
                event.synchronize()
        self._ring[slot] = values
        self._sent += 1

    def fetch(self) -> None:
        arguments = self._words, len(self._ring), self._ring.ctypes.data, self._fetched, self._control
        kernels("step").get("fetch_control")((1,), (BLOCK,), arguments)
