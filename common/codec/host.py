"""A codec on the CPU, by chunk. Importing it loads the kernels."""

from collections.abc import Collection

import numpy as np

from pscluster.common.codec import kernels
from pscluster.common.codec.runs import PackedLayout
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats


class HostCodec(PackedLayout):
    """Runs one codec on the chunks of one model. Servers and workers get it from their `Payloads`.

    Each array is one chunk's. Whoever takes a packed one from the network must first check its `length`.
    """

    def __init__(self, plan: Plan, codec: str) -> None:
        super().__init__(plan, codec)
        self.pack_address: int = self._format.pack.address
        self.add_address: int = self._format.add.address

    def accumulate(self, chunk: int, packed: Floats, scale: float, out: Floats, *, first: bool) -> None:
        """Adds a packed push, times `scale`, to `out`. The `first` push overwrites it."""
        kernels.accumulate(self.add_address, self.runs(chunk), packed, scale, first, out)

    def advance(self, chunk: int, packed: Floats, old: Floats, new: Floats) -> None:
        """Applies a packed reply to the weights in `old`, and writes the result to `new`."""
        kernels.advance(self.add_address, self.runs(chunk), packed, old, new)

    def publish(self, chunk: int, master: Floats, old: Floats, new: Floats) -> Floats:
        """Returns what takes a worker from `old` to `new`. What that misses of `master` goes next time."""
        packed = np.empty(self.length(chunk), np.float32)
        kernels.publish(self.pack_address, self.add_address, self.runs(chunk), master, old, new, packed)
        return packed

    def encoder(self) -> "Encoder":
        return Encoder(self)


class Encoder:
    """Packs one sender's pushes, and owns the residual: what earlier pushes have missed.

    The residual is zeroed at a view change, which may have thrown away what was sent.
    """

    def __init__(self, codec: HostCodec) -> None:
        self._codec = codec
        self._view: int | None = None
        self._residual = np.empty(0, np.float32)

    def encode(self, view: int, chunk: int, values: Floats, absent: Collection[int], out: Floats) -> None:
        codec, plan = self._codec, self._codec.plan
        if view != self._view:
            self._view, self._residual = view, np.zeros(plan.size, np.float32)
        flags = np.zeros(len(plan.tensors), np.uint8)
        flags[list(absent)] = 1
        residual = self._residual[plan.span(chunk)]
        kernels.encode(codec.pack_address, codec.add_address, codec.runs(chunk), flags, values, residual, out)
