"""The arrays of a push: how long they are, and where they lie in their worker's memory."""

from typing import TYPE_CHECKING

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Plan, page_values
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol.modes import MODES

if TYPE_CHECKING:
    from pscluster.common.codec.host import Encoder, HostCodec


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

    @property
    def averages_steps(self) -> bool:
        """Whether each reply is one step's mean gradient. After a view change, a step may be packed again."""
        return self.model.updates_on_workers and MODES[self.model.sync.mode].is_lockstep

    def encoder(self) -> "Encoder | None":
        """Returns a new encoder for a sender's pushes. It takes no memory until it is used."""
        return self.codec.encoder(repeats=self.averages_steps) if self.codec else None

    def packer(self, step: int) -> "HostCodec | None":
        """Returns the codec of the pushes at version `step`, or None if they go exactly."""
        return self.codec if step >= self.model.sync.exact_steps else None

    def packs_reply(self, version: int) -> bool:
        """The last weights go exactly, so that the workers end with the model that is saved."""
        is_last = version == self.model.steps and not self.model.updates_on_workers
        return self.codec is not None and self.model.sync.exact_steps < version and not is_last

    @property
    def mean_packing(self) -> "HostCodec | None":
        """The codec, if a packed reply is a whole mean and not a change to the version before."""
        return self.codec if self.model.updates_on_workers else None

    def length(self, chunk: int, step: int) -> int:
        return (self.packer(step) or self.plan).length(chunk)

    def within(self, outbox: Floats, chunk: int, step: int) -> Floats:
        codec = self.packer(step)
        return outbox[self.stride :][codec.span(chunk)] if codec else outbox[self.plan.span(chunk)]
