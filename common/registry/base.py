"""What a job keeps in its registry: who is alive, who leads, and the newest view."""

from typing import Protocol

import msgspec

from pscluster.common.protocol.view import View

GATE = "gate://"
"""This and `HOST:PORT` are the registry's address for a member that reaches it through the job's gate."""


class Terms(msgspec.Struct, frozen=True):
    """What a member must know before it can talk to the coordinator."""

    encrypt: bool
    shared_memory: bool
    session_timeout: float
    link_timeout: float
    recovery_timeout: float
    ports: tuple[int, int] | None = None
    step_timeout: float | None = None


class Leader(msgspec.Struct, frozen=True):
    id: str
    endpoint: str
    terms: Terms


class Unavailable(Exception):
    """The registry did not answer in time. A write may or may not have happened; repeating it is safe."""


class Deposed(Exception):
    """Another coordinator leads, or has stored a view."""


class Registry(Protocol):
    """A session with the service that elects the coordinator, lists the members and stores the view.

    A background thread keeps the attributes current, and calls `on_change` when they change.
    While the registry cannot be reached, they keep their last values.
    """

    leader: Leader | None = None
    members: frozenset[str] = frozenset()
    """The members that have a session. This is kept current only for a session that campaigns."""
    ended: bool = False
    """Whether the job has been removed."""
    problem: str | None
    """Why the registry cannot be used right now, in words."""
    notice: str | None = None
    """Something that the user should be told once."""

    def register(self, member_id: str, endpoint: str = "") -> None:
        """Lists the member for as long as the session lives, and again if a new session replaces it.

        A server calls it once more, with its `endpoint`.
        """

    def listeners(self) -> set[str]:
        """Returns the endpoints of the servers that have a session. Raises `Unavailable`."""

    def campaign(self, candidate: Leader, replaces: str = "") -> None:
        """Stands for election. `replaces` is a dead leader whose session need not be waited out."""

    def read_view(self) -> View | None:
        """Returns the newest view, if one was ever stored. Raises `Unavailable`."""

    def publish_view(self, view: View) -> None:
        """Replaces the view that this session last read or stored. Raises `Unavailable` or `Deposed`."""

    def remove_job(self) -> None:
        """Removes the job's entries, unless another coordinator leads. Raises `Unavailable`."""

    def close(self) -> None: ...
