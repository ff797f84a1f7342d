"""The chunks that a server holds: two versions of each, in two buffers that alternate."""

import itertools
from collections import defaultdict
from collections.abc import Collection

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Plan, page_values
from pscluster.common.model.tensors import Floats, Model, aligned_zeros
from pscluster.common.net.shm import SharedSegment
from pscluster.common.optim import kernels
from pscluster.common.optim.rules import RULES
from pscluster.common.optim.update import Updater, Version
from pscluster.common.protocol.messages import Part
from pscluster.common.protocol.modes import MODES, shares_weights
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Stamp

STREAMING_VALUES = 2 << 20
"""A model with more values than this does not stay in the caches from step to step."""


class Store:
    """Owns the weights and the optimiser's state of a server's chunks. `Shard` and `Replicator` call it.

    Where workers can map the weights, those lie in the server's shared memory. That has room for the whole
    flat vector twice over, but only the pages of this server's chunks are ever touched.
    """

    def __init__(self, model: Model, plan: Plan, segment: SharedSegment | None) -> None:
        self.plan, self._slot = plan, model.slot
        self.payloads = Payloads(model, plan)
        self.updater = Updater(model, kernels.update_kernel(model.rule, plan.size > STREAMING_VALUES))
        self.state_rows = len(RULES[model.rule].state)
        self.publishes = False
        """Whether each version also has the weights as the workers see them after packed replies."""
        self._segment, self._stride = segment, page_values(plan.size)
        self._shared: Floats | None = None
        self._versions: dict[int, list[Version]] = {}
        self._stamps: dict[int, list[Stamp | None]] = {}
        self.follow(model)

    def follow(self, model: Model) -> None:
        """Adapts the versions that are here to the mode and codec of `model`, which a view may change."""
        sync = model.sync
        if sync != self.payloads.model.sync:
            if sync.codec != self.payloads.model.sync.codec:
                self._unpack_means()
            self.payloads = Payloads(model, self.plan)
        holds_weights = not (model.updates_on_workers or MODES[sync.mode].hands_out_batches)
        self.publishes = CODECS[sync.codec].packs and holds_weights
        if self._segment and self._shared is None and shares_weights(sync):
            self._shared = self._segment.allocate(2 * self._stride)
            for chunk, versions in self._versions.items():
                for parity, version in enumerate(versions):
                    private, version.weights = version.weights, self._room_for_weights(chunk, parity)
                    version.weights[:] = private
        for version in itertools.chain(*self._versions.values()):
            if not self.publishes:
                version.published = None
            elif version.published is None:
                version.published = version.weights.copy()

    def _unpack_means(self) -> None:
        """A worker that has yet to get a mean must get the very values that the others have had."""
        codec = self.payloads.codec
        for chunk, versions in self._versions.items():
            for version in versions:
                if codec and version.packed is not None:
                    codec.decode(chunk, version.packed, version.weights)
                    version.packed = None

    @property
    def bytes_held(self) -> int:
        rows = 1 + self.state_rows + int(self.publishes)
        return 2 * 4 * rows * sum(map(self.plan.length, self._versions))

    def stamp(self, chunk: int, step: int) -> Stamp | None:
        """Returns the stamp of this server's version `step` of a chunk, if it has one."""
        stamp = self._stamps[chunk][self._slot(step)] if chunk in self._stamps else None
        return stamp if stamp and stamp.step == step else None

    def version(self, chunk: int, step: int) -> Version:
        return self._versions[chunk][self._slot(step)]

    def claim(self, chunk: int, step: int) -> Version:
        """Returns the buffer for version `step`, to be written. It counts as empty until `seal`."""
        if chunk not in self._versions:
            self._versions[chunk] = [self._allocate(chunk, parity) for parity in (0, 1)]
            self._stamps[chunk] = [None, None]
        self._stamps[chunk][self._slot(step)] = None
        version = self.version(chunk, step)
        version.packed = None
        return version

    def seal(self, chunk: int, stamp: Stamp) -> None:
        self._stamps[chunk][self._slot(stamp.step)] = stamp

    def load(self, part: Part, arrays: list[Floats]) -> None:
        version = self.claim(part.chunk, part.stamp.step)
        version.residual = None
        if part.is_packed:
            version.packed = arrays[0].copy()
        else:
            version.weights[:] = arrays[0]
        for index, row in enumerate(version.state, 1):
            row[:] = arrays[index] if len(arrays) > 1 else 0
        if self.publishes:
            version.published[:] = arrays[-1] if len(arrays) > 1 + self.state_rows else arrays[0]
        version.counts, version.pending = list(part.counts), part.pending
        self.seal(part.chunk, part.stamp)

    def clear(self, chunks: Collection[int], stamp: Stamp) -> None:
        """Makes a version of these chunks whose values nobody will use. It comes before `roll_back`.

        A chunk that has reached that step here keeps its residual.
        """
        for chunk in chunks:
            if (held := self.stamp(chunk, stamp.step)) != stamp:
                version = self.claim(chunk, stamp.step)
                version.counts = [0] * len(self.plan.segments[chunk])
                version.residual = version.residual if held else None
                self.seal(chunk, stamp)

    def holdings(self) -> tuple[tuple[Stamp, tuple[int, ...]], ...]:
        chunks = defaultdict(list)
        for chunk, stamps in self._stamps.items():
            for stamp in filter(None, stamps):
                chunks[stamp].append(chunk)
        return tuple((stamp, tuple(held)) for stamp, held in chunks.items())

    def roll_back(self, to: Stamp) -> None:
        """Forgets newer versions and other attempts at this one. The version before stays: until every
        owner has `to`, one more failure may leave that as the only complete one."""
        for stamps in self._stamps.values():
            stamps[:] = [
                stamp if stamp and (stamp == to or stamp.step < to.step) else None for stamp in stamps
            ]

    def forget(self) -> None:
        """Forgets every version, but keeps its memory: a worker may still be finishing a step from that."""
        for stamps in self._stamps.values():
            stamps[:] = [None, None]

    def keep_only(self, chunks: Collection[int]) -> None:
        for chunk in [chunk for chunk in self._versions if chunk not in chunks]:
            del self._versions[chunk], self._stamps[chunk]
            if self._segment and self._shared is not None:
                for parity in (0, 1):
                    self._segment.release(self._start(chunk, parity), self.plan.length(chunk))

    def _start(self, chunk: int, parity: int) -> int:
        return parity * self._stride + self.plan.span(chunk).start

    def _room_for_weights(self, chunk: int, parity: int) -> Floats:
        start, length = self._start(chunk, parity), self.plan.length(chunk)
        return aligned_zeros(length) if self._shared is None else self._shared[start : start + length]

    def _allocate(self, chunk: int, parity: int) -> Version:
        length = self.plan.length(chunk)
        published = aligned_zeros(length) if self.publishes else None
        return Version(
            self._room_for_weights(chunk, parity), aligned_zeros(self.state_rows, length), [], published
        )
