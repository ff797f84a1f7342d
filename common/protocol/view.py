"""A view: the numbered list of a job's members, their shares of the batch, and who holds which chunk."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Model, Sync, TensorSpec
from pscluster.common.protocol.modes import MODES, check_names

Natural = Annotated[int, msgspec.Meta(ge=0)]
Role = Literal["coordinator", "server", "worker"]


class Stamp(NamedTuple):
    """Names a version: the state after `step` steps, as the view numbered `view` computed or loaded it.

    A step may be attempted in several views. Chunks belong together only if their stamps are equal.
    """

    step: Natural
    view: Natural


class Member(msgspec.Struct, frozen=True):
    """One incarnation of a server or a worker."""

    id: str
    """This is unique to the process."""
    name: str
    """What people call it; a restart keeps it."""
    role: Role
    host: str
    pid: int
    device: str = "cpu"
    endpoint: str = ""
    """Where a server listens, or where a worker listens for its team."""
    domain: str = ""
    """Members with the same domain can map each other's `segment`. One without any uses only sockets."""
    segment: str = ""
    socket_threads: int = 1
    """How many of ZeroMQ's threads move its messages, and encrypt them."""

    def shares_memory(self, other: "Member") -> bool:
        return bool(self.domain) and self.domain == other.domain


class Seat(msgspec.Struct, frozen=True):
    """A member's place in one view."""

    member: Member
    since: Natural
    """The first view of its present stay. A member that sees this change forgets what it held."""
    share: Natural = 0
    """How many samples of a full batch a worker computes on."""
    samples: Natural = 0
    """The length of a worker's own training set, where each host has its own."""
    group: Natural = 0
    """In async mode, the workers of one group share a batch."""


class View(msgspec.Struct, frozen=True):
    number: Natural
    workers: tuple[Seat, ...]
    servers: tuple[Seat, ...]
    """A worker that trains alone is listed here too, as the holder of every chunk."""
    placement: tuple[tuple[Natural, ...], ...]
    """Chunk c lies on the servers at `placement[c % len(placement)]`, its primary first."""
    chunk_values: Annotated[int, msgspec.Meta(ge=1)]
    model: str
    """The digest of the model that every worker declares."""
    skipped: tuple[Natural, ...] = ()
    """Steps whose gradient was not finite. Workers push nothing for them. In async mode, batches."""
    end: Natural | None = None
    """The job's last step, if it is not the model's: where a script broke off its loop, or `ENDLESS`."""
    sync: Sync = Sync()
    """The mode and codec of this view's steps. The first view has the model's; later ones inherit them."""
    final: bool = False
    """Whether a script has ended at `end`, so that no other can take the job further."""
    tensors: tuple[TensorSpec, ...] = ()
    """What steps exchange in place of the model's tensors, once a script has unfrozen more of them."""
    frozen: str = ""
    """The digest of the frozen tensors that every worker must have."""
    resends: bool = False
    """Whether the view is the last one over again, so that a worker may push the gradient that it has."""
    pooled: tuple[str, ...] = ()
    """The workers that sum their gradients on the GPU, each with those of its own host."""

    def __post_init__(self) -> None:
        check_names(self.sync)

    @property
    def in_force(self) -> Sync:
        """`sync` without a codec that would have nothing to pack, since no gradient leaves the GPUs."""
        return msgspec.structs.replace(self.sync, codec=Sync().codec) if self.is_one_pool else self.sync

    @property
    def overlaps(self) -> bool:
        """Whether each worker steps on a copy of its own, while the exchange runs behind that."""
        return MODES[self.sync.mode].overlaps

    def applied_to(self, model: Model) -> Model:
        """Returns the model with this view's mode, codec and tensors in place of the declared ones."""
        return msgspec.structs.replace(model, sync=self.in_force, tensors=self.tensors or model.tensors)

    def plan(self, model: Model, last: Plan | None) -> Plan:
        """Returns how this view's steps are cut into chunks. That is `last` itself, if it still fits."""
        tensors, is_tail = self.tensors or model.tensors, self.is_one_pool
        if last and (last.tensors, last.is_tail) == (tensors, is_tail):
            return last
        return Plan(tensors, self.chunk_values, is_tail=is_tail)

    def last_step(self, model: Model) -> int:
        return model.steps if self.end is None else self.end

    def owners(self, chunk: int) -> list[str]:
        return [self.servers[index].member.id for index in self.placement[chunk % len(self.placement)]]

    def seat(self, member_id: str) -> Seat | None:
        return next((seat for seat in (*self.workers, *self.servers) if seat.member.id == member_id), None)

    def group(self, member_id: str) -> list[Seat]:
        """Returns the workers that share a batch with this one. Outside async mode, that is all of them."""
        number = next(seat.group for seat in self.workers if seat.member.id == member_id)
        return [seat for seat in self.workers if seat.group == number]

    def team(self, member: Member) -> list[Member]:
        """Returns this worker's team: the workers of its host that share its batch.

        Their pushes cross the network as one sum, which the first of them, the lead, takes.
        """
        if not member.domain or all(member.shares_memory(seat.member) for seat in self.servers):
            return [member]
        return [seat.member for seat in self.group(member.id) if member.shares_memory(seat.member)]

    def pool(self, member: Member) -> list[Member]:
        """Returns the workers in whose GPU memory this one sums its gradient, itself included; or none."""
        pooled = [seat.member for seat in self.workers if seat.member.id in self.pooled]
        return [own for own in pooled if member.shares_memory(own)] if member.id in self.pooled else []

    @property
    def is_one_pool(self) -> bool:
        """Whether all workers are in one pool, so that no gradient has to leave the GPUs."""
        return bool(self.pooled) and len(self.pool(self.workers[0].member)) == len(self.workers)

    @property
    def primaries(self) -> list[str]:
        return list(dict.fromkeys(self.servers[row[0]].member.id for row in self.placement))

    @property
    def members(self) -> dict[str, Member]:
        return {seat.member.id: seat.member for seat in (*self.workers, *self.servers)}

    @property
    def solo(self) -> bool:
        return self.servers[0].member.role == "worker"


def cut(seats: Sequence[Seat], member_id: str, count: int) -> range:
    """Returns which of `count` samples fall to one of `seats`. Each sample falls to exactly one seat."""
    total = sum(seat.share for seat in seats) or 1
    before = 0
    for seat in seats:
        if seat.member.id == member_id:
            return range(count * before // total, count * (before + seat.share) // total)
        before += seat.share
    return range(0)
