"""The meter and its probe, on links that are played by arithmetic."""

import heapq
import itertools

import numpy as np
import pytest

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.worker.protocol.link_meter import LinkMeter
from tests.psserver.coordinator.rig import member, view_of

ARRAY = np.zeros(16, np.float32)


class Watched:
    def __init__(self):
        self.now, self.servers = 0.0, (member("s0"), member("s1"))
        self.meter = LinkMeter(member("w"), lambda: self.now)
        self.meter.enter(view_of(1, [member("w")], self.servers, ((0,), (1,))))

    def push(self, at, step, chunk):
        self.now = at
        return self.meter.sending(Send("s0", m.Push(1, step, (chunk,), 1.0, ()), [ARRAY]))

    def hear(self, at, message):
        self.now = at
        return self.meter.received("s0", message)


def test_only_the_time_with_a_push_under_way_counts():
    link = Watched()
    assert link.push(10, 0, 0) == [Send("s0", m.Ping(0))] and link.push(10.5, 0, 1) == []
    link.hear(10.75, m.Pong(0))
    link.hear(11, m.Values(1, 1, (0,)))
    link.hear(12, m.Values(1, 1, (1,)))
    link.push(20, 0, 2)
    link.hear(20.5, m.Values(0, 1, (2,)))
    link.hear(21.5, m.Values(1, 1, (2,)))
    link.push(30, 1, 0)
    assert link.meter.take() == (m.Transfer(1, 0, bursts=2, seconds=3.5, silence=1.5, round_trip=0.75),)
    assert link.meter.take() == ()


@pytest.mark.parametrize("burst", [0, 512 << 10])
@pytest.mark.parametrize(("megabits", "round_trip"), [(1, 0.1), (10, 0.05), (100, 0.02), (10_000, 0.0002)])
def test_a_probe_finds_the_rate_behind_a_first_burst(megabits, round_trip, burst):
    link, rate, order = Watched(), megabits * 1e6 / 8, itertools.count()
    sends, due, free_at = link.meter.probe(m.Probe(7, link.servers)), [], -burst / rate
    while not (sends and sends[0].to == COORDINATOR):
        for to, _, arrays in sends:
            free_at = max(free_at, link.now - burst / rate) + sum(own.nbytes for own in arrays) / rate
            heapq.heappush(due, (max(free_at, link.now) + round_trip, next(order), to))
        link.now, _, server = heapq.heappop(due)
        sends = link.meter.received(server, m.Pong(7))
    found = sends[0].message
    assert found.filler / found.seconds == pytest.approx(rate, rel=0.1)
    assert found.round_trip == pytest.approx(round_trip) and link.now < 3
