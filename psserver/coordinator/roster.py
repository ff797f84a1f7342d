"""Who has come, who is still there, and whom a broken link is blamed on."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from pscluster.common.protocol.messages import Beat, Dismiss, Leave, Message, Ready, Send
from pscluster.common.protocol.view import Member, Role, View
from pscluster.common.spec.cluster import ClusterSpec

STRIKE_MEMORY = 600.0
"""Seconds for which a stall counts against its link."""
REMEMBERED_DEPARTED = 64
MUTE_SECONDS = 2.0
"""A worker whose pulse comes without any message for so long is in a call that holds the GIL."""


@dataclass
class RosterEntry:
    """What the coordinator knows about one incarnation of a member."""

    member: Member
    heard: float
    """When its last message came."""
    connected: bool = False
    pulse: bool | None = None
    """Whether its pulse still comes, if that can be told. It then counts in place of the session."""
    awaited: bool = False
    """It is in the view that an earlier coordinator left, and has had no time to find this one."""
    ready: Ready | None = None
    beat: Beat = field(default_factory=lambda: Beat("starting"))
    at_step_since: float = 0.0
    """When its beats last showed any change."""
    has_ended: bool = False
    """Whether this worker has said that it takes no more steps."""
    leaving: bool = False
    dismissed: bool = False
    barred_until: float = 0.0
    bans: int = 0

    def hear(self, message: Message, now: float) -> None:
        self.heard = now
        if isinstance(message, Leave):
            self.leaving = True
        elif isinstance(message, Beat):
            last, self.beat = self.beat, message
            if (message.step, message.state, message.moved) != (last.step, last.state, last.moved):
                self.at_step_since = now

    def is_mute(self, now: float) -> bool:
        """Returns whether this is a living worker whose Python threads do not get to run."""
        living = self.member.role == "worker" and self.connected and bool(self.pulse)
        return living and now - self.heard > MUTE_SECONDS

    def stuck_for(self, now: float) -> float:
        """Returns for how long a worker has been at one step. A mute one's last beat may be out of date."""
        if self.beat.state in ("computing", "evaluating"):
            return now - self.at_step_since
        return now - self.heard if self.is_mute(now) and self.beat.state != "finishing" else 0.0

    @property
    def is_past_loop(self) -> bool:
        return self.has_ended or self.beat.state == "finishing"

    def admit(self, ready: Ready) -> None:
        self.ready, self.awaited = ready, False

    def dismiss(self, status: int = 0, reason: str = "it asked to leave") -> Send:
        self.dismissed = True
        return Send(self.member.id, Dismiss(status, reason))


