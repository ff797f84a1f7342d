"""A thin shell around a real `Worker`."""

import functools
from collections import deque

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.heartbeat import BeatNow, Heartbeat, Progress
from pscluster.worker.protocol.machine import Worker
from tests.simulation.members import MemberProcess
from tests.simulation.round_trainer import RoundScriptTrainer, RoundTrainer
from tests.simulation.script import ScriptTrainer
from tests.simulation.trainer import Trainer


class WorkerProcess(MemberProcess):
    """Stands in for `NetworkThread`. What crosses between a worker's two threads may take a while."""

    role = "worker"

    def __init__(self, world, name):
        super().__init__(world, name)
        self.machine = Worker(
            self.member, self.outboxes, lambda: self.clock.now, lambda _: world.schedule.window
        )
        kinds = (RoundTrainer, RoundScriptTrainer) if world.schedule.overlaps else (Trainer, ScriptTrainer)
        self.heartbeat, self.trainer = Heartbeat(), kinds[bool(world.schedule.update)](self)
        self._posted, self._lag = deque(), self.rng.choice((0.0, 0.0, 0.002, 0.03))

    def beat(self):
        return self.heartbeat.beat(self.moved, 0)

    def handle(self, sender, message, arrays):
        if sender == COORDINATOR:
            self._feed(e.Ordered(message, arrays))
        elif isinstance(message, m.Push | m.Pull):
            self._feed(e.Called(sender, message, arrays))
        else:
            self._feed(e.Replied(sender, message, arrays))

    def switch_threads(self, action):
        self.after(self.rng.random() * self._lag, action)

    def post(self, item):
        if not self._posted:
            self.switch_threads(self._take_posted)
        self._posted.append(item)

    def _take_posted(self):
        while self._posted:
            item = self._posted.popleft()
            if isinstance(item, Progress):
                self.heartbeat.note(item)
            elif isinstance(item, BeatNow):
                self.tell(self.beat())
            else:
                self._feed(item)

    def _feed(self, event):
        for effect in self.machine.handle(event):
            match effect:
                case Send():
                    self.send([effect])
                case e.Answered():
                    self.switch_threads(functools.partial(self.trainer.take_rows, effect.rows))
                case e.Connect():
                    self.connect(effect.view)
                case e.Declare():
                    self.declare(effect.ready)
                case e.Refusal():
                    self.world.refused(self, *effect)
                case _:
                    self.trainer.give(effect)
