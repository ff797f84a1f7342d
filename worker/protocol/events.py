"""What happens to a worker's protocol machine, and what the machine asks its two threads to do."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.snapshot import SnapshotQueue
from pscluster.common.protocol.view import Member, View
from pscluster.common.tables.terms import Keys
from pscluster.worker.protocol.exchange import Buffers
from pscluster.worker.protocol.heartbeat import BeatNow, Progress
from pscluster.worker.protocol.shelf import File

# Events from the network.


class Ordered(NamedTuple):
    """The coordinator has sent a message."""

    message: m.Message
    arrays: list[Floats]


class Replied(NamedTuple):
    """A server, or the lead of this worker's team, has sent a message."""

    sender: str
    message: m.Message
    arrays: list[Floats]


class Called(NamedTuple):
    """Another worker of this host has sent a message, because it takes this one for its team's lead."""

    sender: str
    message: m.Message
    arrays: list[Floats]


# Events from the computing thread.


class Joined(NamedTuple):
    """The worker has loaded its data and kernels, and knows its model."""

    ready: m.Ready
    mirrored: bool
    """Whether a device keeps a copy of the weights, and so wants to hear of each chunk as it arrives."""
    frozen: File | None = None


class Shelved(NamedTuple):
    """These files hold the worker's state at version `step`, for the coordinator or for workers to read."""

    view: int
    step: int
    files: Mapping[str, File]
    offer: m.Offered | None
    """What to tell the coordinator, if it has asked for them."""
    for_peers: bool


class Redeclared(NamedTuple):
    """The worker has taken over the job's frozen tensors, whose digest this is."""

    frozen: str


class Seeded(NamedTuple):
    """Answers `MakeSeed` with version 0, as messages to its owners."""

    view: View
    parts: list[m.Send]


class Mapped(NamedTuple):
    """Answers `MapMemory`: the buffers now suit the view."""

    view: int
    payloads: Payloads
    buffers: Buffers


class Unmappable(NamedTuple):
    """Answers `MapMemory`: the memory of `peer` could not be opened."""

    view: int
    peer: Member


class Computed(NamedTuple):
    """These chunks of the gradient at version `step` are in the outbox."""

    view: int
    step: int
    chunks: Sequence[int]
    weight: float
    hyper: Hyper
    absent: Sequence[int]
    reach: m.Reach | None = None


class ComputedRows(NamedTuple):
    """The tables' gradient at version `step` is ready, as one message for each of their primaries."""

    view: int
    step: int
    pushes: list[m.Send]


class Scan(NamedTuple):
    """Asks for some of a bucket's records, from `start` on."""

    table: int
    bucket: int
    start: int


Question = Sequence[Keys] | Scan
"""A question asks for the rows of distinct keys of each table, or is a scan."""


class Asked(NamedTuple):
    """The computing thread waits for rows of the tables."""

    question: Question


class Saving(NamedTuple):
    """A lone worker will put this view's checkpoints into `snapshots`, for the machine to send on."""

    view: int
    snapshots: SnapshotQueue


class Report(NamedTuple):
    """The computing thread has messages for the coordinator."""

    sends: Sequence[m.Send]


FromNetwork = Ordered | Replied | Called
FromStep = Computed | ComputedRows | Asked | Saving | Shelved | Report
Event = FromNetwork | Joined | Redeclared | Seeded | Mapped | Unmappable | FromStep
Posted = Event | Progress | BeatNow
Post = Callable[[Posted], None]
"""Hands an item from any thread to the network thread, for the machine or for the heartbeat."""

# Effects that the network thread carries out.


class Declare(NamedTuple):
    """Send `ready` to the coordinator, and again to each coordinator that follows it."""

    ready: m.Ready


class Connect(NamedTuple):
    """Link to this view's servers and team lead from now on, and close the links that are broken."""

    view: View


class Refusal(NamedTuple):
    """Count a message that no correct member sends."""

    message: m.Message
    why: str


class Answered(NamedTuple):
    """Give these rows to the thread that has `Asked`."""

    rows: list[Floats]
    following: int | None = None
    """After a scan, where the bucket goes on."""


# Tasks: the effects that the computing thread carries out, in order, between its steps.


class Hold(NamedTuple):
    """This worker will train alone in the next view, so it must get ready to hold the model itself."""

    order: m.Prepare


class TellState(NamedTuple):
    """The coordinator wants to know which version this worker has, before it goes on in that view."""

    view: View


class Entering(NamedTuple):
    """The view is active, and `order` says what this worker keeps and what it is fetching."""

    order: m.Activate


class Fetched(NamedTuple):
    """The files that the view's `Activate` has named are here."""

    view: int
    files: dict[str, bytearray]


class ForHolder(NamedTuple):
    """Pass this message from the coordinator to the holder of a lone worker's model."""

    message: m.Message
    arrays: list[Floats]


class MakeSeed(NamedTuple):
    """Produce version 0 for the view's owners."""

    view: View


class TrainAlone(NamedTuple):
    """The view is active and has no servers: go on from the holder's version, which is `step`."""

    view: View
    step: int


class MapMemory(NamedTuple):
    """Make the buffers suit the view. The machine writes nothing to them until it has the answer."""

    view: View


class Arrived(NamedTuple):
    """These chunks of version `step` are in place. If that makes it `complete`, a turn is due."""

    view: View
    step: int
    chunks: Sequence[int]
    complete: bool
    form: m.Form = "whole"
    handout: m.Handout | None = None
    furthest: int = 0


class PoolSummed(NamedTuple):
    """The pool has finished the sum for which a turn may be waiting. The pool's own thread says so."""


NewView = TellState | Entering | Hold | MakeSeed | TrainAlone | MapMemory
"""The tasks which mean that the worker has left the view that it was in."""
Task = m.Welcome | NewView | ForHolder | Arrived | PoolSummed | Fetched | m.Arm | m.Release
Effect = m.Send | Declare | Connect | Refusal | Answered | m.Assignment | Task
