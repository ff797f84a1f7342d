"""Simulated members: their links and their shared memory, and the shell around a real `Shard`."""

import numpy as np

from pscluster.common.member_link import BEAT_SECONDS
from pscluster.common.model.plan import GRAIN
from pscluster.common.model.tensors import aligned_zeros
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR
from pscluster.common.protocol.view import Member
from pscluster.psserver.shard.machine import Shard
from pscluster.psserver.shard.replication import visible
from tests.simulation.network import Connection, Process
from tests.simulation.oracle import Violation


class Outboxes:
    """Stands in for the real `Outboxes`. A dead worker's outbox can be read only if it was opened before."""

    def __init__(self, world, me):
        self._processes, self._me = world.processes, me
        self._opened = {}
        """Has a flag for each worker that shares memory with this member."""

    def enter(self, view):
        near = [seat.member.id for seat in view.workers if self._me.shares_memory(seat.member)]
        self._opened = {worker: self._opened.get(worker, False) for worker in near}

    def __contains__(self, worker):
        return worker in self._opened

    def read(self, worker, push, payloads):
        process = self._processes[worker]
        if not process.alive and not self._opened[worker]:
            raise FileNotFoundError(worker)
        self._opened[worker] = True
        if not push.weight:
            return []
        return [payloads.within(process.trainer.memory.buffers.outbox, c, push.step) for c in push.chunks]


class MemberProcess(Process):
    """Subclasses have `beat()` and `handle(sender, message, arrays)`."""

    def __init__(self, world, name):
        super().__init__(world, name)
        host = f"host-{int(name[1:]) % world.schedule.hosts}"
        domain = host if world.schedule.shared_memory else ""
        self.member = Member(self.id, name, self.role, host, 0, domain=domain)
        self.control = self.leader = self.ready = None
        self.leaving = False
        self.moved = 0
        self.links, self.servers, self._reported, self._view = {}, set(), set(), 0
        self.outboxes = Outboxes(world, self.member)
        world.registry.register(self)
        self.after(self.rng.random() * BEAT_SECONDS, self._beat)

    def look(self):
        registry = self.world.registry
        if registry.down:
            return registry.when_up(self.run, None, self.look)
        self.leader = registry.leader
        self._maintain()

    def _maintain(self):
        control = self.control
        if self.leaving and (control is None or control.broken or control.callee is not self.leader):
            return self.die()
        if self.leader and (control is None or control.broken or control.callee is not self.leader):
            if control:
                control.cut(0.0)
            self.control = Connection(self.world.network, self, self.leader, self.world.schedule.hosts > 1)
            self.tell(m.Hello(self.member))
            if self.ready:
                self.tell(self.ready)

    def _beat(self):
        self.tell(self.beat())
        self.after(BEAT_SECONDS, self._beat)

    def declare(self, ready):
        self.ready = ready
        self.tell(ready)

    def leave(self):
        self.leaving = True
        self.tell(m.Leave())
        self._maintain()

    def tell(self, message, arrays=()):
        if self.control:
            self.control.send(self, message, arrays)

    def send(self, sends):
        for to, message, arrays in sends:
            if to == COORDINATOR:
                self.tell(message, arrays)
            elif to in self.servers:
                if to not in self.links:
                    self.links[to] = Connection(self.world.network, self, self.world.processes[to])
                self.links[to].send(self, message, arrays)
            else:
                self.reply(to, message, arrays)

    def connect(self, view):
        if view.number > self._view:
            was_away = 0 < self._view < view.number - 1
            self._view, self._reported = view.number, set()
            self.servers = {seat.member.id for seat in view.servers}
            self.servers |= {view.team(self.member)[0].id} if self.role == "worker" else set()
            for peer, link in list(self.links.items()):
                if link.broken or was_away or peer not in self.servers:
                    self.links.pop(peer).cut(0.0)

    def on_broken(self):
        for peer, link in self.links.items():
            if link.broken and peer not in self._reported:
                self._reported.add(peer)
                self.tell(m.Broken(self._view, peer))
        self._maintain()

    def receive(self, connection, sender, message, arrays):
        if connection is self.control:
            if isinstance(message, m.Dismiss | m.Stop):
                return self.die()
            sender = COORDINATOR
        elif connection.caller is self and self.links.get(sender) is not connection:
            return  # It was closed here, with this still unread.
        else:
            self.moved += 1
        try:
            self.handle(sender, message, arrays)
        except m.Refused as why:
            self.world.refused(self, message, why)


class Segment:
    """Shared memory. Pages that are released read as zeros, also to a socket that they were lent to."""

    def __init__(self):
        self.all = aligned_zeros(16 * GRAIN)

    def allocate(self, values):
        """Like a file that grows, it keeps what it had."""
        self.values = self.all[:values]
        return self.values

    def release(self, start, values):
        self.values[start : start + values] = 0


class ServerProcess(MemberProcess):
    role = "server"

    def __init__(self, world, name):
        super().__init__(world, name)
        self.segment = Segment() if self.member.domain else None
        self.shard = Shard(self.member, self.segment, world.limits)
        self.declare(m.Ready())

    def beat(self):
        return m.Beat("serving", moved=self.moved)

    def handle(self, sender, message, arrays):
        shard, view, stepper = self.shard, self.shard.view, self.shard.stepper
        if isinstance(message, m.Welcome):
            return
        if isinstance(message, m.Push) and not arrays and sender in self.outboxes:
            try:
                arrays = self.outboxes.read(sender, message, shard.store.payloads)
            except OSError:
                return self.tell(m.Broken(message.view, sender))
        sends = shard.handle(sender, message, arrays)
        if shard.view is not view:
            self.connect(shard.view)
            self.outboxes.enter(shard.view)
        if shard.stepper and not stepper:
            self._watch_order(shard.stepper, shard.view)
            if self.world.is_newest(shard.view):
                self.check(self.world.oracle.starts[shard.view.number])
        if shard.keeper:
            self.world.seen["step waits for the disk"] += not shard.keeper.may_go_on and not shard.keeper.full
        self.send(sends)

    def _watch_order(self, stepper, view):
        """The head may never send its decisions, as when it is the only primary."""
        announce = getattr(stepper, "_announce", None)

        def watched(order):
            if order:
                self.world.oracle.arrived(view, order.step, order.group)
            return announce(order)

        stepper._announce = watched

    def check(self, stamp):
        oracle = self.world.oracle
        if oracle.model.updates_on_workers:  # Workers check what they make of the means.
            return
        for chunk in self.shard.stepper.replicator.steps:
            version, span = self.shard.store.version(chunk, stamp.step), self.shard.store.plan.span(chunk)
            if not oracle.has_chunk(stamp, span, version.counts, [version.weights, *version.state]):
                raise Violation("copy", f"chunk {chunk} on {self.id} is not {stamp}")
            oracle.check_published(self.shard.view, stamp, chunk, visible(version))
        keeper = self.shard.keeper
        for bucket in keeper.owned if keeper else ():
            records = [np.array(table.records(bucket)) for table in keeper.store.tables]
            version = keeper.store.versions[bucket]
            if not oracle.has_rows(stamp, version.updates, records, [bucket], len(keeper.chunks)):
                raise Violation("copy", f"bucket {bucket} on {self.id} is not {stamp}")
