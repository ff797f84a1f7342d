"""What the coordinator is set up with, what happens to it, and what it asks its shell to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol.messages import (
    Block,
    FetchRows,
    Message,
    Offered,
    Outcome,
    Part,
    Read,
    RowsSaved,
    SaveRows,
    Send,
    Welcome,
)
from pscluster.common.protocol.view import Stamp, View
from pscluster.common.spec.cadence import Cadence
from pscluster.common.spec.cluster import ClusterSpec


@dataclass(frozen=True)
class CoordinatorSettings:
    """What the coordinator has to know of its job. It does not change."""

    cluster: ClusterSpec
    workers: int
    """How many workers and servers the first view waits for. With no servers, one worker trains alone."""
    servers: int
    welcome: Welcome
    expected: Sequence[str] = ()
    """The names of those members, where a launcher knows them."""
    checkpoints: Cadence | None = None
    alone_if_faster: bool = False
    """The user did not ask for servers, so a worker that gets the whole batch may do without them."""
    local_data: bool = False
    first_view: int = 1
    buckets: int = 64
    """The least number of buckets that embedding tables are dealt into."""
    checkpoint_seconds: float = 0.0
    """A checkpoint is also taken when the last one is so old. 0 is never."""
    script: bool = False
    broke_off: tuple[int, int] | None = None
    """(step, planned steps), if the run's script has left its loop early and not yet reached its own end."""
    frozen: str = ""
    """The digest of the frozen tensors with which the run's newest checkpoint was taken."""
    stored_frozen: frozenset[str] = frozenset()
    """The digests of the frozen tensors that the run's folder has."""
    reserve: Sequence[Sequence[str]] = ()
    """Further servers that the launcher can start, in tiers that have one for each host."""
    tied: Sequence[str] = ()
    """Hosts that one failure takes away together. They count as one where copies are placed."""


# Events, which happen to the coordinator.


@dataclass(frozen=True)
class Heard:
    sender: str
    message: Message
    arrays: Sequence[Floats] = ()


@dataclass(frozen=True)
class Disconnected:
    member: str


@dataclass(frozen=True)
class Registered:
    """The members that have a session in the registry."""

    members: frozenset[str]


@dataclass(frozen=True)
class Published:
    view: int


@dataclass(frozen=True)
class Found:
    """The answer to `FindCheckpoint`: the step of the newest sound checkpoint, if there is one."""

    view: int
    step: int | None


@dataclass(frozen=True)
class Committed:
    """The answer to `Commit`."""

    stamp: Stamp
    error: str | None = None


@dataclass(frozen=True)
class FrozenStored:
    """The answer to the last `WriteFrozen` of a view, or to one that has failed."""

    view: int
    digest: str
    error: str | None = None


@dataclass(frozen=True)
class Interrupt:
    """Save a checkpoint and end the job; as a failure, if there is a reason."""

    failure: str | None = None


@dataclass(frozen=True)
class Tick:
    arriving: bool = False
    """Whether bytes of a checkpoint or a file have come since the last tick, even if no message is whole."""
    pulses: dict[str, bool] = field(default_factory=dict)
    """Whether each member's pulse still comes. One that is not listed is judged by its session."""


# Effects, which the coordinator asks for.


@dataclass(frozen=True)
class Publish:
    """Store the view by compare-and-set, and go on trying until it is stored or another replaces it."""

    view: View


@dataclass(frozen=True)
class FindCheckpoint:
    view: View
    model: Model


@dataclass(frozen=True)
class Load:
    """Send `to` one chunk of the checkpoint that was found."""

    to: str
    view: int
    stamp: Stamp
    chunk: int


@dataclass(frozen=True)
class LoadRows:
    """Answer a fetch from the checkpoint that was found, for tables in so many buckets."""

    to: str
    fetch: FetchRows
    buckets: int


@dataclass(frozen=True)
class LoadBlock:
    """Answer a worker's read from the checkpoint that was found, or from the frozen tensors of `digest`."""

    read: Read
    digest: str


@dataclass(frozen=True)
class WriteBlock:
    """Write a part of a worker's state, and then send what `follows`, so that the disk sets the pace."""

    stamp: Stamp
    part: Offered | Block
    follows: Sequence[Send]


@dataclass(frozen=True)
class WriteFrozen:
    """Likewise for the frozen tensors, which are stored once for the whole run."""

    digest: str
    block: Block
    follows: Sequence[Send]
    last: bool


@dataclass(frozen=True)
class Begin:
    """Make room for a version. `final` also makes it the run's model."""

    stamp: Stamp
    view: View
    model: Model
    with_state: bool
    final: bool


@dataclass(frozen=True)
class Write:
    """Write a part, and then tell its sender `Stored`."""

    sender: str
    part: Part | SaveRows | RowsSaved
    arrays: Sequence[Floats]


@dataclass(frozen=True)
class Commit:
    stamp: Stamp


@dataclass(frozen=True)
class Abandon:
    stamp: Stamp


@dataclass(frozen=True)
class Note:
    """One line for the log, the events file and the dashboard."""

    kind: str
    text: str
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tested:
    step: int
    totals: dict[str, float]


@dataclass(frozen=True)
class End:
    """Record the result, and only then tell every member to stop.

    It is also an event, for an end that the disk or an earlier coordinator has decided.
    """

    outcome: Outcome
    reason: str = ""
    refused: bool = False
    """The job does not fit the checkpoint that it was to go on from."""


Event = (
    Heard | Disconnected | Registered | Published | Found | Committed | FrozenStored | Interrupt | Tick | End
)
Reading = FindCheckpoint | Load | LoadRows | LoadBlock
DiskEffect = Reading | Begin | Write | WriteBlock | WriteFrozen | Commit | Abandon
Effect = Send | Publish | DiskEffect | Note | Tested | End
