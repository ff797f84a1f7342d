"""What a launcher and a supervisor say to each other: the launcher's orders and the supervisor's reports."""

import msgspec

from pscluster.common.node import NodeConfig
from pscluster.deploy.membership.ensemble import Ensemble, Peer
from pscluster.deploy.membership.tickets import Ticket

PIECE_BYTES = 192 << 10


class StartMembers(msgspec.Struct, tag=True):
    members: list[NodeConfig]


class Signal(msgspec.Struct, tag=True):
    name: str
    number: int


class Enter(msgspec.Struct, tag=True):
    """Make a work folder, which becomes the members' working directory."""

    label: str
    """It is the same for each supervisor that one job starts on one host."""
    patience: float
    """How long a silence may last until the first `Ping`."""


class SentPiece(msgspec.Struct, tag=True):
    """The next part of a file in the work folder."""

    name: str
    data: bytes


class Ping(msgspec.Struct, tag=True):
    """Kill every member and exit, unless another order comes within this time."""

    patience: float


class Collect(msgspec.Struct, tag=True):
    """Kill every member, and send the files that this job's scripts have written in their work folders."""


class Clear(msgspec.Struct, tag=True):
    """The files of this work folder are safe in the run's folder, so remove it."""

    folder: str


class RunZooKeeper(msgspec.Struct, tag=True):
    """Run this server of the job's own ZooKeeper, for as long as the supervisor lives."""

    ensemble: Ensemble
    own: Peer


class Outlast(msgspec.Struct, tag=True):
    """From now on, live as long as the job does, whatever becomes of the launcher."""

    ticket: Ticket
    session_timeout: float
    recovery_timeout: float
    """The job counts as over when no coordinator has been seen for so long."""

    @property
    def silence(self) -> float:
        """After so many seconds without a word the other end counts as away. No session has expired yet."""
        return max(1.5, self.session_timeout / 2)


class Tie(msgspec.Struct, tag=True):
    """The job is over, so end with the launcher again."""


class Ask(msgspec.Struct, tag=True):
    """Say what the copy of the run holds. This and the next two orders are for the deputy."""


class Fetch(msgspec.Struct, tag=True):
    """Send what the launcher's folder lacks. Before the `last` time, kill the standby coordinator."""

    held: dict[str, int]
    last: bool


class Relieved(msgspec.Struct, tag=True):
    """The launcher's folder has all that the standby coordinator wrote, so the copy is a mere copy again."""


class Appended(msgspec.Struct, tag=True):
    """More of a run's file that only grows. This and the next two messages travel in both directions."""

    name: str
    offset: int
    data: bytes


class RunPiece(msgspec.Struct, tag=True):
    """The next part of a run's file. The `first` one drops whatever has come since the last `Whole`."""

    name: str
    data: bytes
    first: bool = False


class Whole(msgspec.Struct, tag=True):
    """All of this file or folder of a run has been sent."""

    name: str


_ForAgent = Signal | SentPiece | Collect | Clear | RunZooKeeper
_ForDeputy = Ask | Fetch | Relieved | Appended | RunPiece | Whole
Order = StartMembers | Enter | Ping | Outlast | Tie | _ForAgent | _ForDeputy
"""The end of input is the order to kill every member and exit, except between `Outlast` and `Tie`."""


class Started(msgspec.Struct, tag=True):
    name: str
    pid: int


class Output(msgspec.Struct, tag=True):
    name: str
    line: str


class Exited(msgspec.Struct, tag=True):
    name: str
    status: int
    """The exit status, or the negative number of the signal that ended the member."""
    how: str
    restarting: bool
    dismissed: bool
    """Whether the member's part in the job was over, as opposed to a crash."""
    repeated: bool = False
    """Whether it has failed too often, or again in the same way."""
    before_joining: bool = False
    """Whether it is a worker whose script has raised an exception before it joined the job."""


class Pong(msgspec.Struct, tag=True):
    pass


class Outlasting(msgspec.Struct, tag=True):
    """The answer to `Outlast`."""


class Entered(msgspec.Struct, tag=True):
    folder: str


class FilePiece(msgspec.Struct, tag=True):
    """The next part of a file that a script wrote below `folder`. A link's data is its destination."""

    folder: str
    name: bytes
    mode: int
    data: bytes


class Collected(msgspec.Struct, tag=True):
    problems: dict[str, str]
    """By work folder, why some file there could not be sent."""


class Standing(msgspec.Struct, tag=True):
    """The deputy's sign of life."""

    has_led: bool
    """Whether the standby coordinator has led the job, so that the copy is ahead of the launcher's folder."""


class Held(msgspec.Struct, tag=True):
    """The answer to `Ask`."""

    has_led: bool
    sizes: dict[str, int]
    place: str
    problem: str
    """Why some of the pieces since the last answer could not be stored."""


class Fetched(msgspec.Struct, tag=True):
    """The end of the answer to `Fetch`."""

    last: bool
    problem: str = ""


_FromDeputy = Standing | Held | Fetched | Appended | RunPiece | Whole
Report = Started | Output | Exited | Pong | Outlasting | Entered | FilePiece | Collected | _FromDeputy
