"""A short burst of filler to the servers on other hosts, which shows how much the link can carry."""

from collections import deque
from typing import NamedTuple

import numpy as np

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Send

EMPTY_VOLLEYS = 4
"""So many volleys go one after another without filler, to open the connections and time a round trip."""
SECONDS, ROUND_TRIPS = 1.2, 10
"""The filler flows for this long, plus so many round trips in which TCP gathers speed."""
GROWTH, LONGEST_SECONDS = 1.5, 4.0
"""It goes on while the second half of the time carries so many times as much as the first."""
ENOUGH_BYTES = 32 << 20
"""A fast link is left in peace sooner, once it has carried so much."""
QUEUE_SECONDS = 0.25
"""The filler in flight is what was delivered in this time plus two round trips. Heartbeats wait no longer."""
LEAST_IN_FLIGHT, SMALLEST, LARGEST = 32 << 10, 1 << 10, 512 << 10


class _Mark(NamedTuple):
    """The bytes of filler and of pushes that had arrived when a volley was answered."""

    at: float
    filler: int
    pushed: int


class LinkProbe:
    """Carries out one `Probe`, as a state machine. The `LinkMeter` calls it.

    A volley is one `Ping` of the same size to each server, so the slowest path sets the pace, as in a step.
    Only the second half of the time counts: TCP starts slowly, and many links let a first burst through.
    """

    def __init__(self, order: m.Probe, now: float) -> None:
        self.ticket = order.ticket
        self.result: m.Probed | None = None
        self._answers = {server.id: 0 for server in order.servers}
        self._filler = np.frombuffer(np.random.default_rng(0).bytes(LARGEST), np.float32)  # It cannot shrink.
        self._flying: deque[tuple[float, int]] = deque()
        """For each volley that is not fully answered: when it left, and its bytes."""
        self._done = self._pushed = 0
        self._round_trip = float("inf")
        self._marks = [_Mark(now, 0, 0)]

    def start(self, now: float) -> list[Send]:
        return self._volley(0, now)

    def credited(self, size: int) -> None:
        """Counts a push that has shared the link with the filler."""
        self._pushed += size

    def answered(self, server: str, now: float) -> list[Send]:
        if self.result or server not in self._answers:
            return []
        self._answers[server] += 1
        if min(self._answers.values()) == self._done:
            return []
        self._done += 1
        left_at, size = self._flying.popleft()
        if self._done <= EMPTY_VOLLEYS:
            self._round_trip = min(self._round_trip, now - left_at)
            self._marks = [_Mark(now, 0, self._pushed)]
            return self._volley(0, now) if self._done < EMPTY_VOLLEYS else self._fill(now)
        self._marks.append(_Mark(now, self._marks[-1].filler + size, self._pushed))
        self.result = self._result()
        return [] if self.result else self._fill(now)

    def _result(self) -> m.Probed | None:
        first, last = self._marks[0], self._marks[-1]
        filled = last.at - first.at - ROUND_TRIPS * self._round_trip
        if filled < (0 if last.filler >= ENOUGH_BYTES else SECONDS):
            return None
        early = [mark for mark in self._marks if mark.at <= (first.at + last.at) / 2]
        if len(self._marks) - len(early) < 2:
            return None
        half = early[-1]
        is_growing = last.filler - half.filler > GROWTH * half.filler
        if is_growing and filled < LONGEST_SECONDS and last.filler < ENOUGH_BYTES:
            return None
        filler, pushed = last.filler - half.filler, last.pushed - half.pushed
        return m.Probed(self.ticket, filler, pushed, last.at - half.at, self._round_trip)

    def _fill(self, now: float) -> list[Send]:
        since = now - QUEUE_SECONDS - 2 * self._round_trip
        before = next((mark for mark in reversed(self._marks) if mark.at <= since), self._marks[0])
        room = min(max(LEAST_IN_FLIGHT, self._marks[-1].filler - before.filler), ENOUGH_BYTES)
        each, sends = min(max(SMALLEST, room // (8 * len(self._answers))), LARGEST), []
        while sum(size for _, size in self._flying) < room:
            sends += self._volley(each // 4, now)
        return sends

    def _volley(self, values: int, now: float) -> list[Send]:
        self._flying.append((now, 4 * values * len(self._answers)))
        arrays = [self._filler[:values]] if values else []
        return [Send(server, m.Ping(self.ticket), arrays) for server in self._answers]