class Roster:
    """Owns an entry for each member that has greeted the coordinator, and says which are fit for a view."""

    def __init__(self, cluster: ClusterSpec, last: View | None = None, now: float = 0.0) -> None:
        """The members of `last`, the view of an earlier coordinator, get some time to find this one."""
        self._cluster = cluster
        earlier = last.members if last else {}
        self.entries = {i: RosterEntry(member, now, awaited=True) for i, member in earlier.items()}
        self.registered: frozenset[str] = frozenset()
        """The members that have a session in the registry."""
        self._strikes: dict[frozenset[str], tuple[float, int]] = {}
        """For each link that has stalled, when and in which view it last did."""

    def greet(self, member: Member, now: float) -> RosterEntry:
        entry = self.entries.setdefault(member.id, RosterEntry(member, now))
        entry.connected, entry.heard, entry.dismissed = True, now, False
        return entry

    def disconnect(self, member_id: str) -> None:
        if member_id in self.entries:
            self.entries[member_id].connected = False

    def register(self, members: frozenset[str]) -> None:
        self.registered = members

    def feel(self, pulses: Mapping[str, bool]) -> None:
        for member_id, entry in self.entries.items():
            entry.pulse = pulses.get(member_id)

    def absence(self, member_id: str, now: float) -> str | None:
        """Returns in words why a member cannot be in the next view, or None if it can."""
        entry = self.entries[member_id]
        if entry.dismissed:
            return "it asked to leave" if entry.leaving else "it was told to exit"
        if entry.connected and entry.pulse is False:
            return "it froze or was cut off"
        if member_id not in self.registered and not entry.pulse:
            return "its session expired" if entry.connected else "its connection closed"
        if not entry.connected:
            return "it did not come to the new coordinator" if entry.awaited else "its connection closed"
        if entry.ready is None:
            return "it is still starting"
        if now < entry.barred_until:
            return "its link stalled twice"
        patience = max(self._cluster.stall_timeout, 2 * self._cluster.session_timeout)
        if now - entry.heard > patience and not entry.is_mute(now):  # That one has `step_timeout`.
            return f"it has been silent for {now - entry.heard:.0f} s"
        return None

    def is_awaited(self, member_id: str, now: float) -> bool:
        entry = self.entries[member_id]
        expected = entry.awaited and entry.ready is None and member_id in self.registered
        return expected and now - entry.heard < self._cluster.session_timeout and not self.is_dead(member_id)

    def is_dead(self, member_id: str) -> bool:
        """Returns whether a member is gone for certain: it was sent away, or a restart has its name."""
        entry = self.entries[member_id]
        return entry.dismissed or (
            not entry.connected
            and any(
                other.connected and other.member.name == entry.member.name for other in self.entries.values()
            )
        )

    def present(self, role: Role, now: float) -> list[RosterEntry]:
        """Returns the members that are fit for a view. They are sorted by name, so that sums repeat."""
        found = [e for i, e in self.entries.items() if e.member.role == role and not self.absence(i, now)]
        return sorted(found, key=lambda e: (len(e.member.name), e.member.name, e.member.id))

    def seated(self, view: View | None) -> list[RosterEntry]:
        return [self.entries[member] for member in view.members] if view else []

    def leavers(self) -> list[RosterEntry]:
        """Returns the members that have asked to leave and have had no answer."""
        return [entry for entry in self.entries.values() if entry.leaving and not entry.dismissed]

    def strike(self, reporter: str, peer: str, view: int, now: float) -> list[str]:
        """Counts a stall. On a link's second, returns its ends, the likelier cause first."""
        self._strikes = {link: at for link, at in self._strikes.items() if now - at[0] < STRIKE_MEMORY}
        link = frozenset((reporter, peer))
        repeated = link in self._strikes and self._strikes[link][1] != view
        self._strikes[link] = (now, view)
        if not repeated:
            return []
        links: dict[str, int] = defaultdict(int)
        for struck in self._strikes:
            if all(end in self.entries and self.entries[end].connected for end in struck):
                for end in struck:
                    links[end] += 1
        # A member that has trouble with several others is the likelier cause. Otherwise it is the worker,
        # which holds nothing; or, between servers, the one that was called: the backup.
        ends = [reporter, peer] if self.entries[reporter].member.role == "worker" else [peer, reporter]
        return sorted(ends, key=lambda end: -links[end])

    def bar(self, member_id: str, now: float) -> None:
        """Keeps a member out for a while, and twice as long each time."""
        entry = self.entries[member_id]
        entry.barred_until = now + 10 * self._cluster.link_timeout * 2 ** min(entry.bans, 8)
        entry.bans += 1

    def lift_bans(self, now: float) -> None:
        """Lets a barred member back in if nobody else has its role: a bad link is better than none."""
        barred = [entry for entry in self.entries.values() if now < entry.barred_until]
        for entry in [entry for entry in barred if not self.present(entry.member.role, now)]:
            entry.barred_until = 0.0

    def forget_departed(self, needed: set[str]) -> None:
        gone = [i for i, entry in self.entries.items() if not entry.connected and i not in needed]
        for member_id in gone:
            if self.is_dead(member_id) or member_id in gone[:-REMEMBERED_DEPARTED]:
                del self.entries[member_id]
