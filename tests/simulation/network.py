"""Virtual time, processes, and connections that behave as the transport's do."""

import heapq
import itertools
import math

from pscluster.common.protocol import messages as m

SESSION_TIMEOUT = 0.5
LINK_TIMEOUT = 1.5 * SESSION_TIMEOUT
PULSE_TIMEOUT = 0.1
LOSABLE = (m.InView, m.Prepare, m.Seed, m.Activate)


class Clock:
    def __init__(self):
        self.now = 0.0
        self.queue = []
        self.serial = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self.queue, (time, next(self.serial), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)


class Process:
    """Subclasses have `receive(connection, sender, message, arrays)`."""

    def __init__(self, world, name):
        self.world, self.clock, self.rng, self.name = world, world.clock, world.rng, name
        self.id = f"{name}.{next(world.incarnations)}"
        self.alive = True
        self.backlog = None
        """What has come for this process while it is frozen."""
        self.silent_from = self.silent_until = 0.0
        """The time in which the coordinator misses its pulse."""
        self.callers = {}
        world.processes[self.id] = self

    def run(self, source, action, *arguments):
        if self.backlog is not None:
            self.backlog.append((source, action, arguments))
        elif self.alive:
            action(*arguments)

    def after(self, delay, action, *arguments):
        self.clock.at(self.clock.now + delay, self.run, None, action, *arguments)

    def freeze(self):
        self.backlog = self.backlog or []

    def wake(self):
        """Each socket keeps its order, but the sockets are read in any."""
        backlog, self.backlog, rank = self.backlog or [], None, {}
        backlog.sort(key=lambda item: rank.setdefault(item[0], self.rng.random()))
        for source, action, arguments in backlog:
            self.run(source, action, *arguments)

    def die(self, noticed_after=0.002):
        self.alive, self.backlog = False, None
        for connection in self.world.network.open():
            if self in (connection.caller, connection.callee):
                self.clock.after(self.rng.random() * 0.002, connection.cut, noticed_after)
        self.world.registry.end_session(self, at_once=noticed_after < SESSION_TIMEOUT)

    def reply(self, to, message, arrays=()):
        """As a listener sends: to a member that is not connected, nothing is sent."""
        if to in self.callers:
            self.callers[to].send(self, message, arrays)

    def on_broken(self):
        """A connection that this process made has broken."""

    def on_lost(self, caller):
        """A connection that was made to this process has closed."""


class Connection:
    """First in, first out in each direction. Arrays stay lent until the receiver handles them.

    One to the coordinator may have a lane for bulk, which keeps an order of its own.
    """

    def __init__(self, network, caller, callee, has_lane=False):
        self.network, self.caller, self.callee = network, caller, callee
        self.clock, self.rng = network.clock, network.rng
        self.number = next(self.clock.serial)
        self.ends = frozenset((caller.name, callee.name))
        self.latency = 0.06 if self.rng.random() < network.slowness else 0.002
        self.is_cut = self.broken = self.greeted = False
        self.cut_at = math.inf
        healed = network.partitions.get(self.ends, 0.0)
        self.has_lane = has_lane
        self.due = dict.fromkeys(itertools.product((caller, callee), (False, True)), healed)
        network.connections.append(self)
        if not callee.alive or healed > self.clock.now + LINK_TIMEOUT:
            self.cut(LINK_TIMEOUT)

    def send(self, sender, message, arrays=()):
        network, clock = self.network, self.clock
        way = sender, self.has_lane and self.greeted and isinstance(message, m.BULK)
        if type(message) is network.awaited:
            self.due[way] = max(self.due[way], clock.now + network.on_awaited())
        if self.is_cut:
            return
        if network.losses and isinstance(message, LOSABLE):
            network.losses -= 1
            network.world.seen["message lost"] += 1
            return network.world.log("lost in silence:", sender.id, message)
        chance = self.rng.random()
        delay = self.latency * chance if chance > 0.02 else 0.15 * self.rng.random()
        due = self.due[way] = max(self.due[way], clock.now + delay)
        heapq.heappush(clock.queue, (due, next(clock.serial), self._arrive, (sender, message, arrays)))

    def _arrive(self, sender, message, arrays):
        receiver = self.callee if sender is self.caller else self.caller
        if not self.is_cut and receiver.alive:
            if receiver.backlog is None:
                self._deliver(sender, receiver, message, arrays)
            else:
                receiver.run(self, self._deliver, sender, receiver, message, arrays)

    def _deliver(self, sender, receiver, message, arrays):
        if receiver is self.callee:
            known = receiver.callers.get(sender.id)
            if known is not self:
                if self.greeted or (known and known.number > self.number):
                    return  # A newer connection has taken this one's place.
                receiver.callers[sender.id], self.greeted = self, True
        if self.network.world.tracing and type(message) is not m.Beat:
            self.network.world.log(sender.id, "->", receiver.id, message)
        receiver.receive(self, sender.id, message, [array.copy() for array in arrays] if arrays else [])

    def cut(self, noticed_after):
        """What is on its way is lost. The two ends find out separately."""
        if not self.is_cut:
            self.is_cut, self.cut_at = True, self.clock.now
            for end, notice in ((self.caller, self._caller_notices), (self.callee, self._callee_notices)):
                self.clock.after(noticed_after + self.rng.random() * 0.01, end.run, self, notice)

    def _caller_notices(self):
        self.broken = True
        self.caller.on_broken()

    def _callee_notices(self):
        if self.callee.callers.get(self.caller.id) is self:
            del self.callee.callers[self.caller.id]
            self.callee.on_lost(self.caller.id)


class Network:
    def __init__(self, world):
        self.world, self.clock, self.rng = world, world.clock, world.rng
        self.slowness = self.rng.choice((0, 0.1, 0.3))
        self.connections = []
        self.partitions = {}
        """Pairs of names, each with the time at which it heals. Restarts do not escape one."""
        self.losses = 0
        self.awaited = self.on_awaited = None
        """A type of message, and what to call when one is sent. That returns how long to hold it up."""

    def open(self):
        self.connections = [connection for connection in self.connections if not connection.is_cut]
        return self.connections

    def partition(self, one, other, seconds=math.inf):
        """A short one only delays, as TCP sends again; a long one breaks the connections."""
        ends, healed = frozenset((one, other)), self.clock.now + seconds
        self.partitions[ends] = max(healed, self.partitions.get(ends, 0.0))
        for connection in self.open():
            if connection.ends == ends and seconds > LINK_TIMEOUT:
                connection.cut(LINK_TIMEOUT)
            elif connection.ends == ends:
                connection.due = {end: max(due, healed) for end, due in connection.due.items()}
