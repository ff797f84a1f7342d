"""The arrays of a push: how long they are, and where they lie in their worker's memory."""

from typing import TYPE_CHECKING

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.net import shm
from pscluster.common.protocol.messages import Push
from pscluster.common.protocol.view import Member, View

if TYPE_CHECKING:
    from pscluster.common.codec.host import Codec


class Payloads:
    """A worker's outbox is its flat gradient, followed on the next page by the packed one."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.stride = shm.page_values(plan.size)
        self.codec: Codec | None = None
        if CODECS[model.sync.codec].packs:
            from pscluster.common.codec import host

            self.codec = host.Codec(plan, model.sync.codec)

    def packer(self, step: int) -> "Codec | None":
        """The codec of the pushes at version `step`, if they have one."""
        return self.codec if self.model.packs_push(step) else None

    def length(self, chunk: int, step: int) -> int:
        return (self.packer(step) or self.plan).length(chunk)

    def within(self, outbox: Floats, chunk: int, step: int) -> Floats:
        codec = self.packer(step)
        return outbox[self.stride :][codec.span(chunk)] if codec else outbox[self.plan.span(chunk)]


class Outboxes:
    """Those of the workers that share memory with this member. Each is mapped when it is first read."""

    def __init__(self, me: Member) -> None:
        self._me = me
        self._workers: dict[str, Member] = {}
        self._mapped: dict[str, Floats] = {}

    def enter(self, view: View) -> None:
        self._workers = {s.member.id: s.member for s in view.workers if self._me.shares_memory(s.member)}
        self._mapped = {worker: outbox for worker, outbox in self._mapped.items() if worker in self._workers}

    def __contains__(self, worker: str) -> bool:
        return worker in self._workers

    def read(self, worker: str, push: Push, payloads: Payloads) -> list[Floats]:
        """What a notice points to. Raises OSError if the worker is gone."""
        if worker not in self._mapped:
            self._mapped[worker] = shm.map_segment(self._workers[worker])
        chunks = (chunk for chunk in push.chunks if push.weight and chunk in payloads.plan.chunks)
        return [payloads.within(self._mapped[worker], chunk, push.step) for chunk in chunks]
