"""When the workers are asked to probe the link, and what they have answered."""

from collections.abc import Sequence

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Send
from pscluster.common.protocol.view import Member
from pscluster.psserver.coordinator.auto.costs import senders

PATIENCE = 15.0
"""A probe that takes longer is given up. If a link is dead, the steps will show that."""
FIRST_GAP, LONGEST_GAP, SHORTEST_GAP = 10.0, 80.0, 2.0
"""A probe takes the link from the steps for a moment, so each that changes nothing doubles the gap."""
MOST_TARGETS = 16


class Probes:
    """Owns the probe that is under way, and the time of the next. The `Tuner` calls it."""

    def __init__(self) -> None:
        self._ticket = 0
        self._awaited: set[str] = set()
        self._results: dict[str, m.Probed] = {}
        self._began_at, self._gap = float("-inf"), FIRST_GAP / 2

    @property
    def has_begun(self) -> bool:
        return bool(self._ticket)

    def is_running(self, now: float) -> bool:
        return bool(self._awaited) and now - self._began_at < PATIENCE

    def is_due(self, now: float, *, urgent: bool) -> bool:
        return not self.is_running(now) and now - self._began_at >= (SHORTEST_GAP if urgent else self._gap)

    def begin(self, workers: Sequence[Member], servers: Sequence[Member], now: float) -> list[Send]:
        """All workers probe at once, as they push at once. Each begins with another host's server."""
        self._ticket, self._began_at, self._gap = self._ticket + 1, now, min(2 * self._gap, LONGEST_GAP)
        one_each = list({server.host: server for server in servers}.values())
        sends = []
        for index, worker in enumerate(senders(workers, servers)):
            turn = index * MOST_TARGETS % len(one_each)
            far = [server for server in (*one_each[turn:], *one_each[:turn]) if server.host != worker.host]
            sends.append(Send(worker.id, m.Probe(self._ticket, tuple(far[:MOST_TARGETS]))))
        self._awaited, self._results = {send.to for send in sends}, {}
        return sends

    def answered(self, worker: str, result: m.Probed) -> None:
        if result.ticket == self._ticket and worker in self._awaited:
            self._awaited.remove(worker)
            self._results[worker] = result

    def take(self, now: float) -> dict[str, m.Probed]:
        """Returns the answers to a probe that has ended, once."""
        if self.is_running(now):
            return {}
        results, self._results, self._awaited = self._results, {}, set()
        return results

    def cancel(self) -> None:
        """Comes with each new view, in which workers drop their probe."""
        self._awaited, self._results = set(), {}

    def hurry(self) -> None:
        """Comes when the choice has changed, since the link may well go on changing."""
        self._gap = FIRST_GAP
