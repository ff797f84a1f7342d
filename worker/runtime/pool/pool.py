"""A worker's place in a pool for one view: its block, its mappings of the others', and the thread that sums.

Every view gets new blocks. So a worker that was left out of one, and wakes up in mid-sum, writes only to
memory that nobody reads any more.
"""

import contextlib
import os
import select
import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from pscluster.common.model.plan import GRAIN, Plan
from pscluster.common.model.tensors import Floats
from pscluster.common.net.transport import Waker
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.view import Member, View
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.tally import (
    CHUNKS_IN_A_SUM,
    Average,
    Download,
    Offer,
    PoolEffect,
    Summed,
    Tally,
    Written,
)
from pscluster.worker.runtime.pool.device import Block, Pooling
from pscluster.worker.runtime.pool.mesh import Disbanded, Mesh

WRITTEN = b"."
"""No offer is so short."""


class Pool:
    """Stands between a worker's pushes and its protocol machine. `Turns` makes one for each view.

    If anything fails here, the worker pushes no more in this view, so the step does not count.
    """

    def __init__(
        self,
        me: Member,
        view: View,
        plan: Plan,
        pooling: Pooling,
        post: e.Post,
        wake: Callable[[e.Task], None],
    ) -> None:
        """`wake` hands a task to the computing thread."""
        self.view, self._plan, self._post = view.number, plan, post
        self._onward: Callable[[e.Computed], None] = post
        self._wake, self.is_summing = wake, False
        """Whether the block has a gradient that the pool has yet to replace with the whole mean."""
        self._device, self._vacate = pooling
        self._members = view.pool(me)
        self._rank = self._members.index(me)
        self._tally = Tally(plan, self._rank, len(self._members))
        self._blocks: dict[int, Block] = {}
        self._pushes: deque[e.Computed | None] = deque()
        """None tells the thread to end."""
        self._waker = Waker()
        self._mesh: Mesh | None = None
        self._thread: threading.Thread | None = None

    @property
    def block(self) -> Block:
        """This worker's own, to which it writes its gradient."""
        return self._blocks[self._rank]

    def form(self, is_wanted: Callable[[], bool]) -> bool:
        """Waits for the other workers, maps their blocks and tries a sum. Returns whether all can go on."""
        self._mesh = mesh = Mesh(self._rank, is_wanted)
        try:
            mesh.connect(self._members, self.view)
            mesh.meet()  # All have let go of the last view's blocks, so there is room for the new ones.
            self._map_blocks(mesh)
            self._check(mesh)
        except (Disbanded, OSError) as error:
            self._report_failure(error)
            self.close()
            return False
        return True

    def start(self, outbox: Floats, onward: Callable[[e.Computed], None]) -> None:
        """`onward` takes the chunks that are ready in the outbox, and packs them if there is a codec."""
        self._onward = onward
        self._thread = threading.Thread(target=self._run, args=(outbox,), name="pool", daemon=True)
        self._thread.start()

    def push(self, computed: e.Computed) -> None:
        """Any thread may call this. The chunks' gradients must be in the block, and stay as they are."""
        plan = self._plan
        travelling = [chunk for chunk in computed.chunks if chunk in plan.chunks] if plan.is_tail else []
        if not plan.is_tail or plan.chunks[-1] in travelling:  # The last chunk stands for the gradient.
            self.is_summing = plan.is_tail
            self._pushes.append(computed)
            self._waker.wake()
        if travelling:
            self._onward(computed._replace(chunks=travelling))

    def take_gradient(self, outbox: Floats) -> None:
        """Fills the block with the gradient that the last view's pool has left in the outbox."""
        span = slice(0, self._plan.gradient_values)
        self._device.upload(outbox[span], self.block.part(span))

    def close(self, outbox: Floats | None = None) -> None:
        """With an `outbox`, this worker's own gradient is left there, so that it can be pushed again."""
        if self._mesh:
            self._mesh.hang_up()
        if self._thread:
            self._pushes.appendleft(None)
            self._waker.wake()
            self._thread.join()
            self._vacate()
        if outbox is not None:
            span = slice(0, self._plan.gradient_values)
            self._device.download(self.block.part(span), outbox[span])
        if self._mesh:
            self._mesh.close()
        self._waker.close()
        self._free(list(self._blocks))

    def _free(self, ranks: list[int]) -> None:
        for rank in ranks:
            with contextlib.suppress(OSError):  # The device may be past use.
                self._device.free(self._blocks.pop(rank))

    def _map_blocks(self, mesh: Mesh) -> None:
        """Behind the gradient, a block has room for `_check`, and for a sum on its way to the outbox."""
        plan = self._plan
        for_sums = 0 if plan.is_tail else min(CHUNKS_IN_A_SUM * plan.values, plan.gradient_values)
        values = plan.gradient_values + max(GRAIN * len(self._members), for_sums)
        with contextlib.ExitStack() as closing:  # An open descriptor would keep its memory alive.
            self._blocks[self._rank], own = self._device.allocate(values)
            closing.callback(os.close, own)
            for rank, descriptor in mesh.swap(own, closing).items():
                self._blocks[rank] = self._device.open(descriptor, values)

    def _check(self, mesh: Mesh) -> None:
        """Sums known values as a step would, so that each worker reads and writes every block."""
        start, ranks = self._plan.gradient_values, range(len(self._members))
        known = np.arange(1, GRAIN * len(ranks) + 1, dtype=np.float32)
        room, found = self.block.part(slice(start, start + len(known))), np.empty_like(known)
        self._device.upload(known + self._rank, room)
        mesh.meet()
        own = slice(start + GRAIN * self._rank, start + GRAIN * (self._rank + 1))
        parts = [self._blocks[rank].part(own) for rank in ranks]
        self._device.average(parts, [rank + 1 for rank in ranks], parts)
        mesh.meet()
        self._device.download(room, found)
        if not np.allclose(found, sum((rank + 1) * (known + rank) for rank in ranks), rtol=1e-5):
            raise OSError("a sum of known values came out wrong")
        mesh.meet()

    def _run(self, outbox: Floats) -> None:
        assert self._mesh is not None
        mesh, poller = self._mesh, select.poll()
        ranks = {link.fileno(): rank for rank, link in mesh.links.items()}
        for descriptor in (*ranks, self._waker.descriptor):
            poller.register(descriptor, select.POLLIN)
        try:
            while True:
                # Offers are read between any two pushes, or two workers could fill each other's socket.
                for descriptor, _ in poller.poll(0 if self._pushes else None):
                    if descriptor not in ranks:
                        self._waker.clear()
                        continue
                    self._do(self._hear(ranks[descriptor], mesh), mesh, outbox)
                if self._pushes:
                    if (computed := self._pushes.popleft()) is None:
                        return
                    self._do(self._tally.push(computed), mesh, outbox)
        except Exception as error:
            self._report_failure(error)
            # A worker that the next view leaves out is not told so, and must not keep the others' memory.
            self._free(list(mesh.links))

    def _hear(self, rank: int, mesh: Mesh) -> list[PoolEffect]:
        if (message := mesh.receive(mesh.links[rank])) == WRITTEN:
            return self._tally.written()
        weight, *chunks = np.frombuffer(message).tolist()
        return self._tally.offered(rank, [*map(int, chunks)], weight)

    def _do(self, effects: list[PoolEffect], mesh: Mesh, outbox: Floats) -> None:
        for effect in effects:
            match effect:
                case Offer(rank, chunks, weight):
                    mesh.send(rank, np.array([weight, *chunks], float).tobytes())
                case Average():
                    self._average(effect, outbox)
                case Download(span):
                    self._device.download(self.block.part(span), outbox[span])
                case e.Computed():
                    self._onward(effect)
                case Written():
                    for rank in mesh.links:
                        mesh.send(rank, WRITTEN)
                case Summed():
                    self.is_summing = False
                    self._wake(e.PoolSummed())

    def _average(self, order: Average, outbox: Floats) -> None:
        plan, span = self._plan, order.span
        parts = [self._blocks[rank].part(span) for rank in order.ranks]
        room = self.block.part(slice(plan.gradient_values, plan.gradient_values + parts[0].values))
        targets = [block.part(span) for block in self._blocks.values()] if plan.is_tail else [room]
        if (culprits := self._device.average(parts, order.scales, targets)) is not None:
            workers = tuple(self._members[order.ranks[index]].id for index in culprits)
            self._post(e.Report([Send(COORDINATOR, m.NonFinite(self.view, order.step, workers))]))
            raise Disbanded
        if not plan.is_tail:
            self._device.download(room, outbox[span])

    def _report_failure(self, error: Exception) -> None:
        if not isinstance(error, Disbanded):
            self._post(e.Report([Send(COORDINATOR, m.CannotPool(self.view, str(error) or repr(error)))]))
