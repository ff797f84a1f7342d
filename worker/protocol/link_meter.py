"""How long a worker's exchanges with other hosts take, and how long a round trip."""

from collections import deque
from collections.abc import Callable

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.view import Member, View
from pscluster.worker.protocol.link_probe import LinkProbe

PING_SECONDS, PINGS = 0.5, 16
"""A round trip is timed at most so often, and the shortest of so many counts."""
MAX_UNREPORTED = 256


class LinkMeter:
    """Watches the messages that cross the network, and carries out probes. The network thread calls it.

    The clock runs only while a chunk has been pushed and not answered. So a link that is idle for most of the
    time is measured like a full one, and the time for computing is left out.
    """

    def __init__(self, me: Member, clock: Callable[[], float]) -> None:
        self._me, self._clock = me, clock
        self._view, self._far = 0, set[str]()
        self._open: set[int] = set()
        self._step = self._bursts = 0
        self._seconds = self._silence = self._counted_at = 0.0
        self._transfers: deque[m.Transfer] = deque(maxlen=MAX_UNREPORTED)
        self._round_trips: deque[float] = deque(maxlen=PINGS)
        self._pinged_at, self._awaits_pong = float("-inf"), False
        self._probe: LinkProbe | None = None

    def enter(self, view: View) -> None:
        """Forgets the exchange that was under way, since the new view has voided it."""
        self._view, self._open, self._probe = view.number, set(), None
        self._far = {seat.member.id for seat in view.servers if seat.member.host != self._me.host}
        self._awaits_pong = False
        self._begin(0)

    def probe(self, order: m.Probe) -> list[Send]:
        self._probe = LinkProbe(order, self._clock())
        return self._probe.start(self._clock())

    def sending(self, send: Send) -> list[Send]:
        """Returns what must leave just ahead of this: now and then a ping, while the link is still empty."""
        push = send.message
        if not (send.arrays and send.to in self._far and isinstance(push, m.Push)):
            return []
        now, was_idle = self._count(), not self._open
        if push.step != self._step:
            self._close()
            self._begin(push.step)
        self._open.update(push.chunks)
        self._bursts += was_idle
        if not was_idle or self._awaits_pong or now - self._pinged_at < PING_SECONDS:
            return []
        self._pinged_at, self._awaits_pong = now, True
        return [Send(send.to, m.Ping(0))]

    def received(self, server: str, message: m.Message) -> list[Send]:
        if isinstance(message, m.Pong):
            return self._pong(server, message)
        if server in self._far and isinstance(message, m.Credit | m.Values) and message.view == self._view:
            self._count()
            if isinstance(message, m.Values):
                self._open.difference_update(message.chunks)
            elif self._probe:
                self._probe.credited(message.size)
        return []

    def take(self) -> tuple[m.Transfer, ...]:
        """Returns the exchanges that have ended since the last call."""
        taken = tuple(self._transfers)
        self._transfers.clear()
        return taken

    def _pong(self, server: str, pong: m.Pong) -> list[Send]:
        now, probe = self._clock(), self._probe
        if not pong.ticket and self._awaits_pong:
            self._awaits_pong = False
            self._round_trips.append(now - self._pinged_at)
        if probe is None or probe.ticket != pong.ticket:
            return []
        sends = probe.answered(server, now)
        if probe.result is None:
            return sends
        self._probe = None
        self._round_trips.append(probe.result.round_trip)
        return [Send(COORDINATOR, probe.result)]

    def _count(self) -> float:
        now = self._clock()
        if self._open:
            self._seconds += now - self._counted_at
            self._silence = max(self._silence, now - self._counted_at)
        self._counted_at = now
        return now

    def _close(self) -> None:
        if self._bursts:
            times = self._seconds, self._silence, min(self._round_trips, default=0.0)
            self._transfers.append(m.Transfer(self._view, self._step, self._bursts, *times))

    def _begin(self, step: int) -> None:
        self._step, self._bursts, self._seconds, self._silence = step, 0, 0.0, 0.0
