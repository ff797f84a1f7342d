"""Lets a schedule's faults loose, one after another. Each kind is the method of that name."""

from collections import deque

from pscluster.psserver.coordinator import events as e
from tests.simulation.network import LINK_TIMEOUT, PULSE_TIMEOUT, SESSION_TIMEOUT

PATIENCE = 0.7
"""How long a fault waits for its trigger, which may be a message that this job never sends."""
HOLD_SECONDS = 6.0
"""A hold of the GIL outlasts the stall timeout."""


class Faults:
    """A fault's method returns for how long it lasts; or None if it has no victim now, and is tried again."""

    def __init__(self, world):
        self.world, self.clock, self.rng = world, world.clock, world.rng
        self.network, self.registry = world.network, world.registry
        self.pending = deque(world.schedule.faults)
        self.fired = []
        self._gentle = world.schedule.one_at_a_time
        self._armed = self._polling = False
        self._over_at = 0.0
        self.network.on_awaited = self._triggered

    def holds_back(self, step):
        """Workers take their time over a step whose fault is waiting for the job to be whole."""
        if not self._gentle or self.world.schedule.overlaps:
            return False
        if self.world.schedule.update and self.world.seen["message lost"]:
            return False  # A worker that seems busy would hide that another waits in vain for the state.
        last = step == self.world.schedule.steps - 1
        if self.pending:
            return last or (not self._armed and step > self.pending[0].step)
        return last and self.fired[-1:] == ["lasting_partition"] and self.clock.now < self._over_at

    def are_holds(self):
        """Whether all faults so far have been holds of the GIL."""
        return 0 < len(self.fired) == self.world.seen["held the GIL"]

    def consider(self):
        if self._gentle and self.world.progress == self.world.schedule.steps and not self._armed:
            self.pending.clear()  # Async groups and overlapped steps are not held back.
        if self._armed or self._polling or not self.pending or self.world.progress < self.pending[0].step:
            return
        if self._gentle and not self._whole():
            self._polling = True
            return self.clock.after(0.2, self._poll)
        self._armed, self.network.awaited = True, self.pending[0].trigger
        self.clock.after(PATIENCE, self._fire, len(self.fired))

    def _poll(self):
        self._polling = False
        self.consider()

    def _whole(self):
        machine = self.registry.leader and self.registry.leader.machine
        if (
            self.clock.now < self._over_at
            or not machine
            or not machine.views.active
            or machine.views.obstacle
        ):
            return False
        alive = all(self.world.processes[member].alive for member in machine.view.members)
        state_is_safe = (
            not self.world.schedule.update
            or sum(
                self.world.processes[seat.member.id].trainer.is_in(machine.view)
                for seat in machine.view.workers
            )
            >= 2
        )
        copies = min(2, self.world.schedule.replicas)
        return alive and state_is_safe and min(map(len, machine.view.placement)) >= copies

    def _triggered(self):
        """Often the trigger itself is slow, so that it arrives after the view change that follows."""
        self.network.awaited = None
        self.clock.after(self.rng.random() * self.rng.choice((0.0005, 0.004)), self._fire, len(self.fired))
        return self.rng.random() * self.rng.choice((0.0, 0.05, 0.5))

    def _fire(self, index):
        if index != len(self.fired) or not self.pending:
            return
        kind = self.pending[0].kind
        seconds = getattr(self, kind)()
        if seconds is None:
            return self.clock.after(0.1, self._fire, index)
        self.fired.append(self.pending.popleft().kind)
        self._armed, self.network.awaited = False, None
        self._over_at = self.clock.now + seconds + LINK_TIMEOUT + 0.1
        self.consider()

    def _pick(self, *roles):
        found = [p for p in self.world.processes.values() if p.alive and p.role in roles]
        victim = self.rng.choice(found) if found else None
        self.world.log("fault:", self.pending[0].kind, victim and victim.id)
        return victim

    def _seconds(self):
        return self.rng.random() * self.rng.choice((0.05, 0.6, 1.6))

    def _kill(self, victims, noticed_after=0.002):
        if not victims or None in victims:
            return None
        seconds = self._seconds()
        for victim in victims:
            victim.die(noticed_after)
            self.world.start(victim.name, after=seconds)
        return seconds

    def crash_worker(self):
        return self._kill([self._pick("worker")])

    def crash_server(self):
        return self._kill([self._pick("server" if self.world.schedule.servers else "worker")])

    def crash_coordinator(self):
        leader = self.registry.leader
        self.world.log("fault: crash_coordinator")
        return self._kill([leader] if leader and leader.alive else [], self.rng.choice((0.002, LINK_TIMEOUT)))

    def lose_host(self):
        """Nobody is told. One at a time, a host counts as one failure only if it has one server."""
        victim = self._pick("worker", "server")
        if victim is None:
            return None
        members = [p for p in self.world.processes.values() if p.alive and p.role != "coordinator"]
        there = [p for p in members if p.member.host == victim.member.host]
        alone = self._gentle and sum(p.role == "server" for p in there) > 1
        return self._kill([victim] if alone else there, LINK_TIMEOUT)

    def depose(self):
        """The leader loses its session, but not its members, and goes on as if it led."""
        leader, seconds = self.registry.leader, 0.2 + self._seconds()
        if not leader or not leader.alive or self.registry.down:
            return None
        self.world.log("fault: depose", leader.id)
        leader.cut_off = True
        self.registry.expire(leader)
        self.world.start("c2", after=0.0)
        self.clock.after(seconds, leader.die)
        return seconds

    def suspect(self):
        victim, seconds = self._pick("worker", "server"), self._seconds()
        if victim is None or self.registry.down:
            return None
        victim.silent_from, victim.silent_until = self.clock.now, self.clock.now + seconds
        self.registry.expire(victim)
        self.clock.after(seconds, self.registry.register, victim)
        return seconds

    def freeze(self):
        victim, seconds = self._pick("worker", "server", "coordinator"), self._seconds()
        if victim is None or victim.backlog is not None:
            return None
        if self.world.pulses and victim.role == "worker" and self.rng.random() < 0.7:
            seconds += HOLD_SECONDS  # Only its Python stands still.
            self.world.seen["held the GIL"] += 1
        else:
            victim.silent_from, victim.silent_until = self.clock.now + PULSE_TIMEOUT, self.clock.now + seconds
        victim.freeze()
        self.clock.after(seconds, victim.wake)
        if seconds > SESSION_TIMEOUT and self.registry.down_until < self.clock.now + SESSION_TIMEOUT:
            self.clock.after(SESSION_TIMEOUT, self.registry.expire, victim)
            if victim.role == "coordinator":
                self.clock.after(seconds, victim.run, None, victim.look)
            else:
                self.clock.after(seconds + 0.01, self.registry.register, victim)
        return seconds

    def break_connection(self):
        if not self.network.open():
            return None
        connection = self.rng.choice(self.network.connections)
        self.world.log("fault: break_connection", connection.caller.id, connection.callee.id)
        connection.cut(self.rng.choice((0.0, 0.0, 0.3)))
        return 0.3

    def lose_message(self):
        self.network.losses += 1
        return 0.0

    def _link(self):
        """The names at the ends of a link that is in use."""
        links = [(c.caller.name, c.callee.name, c.callee.role) for c in self.network.open()]
        return self.rng.choice(links) if links else (None, None, None)

    def partition(self):
        (caller, callee, _), seconds = self._link(), 1.5 * self._seconds()
        if caller is None:
            return None
        self.world.log("fault: partition", caller, callee, seconds)
        self.network.partition(caller, callee, seconds)
        return seconds

    def lasting_partition(self):
        """It never heals. Some runs go on until the member that was left out is let in again."""
        schedule = self.world.schedule
        server = f"s{self.rng.randrange(schedule.servers)}"
        names = [f"w{i}" for i in range(schedule.workers)] + [f"s{i}" for i in range(schedule.servers)]
        other = self.rng.choice([name for name in names if name != server])
        self.world.log("fault: lasting_partition", server, other)
        self.network.partition(server, other)
        return self.rng.choice((0.0, 0.0, 12 * LINK_TIMEOUT))

    def registry_outage(self):
        seconds = self._seconds()
        self.world.log("fault: registry_outage", seconds)
        self.registry.down_until = max(self.registry.down_until, self.clock.now + seconds)
        return seconds

    def join(self):
        role = self.rng.choice("ws" if self.world.schedule.servers else "w")
        self.world.start(f"{role}{4 + len(self.fired)}", after=0.0)
        return 0.0

    def leave(self):
        """Another of the same name comes later, as when a spot instance is replaced."""
        victim, seconds = self._pick("worker", "server"), self._seconds()
        if victim is None or victim.leaving or victim.backlog is not None:
            return None
        victim.leave()
        self.world.start(victim.name, after=seconds)
        return seconds

    def fill_disk(self):
        seconds = self._seconds()
        self.world.folder.full_until = self.clock.now + seconds
        return seconds

    def interrupt(self):
        leader = self.registry.leader
        if not leader or not leader.alive:
            return None
        self.world.log("fault: interrupt")
        self.clock.after(0.0, leader.run, None, leader.feed, e.Interrupt())
        return 0.0

    def fill_memory(self):
        """From now on, any holder that adds to its tables has too many bytes."""
        self.world.memory_is_full = True
        return 0.0
