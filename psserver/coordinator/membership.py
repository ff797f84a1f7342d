"""Whether the members who are there now can form the next view; and if not, what is missing."""

from collections.abc import Sequence
from typing import NamedTuple

from pscluster.common.protocol.messages import DOWNLOADING
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator.event_text import count, listing
from pscluster.psserver.coordinator.events import CoordinatorSettings
from pscluster.psserver.coordinator.placement import Placement
from pscluster.psserver.coordinator.planner import table_of
from pscluster.psserver.coordinator.roster import Roster, RosterEntry


class Quorum(NamedTuple):
    """The members that could form the next view."""

    workers: list[RosterEntry]
    servers: list[RosterEntry]
    lost: dict[str, str]
    """Members of the last view that cannot be in the next, and why."""
    obstacle: str | None
    """What the next view has to wait for."""
    keepers: Sequence[str] = ()
    """Those of the workers that have the job's state, if that lives on the workers."""


def quorum(
    settings: CoordinatorSettings,
    roster: Roster,
    last: View | None,
    holders: Placement,
    now: float,
    *,
    waited: float,
    need_worker: bool,
    keepers: Sequence[str] = (),
    need_server: bool = True,
) -> Quorum:
    """Finds who is fit for the next view.

    `holders` says who has each chunk now, and `keepers` who has the workers' state. `waited` is how long an
    obstacle has stood so far. Without `need_server`, one keeper makes a view by itself if no server is left.
    """
    workers, servers = roster.present("worker", now), roster.present("server", now)
    if last is None:
        return Quorum(workers, servers, {}, _missing_at_start(settings, roster, workers, servers))
    workers = [entry for entry in workers if last.seat(entry.member.id) or not entry.is_mute(now)]
    awaited = [member.name for i, member in last.members.items() if roster.is_awaited(i, now)]
    if awaited:
        return Quorum(workers, servers, {}, f"{listing(awaited)} to find the new coordinator")
    needed = {seat.member.id for seat in last.workers} | {owner for row in table_of(last) for owner in row}
    lost = {i: why for i in last.members if (why := roster.absence(i, now))}
    # A server that has handed over its chunks and gone is not missed.
    lost = {i: why for i, why in lost.items() if i in needed or not roster.entries[i].dismissed}
    # A suspicion may be wrong, as when it is the coordinator that was cut off. Where acting on it would
    # throw away the only copy of a chunk, the suspects get some time to come back.
    rows = [*holders, keepers]
    suspects = {i for row in rows if lost.keys() >= set(row) for i in row if not roster.is_dead(i)}
    purpose = "with the only copy of some chunks"
    # Likewise where it would cut off the code after a script's loop, or have the chief's run twice.
    scripts = [roster.entries[seat.member.id] for seat in last.workers] if settings.script else []
    if not suspects and need_worker and all(entry.is_past_loop for entry in scripts):
        suspects = {i for entry in scripts if (i := entry.member.id) in lost and not roster.is_dead(i)}
        purpose = "to the code after the script's loop"
    keepers = [entry.member.id for entry in workers if entry.member.id in keepers]
    obstacle = None
    if suspects and waited < settings.cluster.stall_timeout:
        obstacle = f"{listing(sorted(last.members[i].name for i in suspects))} to come back {purpose}"
    elif not workers and (need_worker or last.solo):
        obstacle = "a worker to join, since none is left"
    elif not servers and settings.servers and not (last.solo and not lost):
        if need_server or not keepers:
            obstacle = "a server to join, since none is left"
        else:
            workers, keepers = [roster.entries[keepers[0]]], keepers[:1]
    return Quorum(workers, servers, lost, obstacle, keepers)


def last_keepers(roster: Roster, keepers: Sequence[str], now: float) -> list[str]:
    """Returns the workers that have the job's state if all of them are leaving, and otherwise none.

    If all are under suspicion, those count that are still connected.
    """
    connected = [own for own in keepers if roster.entries[own].connected and not roster.is_dead(own)]
    present = [keeper for keeper in connected if not roster.absence(keeper, now)] or connected
    return present if all(roster.entries[keeper].leaving for keeper in present) else []


def last_holders_leave(roster: Roster, view: View | None, now: float) -> bool:
    """Returns whether the holders of the chunks are leaving, and nobody stays who could take them over."""
    if not roster.leavers():
        return False
    solo = [entry for entry in roster.seated(view) if not entry.dismissed] if view and view.solo else None
    holders = roster.present("server", now) if solo is None else solo
    return bool(holders) and all(entry.leaving for entry in holders)


def to_leave_out(
    ends: Sequence[str], roster: Roster, holders: Placement, now: float, *, stuck: bool
) -> str | None:
    """Returns the first of a bad link's ends that the job can do without.

    One with the only copy of a chunk costs all steps since the last checkpoint, so the job must be `stuck`.
    """
    others = [end for end in ends if len(roster.present(roster.entries[end].member.role, now)) > 1]
    free = [end for end in others if [end] not in holders]
    return next(iter(free or (others if stuck else ())), None)


def _missing_at_start(
    settings: CoordinatorSettings,
    roster: Roster,
    workers: Sequence[RosterEntry],
    servers: Sequence[RosterEntry],
) -> str | None:
    short = {"worker": settings.workers - len(workers), "server": settings.servers - len(servers)}
    if max(short.values()) <= 0:
        return None
    unready = [e.member for e in roster.entries.values() if e.connected and not e.ready]
    if fetching := sorted(
        e.member.name for e in roster.entries.values() if e.connected and e.beat.state == DOWNLOADING
    ):
        return f"the script of {listing(fetching)} to finish a download"
    if settings.script and (scripts := sorted(own.name for own in unready if own.role == "worker")):
        return f"the script of {listing(scripts)} to join the job, which it does when its training begins"
    here = {entry.member.name for entry in (*workers, *servers)}
    names = [name for name in settings.expected if name not in here]
    return listing(names or [count(n, f"more {role}") for role, n in short.items() if n > 0]) + " to start"
