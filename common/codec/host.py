"""A codec on the CPU, by chunk. Importing it loads the kernels."""

from collections.abc import Collection

import numpy as np

from pscluster.common.codec import kernels
from pscluster.common.codec.feedback import Attempt, Ledger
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

    def encode(
        self, chunk: int, values: Floats, absent: Collection[int], residual: Floats, left: Floats, out: Floats
    ) -> None:
        """Packs values + residual into `out`, and writes what that misses to `left`."""
        flags = np.zeros(len(self.plan.tensors), np.uint8)
        flags[list(absent)] = 1
        runs = self.runs(chunk)
        kernels.encode(self.pack_address, self.add_address, runs, flags, values, residual, left, out)

    def decode(self, chunk: int, packed: Floats, out: Floats) -> None:
        self.accumulate(chunk, packed, 1, out, first=True)

    def encoder(self, *, repeats: bool = False) -> "Encoder":
        return Encoder(self, repeats=repeats)


class Encoder:
    """Packs one sender's pushes, and owns the residual: what earlier pushes have missed."""

    def __init__(self, codec: HostCodec, *, repeats: bool = False) -> None:
        """If it `repeats`, a step may be packed twice, which takes a second array."""
        self._codec, self._ledger = codec, Ledger(repeats=repeats)
        self._residuals = np.empty((0, 0), np.float32)

    def encode(
        self, attempt: Attempt, chunk: int, values: Floats, absent: Collection[int], out: Floats
    ) -> None:
        plan = self._codec.plan
        if self._ledger.must_forget(attempt):
            self._residuals = np.zeros((self._ledger.arrays, plan.size), np.float32)
        residual, left = (
            self._residuals[own, plan.span(chunk)] for own in self._ledger.sides(attempt, chunk)
        )
        self._codec.encode(chunk, values, absent, residual, left, out)
