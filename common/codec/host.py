"""A codec on the CPU, by chunk. Importing it loads the kernels."""

from collections.abc import Collection

import numpy as np

from pscluster.common.codec import kernels
from pscluster.common.codec.runs import Packing
from pscluster.common.model.tensors import Floats


class Codec(Packing):
    """Arrays are one chunk's. Whoever takes a packed one from the network must check its `length`."""

    def accumulate(self, chunk: int, packed: Floats, scale: float, out: Floats, *, first: bool) -> None:
        kernels.accumulate(self.runs(chunk), packed, scale, first, out)

    def advance(self, chunk: int, packed: Floats, old: Floats, new: Floats) -> None:
        kernels.advance(self.runs(chunk), packed, old, new)

    def publish(self, chunk: int, master: Floats, old: Floats, new: Floats) -> Floats:
        """Returns what takes a worker from `old` to `new`. What that misses of `master` goes next time."""
        packed = np.empty(self.length(chunk), np.float32)
        kernels.publish(self.runs(chunk), master, old, new, packed)
        return packed

    def encoder(self) -> "Encoder":
        return Encoder(self)


class Encoder:
    """One sender's residual. It is zeroed at a view change, which may have thrown away what was sent."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._view: int | None = None

    def encode(self, view: int, chunk: int, values: Floats, absent: Collection[int], out: Floats) -> None:
        plan = self._codec.plan
        if view != self._view:
            self._view, self._residual = view, np.zeros(plan.size, np.float32)
        flags = np.zeros(len(plan.tensors), np.uint8)
        flags[list(absent)] = 1
        kernels.encode(self._codec.runs(chunk), flags, values, self._residual[plan.span(chunk)], out)
