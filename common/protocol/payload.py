"""The arrays of a push: how long they are, and where they lie in their worker's memory."""

from typing import TYPE_CHECKING

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Plan, page_values
from pscluster.common.model.tensors import Floats, Model

if TYPE_CHECKING:
    from pscluster.common.codec.host import HostCodec


class Payloads:
    """Knows which pushes and replies are packed, and so how long they are. It holds no values itself.

    A worker's outbox is its flat gradient, followed on the next page by the packed one.
    """

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.stride = page_values(plan.size)
        self.codec: HostCodec | None = None
        if CODECS[model.sync.codec].packs:
            from pscluster.common.codec import host

            self.codec = host.HostCodec(plan, model.sync.codec)

    def packer(self, step: int) -> "HostCodec | None":
        """Returns the codec of the pushes at version `step`, or None if they go exactly."""
        return self.codec if step >= self.model.sync.exact_steps else None

    def packs_reply(self, version: int) -> bool:
        """The last version always goes exactly, so that the workers end with the model that is saved."""
        return self.codec is not None and self.model.sync.exact_steps < version != self.model.steps

    def length(self, chunk: int, step: int) -> int:
        return (self.packer(step) or self.plan).length(chunk)

    def within(self, outbox: Floats, chunk: int, step: int) -> Floats:
        codec = self.packer(step)
        return outbox[self.stride :][codec.span(chunk)] if codec else outbox[self.plan.span(chunk)]
