"""The coordinator's clocks, and the deadline of each kind of wait."""

from typing import Literal, NamedTuple

from pscluster.common.spec.cluster import ClusterSpec

MAX_STALLS, MAX_FRUITLESS_VIEWS = 3, 30
"""The job fails after so many stalls, or view changes of any kind, without a finished step."""
STOP_PATIENCE = 5.0
"""How long an interrupted job waits for its last checkpoint when nothing moves."""

Wait = Literal["disk", "stop", "start", "members", "room", "registry", "messages"]


class Overdue(NamedTuple):
    fatal: bool
    """Whether the job must end. Otherwise a new view may cure the wait."""
    after: str
    """In words, the deadline that has passed."""


class Watchdog:
    """Remembers when the job last made each kind of progress. The `Coordinator` asks it at every tick."""

    def __init__(self, cluster: ClusterSpec, now: float) -> None:
        self._cluster = cluster
        self.moved_at = now
        """When the job last showed life: a message on the data path, a busy worker, or an effect."""
        self.stepped_at = self.blocked_at = now
        """When a step last finished, and since when the next view has had to wait for a member."""
        self._unsaved_at: float | None = None
        """When the final model first failed to be written."""
        self._stalls = self.fruitless = 0
        """Stalls, and view changes, since the last finished step."""

    def moved(self, now: float) -> None:
        self.moved_at = now

    def blocked(self, now: float) -> None:
        self.blocked_at = now

    def activated(self, now: float) -> None:
        """The time that a step takes counts from the start of its view."""
        self.stepped_at = now

    def could_not_save(self, now: float) -> None:
        self._unsaved_at = self._unsaved_at or now

    def stepped(self, now: float) -> None:
        self.stepped_at = self.moved_at = now
        self._stalls = self.fruitless = 0

    def allows_another_view(self) -> bool:
        self.fruitless += 1
        return self.fruitless <= MAX_FRUITLESS_VIEWS

    def overdue(self, wait: Wait, now: float, blocked: bool) -> Overdue | None:
        # Steps that go on show that the members whom the coordinator misses are alive.
        blocked_since = max(self.blocked_at, self.stepped_at)
        if wait == "stop":
            since = min(self.moved_at, self.blocked_at) if blocked else self.moved_at
            return Overdue(True, f"{STOP_PATIENCE:g} s") if now - since > STOP_PATIENCE else None
        since, key = {
            "disk": (self.moved_at, "step_timeout"),
            "start": (blocked_since, "start_timeout"),
            "members": (blocked_since, "recovery_timeout"),
            "room": (self._unsaved_at or now, "recovery_timeout"),
            "registry": (self.moved_at, "recovery_timeout"),
            "messages": (self.moved_at, "stall_timeout"),
        }[wait]
        limit = getattr(self._cluster, key)
        if now - since <= limit:
            return None
        self._stalls += 1
        return Overdue(wait != "messages" or self._stalls > MAX_STALLS, f"{limit:g} s (cluster.{key})")
