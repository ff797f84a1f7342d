"""The chunks that a server holds: two versions of each, in two buffers that alternate."""

from collections import defaultdict
from collections.abc import Collection

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model, aligned_zeros
from pscluster.common.net.shm import Segment, page_values
from pscluster.common.optim.rules import RULES
from pscluster.common.optim.update import Version
from pscluster.common.protocol.messages import Part
from pscluster.common.protocol.modes import MODES, shares_weights
from pscluster.common.protocol.view import Stamp


class Store:
    """Versions of a chunk alternate between two buffers. With a segment, the weights lie where workers can
    map them: the whole flat vector twice over, of which only this server's chunks are ever touched."""

    def __init__(self, model: Model, plan: Plan, segment: Segment | None) -> None:
        self._plan, self._slot = plan, model.slot
        self.state_rows = len(RULES[model.rule].state)
        self.publishes = CODECS[model.sync.codec].packs and not MODES[model.sync.mode].hands_out_batches
        self._segment = segment if shares_weights(model.sync) else None
        self._stride = page_values(plan.size)
        self._shared = self._segment.allocate(2 * self._stride) if self._segment else None
        self._versions: dict[int, list[Version]] = {}
        self._stamps: dict[int, list[Stamp | None]] = {}
        self.bytes_held = 0

    def stamp(self, chunk: int, step: int) -> Stamp | None:
        """The stamp of this server's version `step` of a chunk, if it has one."""
        stamp = self._stamps[chunk][self._slot(step)] if chunk in self._stamps else None
        return stamp if stamp and stamp.step == step else None

    def version(self, chunk: int, step: int) -> Version:
        return self._versions[chunk][self._slot(step)]

    def claim(self, chunk: int, step: int) -> Version:
        """The buffer for version `step`, to be written. It counts as empty until `seal`."""
        if chunk not in self._versions:
            self._versions[chunk] = [self._allocate(chunk, parity) for parity in (0, 1)]
            self._stamps[chunk] = [None, None]
            self.bytes_held += self._bytes(chunk)
        self._stamps[chunk][self._slot(step)] = None
        return self.version(chunk, step)

    def seal(self, chunk: int, stamp: Stamp) -> None:
        self._stamps[chunk][self._slot(stamp.step)] = stamp

    def load(self, part: Part, arrays: list[Floats]) -> None:
        version = self.claim(part.chunk, part.stamp.step)
        version.weights[:] = arrays[0]
        for index, row in enumerate(version.state, 1):
            row[:] = arrays[index] if len(arrays) > 1 else 0
        if self.publishes:
            version.published[:] = arrays[-1] if len(arrays) > 1 + self.state_rows else arrays[0]
        version.counts, version.pending = list(part.counts), part.pending
        self.seal(part.chunk, part.stamp)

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

    def keep_only(self, chunks: Collection[int]) -> None:
        for chunk in [chunk for chunk in self._versions if chunk not in chunks]:
            del self._versions[chunk], self._stamps[chunk]
            self.bytes_held -= self._bytes(chunk)
            if self._segment:
                for parity in (0, 1):
                    self._segment.release(self._start(chunk, parity), self._plan.length(chunk))

    def _start(self, chunk: int, parity: int) -> int:
        return parity * self._stride + self._plan.span(chunk).start

    def _bytes(self, chunk: int) -> int:
        return 2 * 4 * (1 + self.state_rows + self.publishes) * self._plan.length(chunk)

    def _allocate(self, chunk: int, parity: int) -> Version:
        start, length = self._start(chunk, parity), self._plan.length(chunk)
        weights = aligned_zeros(length) if self._shared is None else self._shared[start : start + length]
        published = aligned_zeros(length) if self.publishes else None
        return Version(weights, aligned_zeros(self.state_rows, length), [], published)
