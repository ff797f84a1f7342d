"""A coordinator whose members are played by arithmetic: a link, a time for computing, and a clock."""

import functools
import random

from msgspec.structs import replace

from pscluster.common.model.tensors import Model, Sync, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Member, Seat, Stamp, View
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.auto.costs import Costs, Link
from pscluster.psserver.coordinator.machine import Coordinator
from tests.psserver.coordinator.rig import Job, sent

GPT = Model((TensorSpec("weight", (10_800_000,)),), "sgd", steps=2400, batch=64, sync=Sync(auto=True))
LONG = replace(GPT, steps=10**6)


def link(megabits, milliseconds=0.2):
    """TCP leaves 95.6% of the card's rate."""
    return Link(0.956 * megabits * 1e6 / 8, milliseconds / 1000)


def member(name, host=None):
    return Member(name, name, "worker" if name[0] == "w" else "server", host or f"host-{name[1:]}", 0)


def costs_of(model=GPT, hosts=4, apart=0, copies=1):
    """Each host has a worker and a server, unless so many servers lie `apart`."""
    workers = tuple(Seat(member(f"w{index}"), 1, 1) for index in range(hosts))
    numbers = range(hosts, hosts + apart) if apart else range(hosts)
    servers = tuple(Seat(member(f"s{index}"), 1) for index in numbers)
    rows = tuple(tuple((first + n) % len(servers) for n in range(copies)) for first in range(len(servers)))
    return Costs(View(1, workers, servers, rows, 1 << 19, model.digest), model)


class Played(Job):
    """Four hosts, each with a worker and a server. A test changes the fields, and calls `run`."""

    def __init__(self, link, model=LONG, compute=0.1, host=None, lockstep=""):
        self.link, self.compute, self._host, self._lockstep = link, compute, host, lockstep
        self.noise = self.straggling = self.cores = self.packing = 0.0
        """The spread of all times, w0's lateness, the least time of an exchange, and that with a codec."""
        self.step, self._random, self._probes = 0, random.Random(1), []
        self._costs_of = functools.cache(lambda view: Costs(view, model))
        names = [f"{role}{index}" for role in "ws" for index in range(4)]
        super().__init__(*names, model=model, balance="off", replicas=1)

    def join(self, name):
        self.register(self.registered | {name})
        self.hear(name, m.Hello(member(name, self._host)))
        self.hear(name, m.Ready(self.model, lockstep=self._lockstep) if name[0] == "w" else m.Ready())
        self._answer_probes()

    def feed(self, event):
        effects = super().feed(event)
        self._probes += sent(effects, m.Probe)
        return effects

    def _answer_probes(self):
        probes, self._probes = self._probes, []
        for worker, probe, _ in probes:
            rate = self.link.rate / self._noisy(1)
            self.hear(worker, m.Probed(probe.ticket, round(rate), 0, 1.0, self.link.round_trip))

    def _noisy(self, seconds):
        return seconds * (1 + self._random.uniform(-self.noise, self.noise))

    @property
    def sync(self):
        return self.view.sync

    @property
    def choices(self):
        return [own.facts for own in self.effects if isinstance(own, e.Note) and own.kind == "choice"]

    def take_over(self):
        self.machine = Coordinator(self.machine.settings, self.view, 0, self.now, self.step)
        for name in sorted(self.registered):
            self.join(name)

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.exchange()
        return self

    def exchange(self, stall=0.0):
        """Plays one step, or under overlap one round. During a `stall`, no data moves."""
        self._enter_view()
        view, costs = self.view, self._costs_of(self.view)
        least = self.cores if view.sync.codec == "none" else max(self.cores, self.packing)
        seconds = stall + self._noisy(max(costs.on_link(view.sync.codec, self.link), least))
        steps, compute = view.sync.stride, self._noisy(self.compute)
        wait = max(0, seconds / steps - compute) if MODES[view.sync.mode].overlaps else seconds
        self.now += steps * (compute + wait) + self.straggling
        for seat in view.workers:
            late = 0 if seat.member.id == "w0" else self.straggling
            numbers = range(self.step + 1, self.step + steps + 1)
            records = tuple(m.StepRecord(view.number, n, 16, 1.0, compute, wait + late, 0) for n in numbers)
            times = seconds + late, stall + late + seconds / 20, self.link.round_trip
            transfer = m.Transfer(view.number, self.step, 1, *times)
            self.hear(seat.member.id, m.Beat("waiting", records=records, transfers=(transfer,)))
        self.step += steps
        for seat in view.servers:
            self.hear(seat.member.id, m.Beat("serving"))
        self.feed(e.Tick())
        self._answer_probes()
        self._enter_view()

    def _enter_view(self):
        if not self.machine.views.active:
            held = ((Stamp(self.step, 1), tuple(self.machine.views.change.plan.chunks)),)
            self.all_servers_say(lambda number: m.Holding(number, held))
            self.all_servers_say(m.Restored)
