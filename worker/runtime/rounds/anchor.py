"""The arithmetic of a round: what a worker pushes, and how it merges the reply into its own weights.

With a the agreed weights and x the worker's own when a chunk leaves:

    push    u = x - a;  v = momentum * v + u;  y = rate * (u + momentum * v)
    merge   x += D - u, where D is the workers' mean of y
    commit  a += D

So the steps that were taken while the chunk was away stay in x, and go with the next round. The outer rule is
linear, so it may run ahead of the mean. What a codec misses of y is taken out of u and v, and so
stays in x too. Buffers become the workers' mean.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pscluster.common.jit import jit
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, aligned_zeros
from pscluster.common.optim import kernels
from pscluster.common.spec.sync import Outer
from pscluster.worker.runtime.rounds.replica import Replica

if TYPE_CHECKING:
    from pscluster.common.codec.host import HostCodec


@jit("void(f4[::1], f4[::1], f4[::1], f4[::1], f4[::1], f4, f4, f4)")
def _push(
    x: Floats, a: Floats, v: Floats, new_v: Floats, y: Floats, keep: float, of_u: float, of_v: float
) -> None:
    """Turns x into u, and writes the new v and y, in one pass over memory."""
    for i in range(len(x)):
        u = x[i] - a[i]
        velocity = keep * v[i] + u
        x[i], new_v[i], y[i] = u, velocity, of_v * velocity + of_u * u


@jit("void(f4[::1], f4[::1], f4[::1], f4)", error_model="numpy")
def _hold_back(u: Floats, v: Floats, missed: Floats, gain: float) -> None:
    for i in range(len(u)):
        part = missed[i] / gain
        u[i] -= part
        v[i] -= part


class Anchor:
    """Owns the agreed weights and the outer momentum, on the host. `Rounds` calls it.

    Neither changes before `commit`, so a round that a view change voids leaves no trace. `prepare` and
    `commit` never touch the replica, and may run on another thread than the rest.
    """

    def __init__(self, plan: Plan, replica: Replica, *, servers_average: bool) -> None:
        """If the servers only average, a reply is D. Otherwise it is a + D."""
        self._plan, self._replica, self._servers_average = plan, replica, servers_average
        self._whole = slice(0, plan.size)
        self.values: Floats = np.zeros(plan.size, np.float32)
        self._change = np.zeros(plan.size, np.float32)
        """For a chunk that has left this is u, and once it is merged D - u."""
        self._momentum, self._next_momentum = np.zeros((2, plan.size), np.float32)
        self._missed = aligned_zeros(plan.values)

    def read_from_model(self) -> None:
        self._replica.read(self._whole, self.values)

    def write_to_model(self) -> None:
        self._replica.write(self._whole, self.values)

    def take(self, chunks: range) -> bool:
        """Copies the chunks out of the replica, which may then go on. Returns whether they are finite."""
        (span,) = self._plan.spans(chunks)
        self._replica.read(span, self._change)
        return math.isfinite(kernels.squares(self._change[span]))

    def prepare(self, chunk: int, outer: Outer | None, outbox: Floats) -> None:
        """Writes a chunk's push. With no `outer`, the worker has nothing new to push."""
        for run, is_param in self._runs([chunk]):
            change, out = self._change[run], outbox[run]
            if outer is None:
                change[:], out[:], self._next_momentum[run] = 0, 0, self._momentum[run]
            elif is_param:
                rate, *with_momentum = outer.options
                keep, of_u, of_v = with_momentum or (0.0, 1.0, 0.0)
                momenta = self._momentum[run], self._next_momentum[run]
                _push(change, self.values[run], *momenta, out, keep, rate * of_u, rate * of_v)
            else:
                out[:] = change - self.values[run] if self._servers_average else change

    def pack(self, chunk: int, outer: Outer, codec: "HostCodec", outbox: Floats, packed: Floats) -> None:
        """Packs a push. What that misses is not taken out of the worker's weights, so its steps see it."""
        span = self._plan.span(chunk)
        missed = self._missed[: span.stop - span.start]
        missed[:] = 0
        codec.encode(chunk, outbox[span], (), missed, missed, packed[codec.span(chunk)])
        for run, is_param in self._runs([chunk]):
            if is_param:
                _hold_back(
                    self._change[run], self._next_momentum[run], missed[run.start - span.start :], outer.gain
                )

    def merge(self, chunks: range, reply: Floats) -> None:
        for run, is_param in self._runs(chunks):
            change = self._change[run]
            if is_param:
                mean = reply[run] if self._servers_average else reply[run] - self.values[run]
                np.subtract(mean, change, out=change)
                self._replica.add(run, self._change)
            else:
                change[:] = self.values[run] + reply[run] if self._servers_average else reply[run]
                self._replica.write(run, self._change)

    def take_back(self, chunks: range) -> None:
        """Undoes a merge, so that this worker's steps go with the next round once more."""
        for run, is_param in self._runs(chunks):
            if is_param:
                self._change[run] *= -1
                self._replica.add(run, self._change)

    def commit(self, reply: Floats) -> None:
        if self._servers_average:
            self.values += reply[self._whole]
        else:
            self.values[:] = reply[self._whole]
        self._momentum, self._next_momentum = self._next_momentum, self._momentum

    def _runs(self, chunks: Sequence[int]) -> Iterator[tuple[slice, bool]]:
        """Yields the stretches of neighbouring chunks that are all of parameters, or all of other tensors."""
        plan, start, kind = self._plan, self._plan.span(chunks[0]).start, None
        for chunk in chunks:
            for segment in plan.segments[chunk]:
                is_param = plan.tensors[segment.tensor].kind == "param"
                if kind is not None and kind != is_param:
                    yield slice(start, start := plan.span(chunk).start + segment.start), kind
                kind = is_param
        yield slice(start, plan.span(chunks[-1]).stop), bool(kind)
