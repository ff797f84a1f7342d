"""What `Leadership` does around the coordinator's state machine."""

from dataclasses import replace

from pscluster.common.protocol import messages as m
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.machine import Coordinator
from tests.simulation.disk import Disk
from tests.simulation.network import PULSE_TIMEOUT, Process

TICK_SECONDS = 0.4


class CoordinatorProcess(Process):
    role = "coordinator"

    def __init__(self, world, name):
        super().__init__(world, name)
        self.machine = self._unpublished = self._members = None
        self._unread = []
        self.cut_off = False
        """It cannot reach the registry, so it does not learn that it has been deposed."""
        world.registry.campaign(self)

    def look(self):
        registry = self.world.registry
        if self.cut_off:
            return
        if registry.down:
            return registry.when_up(self.run, None, self.look)
        if registry.leader is not self:
            if self not in registry.candidates:
                self.die()
                self.world.start(self.name, after=0.1)
            return
        if self.machine is None:
            saved = max(self.world.folder.checkpoints, default=0)
            settings = replace(self.world.settings, stored_frozen=frozenset(self.world.folder.frozen))
            self.machine = Coordinator(settings, registry.view, saved, self.clock.now)
            self._disk = Disk(self)
            if self.world.schedule.switches:
                self.machine.views.proposer.tuner.review = self._review
            self.after(TICK_SECONDS, self._tick)
        if registry.members is not self._members:
            self._members = registry.members
            self.feed(e.Registered(registry.members))
        while self._unread:
            self.feed(self._unread.pop(0))

    def _review(self, *_):
        """Stands in for the choices of `auto`."""
        world = self.world
        due = [sync for step, sync in world.schedule.switches if step <= world.progress]
        return due[-1] if due and due[-1] != self.machine.view.sync else None, []

    def receive(self, connection, sender, message, arrays):
        self.world.seen["request came too late"] += isinstance(message, m.Missed)
        self.feed(e.Heard(sender, message, arrays))

    def on_lost(self, caller):
        self.feed(e.Disconnected(caller))

    def _has_pulse(self, connection):
        now, member = self.clock.now, connection.caller
        healed = self.world.network.partitions.get(connection.ends, 0.0)
        missed = member.silent_from <= now < member.silent_until
        return not missed and healed <= now < connection.cut_at + PULSE_TIMEOUT

    def _tick(self):
        pulses = {own: self._has_pulse(link) for own, link in self.callers.items() if self.world.pulses}
        self.feed(e.Tick(pulses=pulses))
        self.after(TICK_SECONDS / 4 if self.world.schedule.switches else TICK_SECONDS, self._tick)

    def feed(self, event):
        if self.machine is None:
            return self._unread.append(event)
        try:
            effects = self.machine.handle(event, self.clock.now)
        except m.Refused as why:
            return self.world.refused(self, event, why)
        for effect in effects:
            self._do(effect)

    def _do(self, effect):
        if isinstance(effect, m.Send):
            if isinstance(effect.message, m.Restore):
                change = self.machine.views.change
                held = change._states[change.keepers[0]].held if change.source == "workers" else None
                self.world.restoring(change, held, self.machine.step)
            if isinstance(effect.message, m.Activate) and self.world.schedule.overlaps:
                saving = self.machine.saving
                self.world.oracle.saving[effect.message.next.number] = saving.saves, saving.saved
            self.reply(*effect)
        elif isinstance(effect, e.Publish):
            self._unpublished = effect.view
            if effect.view.sync.codec == "none":
                self.world.oracle.exact_views.add(effect.view.number)
            self.after(self.rng.random() * 0.004, self._publish)
        elif isinstance(effect, e.Note):
            self.world.noted(effect)
        elif isinstance(effect, e.End):
            self.world.ended(self, effect)
        elif not isinstance(effect, e.Tested):
            self._disk.submit(effect)

    def _publish(self):
        registry, view = self.world.registry, self._unpublished
        if view is None:
            return
        if registry.down or self.cut_off:
            self.after(0.1, self._publish)
        elif registry.leader is self:
            registry.view, self._unpublished = view, None
            self.after(self.rng.random() * 0.002, self.feed, e.Published(view.number))
