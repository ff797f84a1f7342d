"""Reading a push straight from the memory of a worker on the same host."""

from pscluster.common.model.tensors import Floats, TensorSpec
from pscluster.common.net import shm
from pscluster.common.protocol.messages import Push
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Member, View


class Outboxes:
    """Maps the outbox of each worker that shares memory with this server or lead, when it is first read."""

    def __init__(self, me: Member) -> None:
        self._me = me
        self._workers: dict[str, Member] = {}
        self._mapped: dict[str, Floats] = {}
        self._tensors: tuple[TensorSpec, ...] = ()

    def enter(self, view: View) -> None:
        self._workers = {s.member.id: s.member for s in view.workers if self._me.shares_memory(s.member)}
        self._mapped = {worker: outbox for worker, outbox in self._mapped.items() if worker in self._workers}
        if view.tensors != self._tensors:  # The outboxes have grown.
            self._tensors, self._mapped = view.tensors, {}

    def __contains__(self, worker: str) -> bool:
        return worker in self._workers

    def read(self, worker: str, push: Push, payloads: Payloads) -> list[Floats]:
        """Returns the arrays of a push that came without any. Raises OSError if the worker is gone."""
        if worker not in self._mapped:
            self._mapped[worker] = shm.map_segment(self._workers[worker])
        chunks = (chunk for chunk in push.chunks if push.weight and chunk in payloads.plan.chunks)
        return [payloads.within(self._mapped[worker], chunk, push.step) for chunk in chunks]
