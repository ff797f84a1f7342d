"""A worker's flat buffers on the host: its outbox, and two versions of the weights."""

import os

import numpy as np

from pscluster.common.model.plan import page_values
from pscluster.common.model.tensors import Floats
from pscluster.common.net import shm
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Member, View
from pscluster.worker.protocol.exchange import Buffers, routes


def reserve(values: int, segment: shm.SharedSegment | None) -> Floats:
    """Returns room for an outbox and two versions. A team may map it as soon as this worker has joined."""
    size = 4 * page_values(values)
    return segment.allocate(size) if segment else shm.Patchwork(size).values


class HostMemory:
    """Owns the buffers and their memory map. `Turns` makes it, and maps it anew for each view.

    Servers on this host read the outbox where it lies, and their chunks are mapped into the weights, so a
    step within one host copies nothing. The computing thread must never write to the weights.
    """

    def __init__(self, me: Member, payloads: Payloads, own: Floats, *, for_gpu: bool) -> None:
        self._me, self._own, self._for_gpu = me, own, for_gpu
        self._stride = stride = payloads.stride
        self._patchwork = shm.Patchwork(2 * stride) if me.segment else None
        self.both_versions = self._patchwork.values if self._patchwork else own[2 * stride :]
        self.weights = [self.both_versions[:stride], self.both_versions[stride:]]
        self.gradient = own[:stride]
        self.follow(payloads)
        self._mapped: dict[int, Member] = {}
        plan = payloads.plan
        self._start = plan.chunks.start * plan.values
        if plan.is_tail:  # The first chunk that travels begins with the gradient's end, which nobody writes.
            self.gradient[self._start : plan.gradient_values] = 0

    def follow(self, payloads: Payloads) -> None:
        """Takes another mode or codec for the same plan. The gradient and the weights stay as they are."""
        self.payloads, stride = payloads, self._stride
        packed = page_values(payloads.codec.offsets[-1]) if payloads.codec else 0
        self.packed = self._own[stride : stride + packed]
        self.changes = shm.Patchwork(packed).values if packed and self._for_gpu else np.empty(0, np.float32)
        changes = self.changes if len(self.changes) else None
        self.buffers = Buffers(payloads.model, self._own[: 2 * stride], self.weights, changes)

    def leave_gradient_packed(self) -> None:
        """A mirror calls this in `attach` if it takes a packed mean's parameters only from `changes`."""
        plan = self.payloads.plan
        self.buffers = self.buffers._replace(stays_packed=range(plan.gradient_values // plan.values))

    @property
    def crossing(self) -> list[Floats]:
        """The arrays that a GPU reads or writes, and so should pin."""
        if self._start:  # The pages before that are never touched, so they take no memory.
            return [array[self._start :] for array in (self.gradient, *self.weights)]
        arrays = self.gradient, self.both_versions, self.packed, self.changes
        return [array for array in arrays if len(array)]

    def stale(self, view: View) -> dict[int, Member]:
        """Returns the chunks whose mapping does not suit the view, each with the member to map it from."""
        if not self._me.domain:
            return {}
        wanted = routes(view, self._me, self.payloads.plan.chunks).items()
        sources = {chunk: route.peer if route.mapped else self._me for chunk, route in wanted}
        return {chunk: source for chunk, source in sources.items() if source != self._mapped.get(chunk)}

    def remap(self, stale: dict[int, Member]) -> Member | None:
        """Maps the chunks. Returns a member whose memory could not be opened, if there is one."""
        for source in dict.fromkeys(stale.values()):
            chunks = [chunk for chunk, member in stale.items() if member == source]
            if not self._overlay(source, chunks):
                return source
            self._mapped.update(dict.fromkeys(chunks, source))
        return None

    def _overlay(self, source: Member, chunks: list[int]) -> bool:
        """Lays the source's pages over both versions of the chunks. Returns False if the source is gone."""
        assert self._patchwork is not None
        try:
            descriptor = shm.open_segment(source)
        except OSError:
            return False
        plan, base = self.payloads.plan, 2 * self._stride if source.role == "worker" else 0
        try:
            for chunk in chunks:
                for version in (0, self._stride):
                    start = version + plan.span(chunk).start
                    self._patchwork.overlay(start, plan.length(chunk), descriptor, base)
        finally:
            os.close(descriptor)
        return True
