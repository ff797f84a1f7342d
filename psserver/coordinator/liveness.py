"""Tells a frozen or cut-off member from a busy one, by its pulse: the pings of its ZeroMQ thread.

That thread needs no GIL, and stops with its process. The coordinator's kernel counts the pings, so they need
nothing of this interpreter either. How long a silence may last follows from what each link has shown.
"""

import contextlib
import math
from collections.abc import Callable, Mapping

import psutil

from pscluster.common.net.connection import PULSE_SECONDS, Facts
from pscluster.common.protocol.view import Member
from pscluster.common.spec.cluster import SESSION_SECONDS

LEAST_SECONDS = 0.7
"""No shorter silence counts. TCP sends a lost packet again twice within this."""
GAPS, TRIPS = 3, 8
"""A silence counts when it is so many times the link's longest of late, and so many of its round trips."""
HALF_LIFE = 120.0
"""What a link has shown counts for half as much after so many seconds."""
MISTAKE_MEMORY = 3600.0
LONGEST_LOOK = 2 * PULSE_SECONDS
"""No more of the time between two looks counts, since whatever held up the judge may have held up all."""


class _Record:
    """What one member's connection has shown."""

    def __init__(self) -> None:
        self.packets = 0
        self.silence = 0.0
        self.suspected = False
        self._usual = 0.0
        """The patience that its gaps and round trips call for."""
        self._mistakes: list[tuple[float, float]] = []
        """The last two suspicions from which it was back within a session: when, and the silence's length."""

    def look(self, facts: Facts, passed: float, session: float, now: float) -> None:
        self._usual = max(self._usual * 0.5 ** (passed / HALF_LIFE), TRIPS * (facts.rtt + facts.rttvar) / 1e6)
        if facts.data_segs_in == self.packets:
            self.silence += passed
            return
        if not self.suspected:
            self._usual = max(self._usual, GAPS * self.silence)
        elif self.silence < session:
            self._mistakes = [*self._mistakes[-1:], (now, self.silence)]
        self.packets, self.suspected = facts.data_segs_in, False
        self.silence = min(facts.last_data_recv / 1e3, passed)

    def patience(self, now: float) -> float:
        """One short outage is a fault, and two are the way that this link or host behaves."""
        recent = [seconds for when, seconds in self._mistakes if now - when < MISTAKE_MEMORY]
        return max(LEAST_SECONDS, self._usual, GAPS * max(recent) if len(recent) > 1 else 0.0)


class Liveness:
    """Owns a record of each member's pulse. `Leadership` has it `judge` at every tick."""

    def __init__(self, session_timeout: float, is_running: Callable[[str], bool], now: float) -> None:
        """`is_running` says whether a member is known in some other way to be neither stopped nor cut off."""
        self._session, self._is_running = session_timeout, is_running
        self._records: dict[str, _Record] = {}
        self._looked_at = now
        self._step: int | None = None
        self._stepped_at, self._step_seconds = -math.inf, math.inf

    def judge(self, connections: Mapping[str, Facts], step: int, now: float) -> dict[str, bool]:
        """Returns whether each member is alive, if the kernel counts its packets. `step` is the job's."""
        passed, self._looked_at = min(now - self._looked_at, LONGEST_LOOK), now
        if self._step is not None and step != self._step:
            self._stepped_at, self._step_seconds = now, now - self._stepped_at
        self._step = step
        counted = [member for member, facts in connections.items() if facts.data_segs_in]
        self._records = records = {member: self._records.get(member) or _Record() for member in counted}
        for member, record in records.items():
            record.look(connections[member], passed, self._session, now)
        left = {
            member: self._patience(member, record, now) - record.silence
            for member, record in records.items()
            if not record.suspected and record.silence > 2 * PULSE_SECONDS
        }
        if min(left.values(), default=1) <= 0:
            for member, seconds in left.items():  # Those that fell silent together go in one view change.
                records[member].suspected = seconds <= 2 * PULSE_SECONDS
        return {member: not record.suspected for member, record in records.items()}

    def _patience(self, member: str, record: _Record, now: float) -> float:
        """A wrong suspicion costs a step, so that long is always worth waiting.

        Until steps have been timed, the links have not been seen under load either.
        """
        if self._session > SESSION_SECONDS or self._is_running(member):
            return self._session
        return min(self._session, max(record.patience(now), self._step_seconds))


def runs_on(host: str, member: Member) -> bool:
    """Returns whether a member is a process of this host that nobody has stopped. It may still be starved."""
    with contextlib.suppress(psutil.Error):
        return member.host == host and psutil.Process(member.pid).status() != psutil.STATUS_STOPPED
    return False
