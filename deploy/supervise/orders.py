"""What a launcher and a supervisor say to each other: the launcher's orders and the supervisor's reports."""

import msgspec

from pscluster.common.node import NodeConfig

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


Order = StartMembers | Signal | Enter | SentPiece | Ping | Collect | Clear
"""The end of input is the order to kill every member and exit."""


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


Report = Started | Output | Exited | Pong | Entered | FilePiece | Collected
