"""One job under one schedule, and the invariants that concern it as a whole."""

import contextlib
import dataclasses
import heapq
import itertools
import random
from collections import Counter

import numpy as np

from pscluster.common.model.tensors import Sync
from pscluster.common.protocol import messages as m
from pscluster.common.spec.cluster import CheckpointSpec, ClusterSpec
from pscluster.common.tables.terms import Limits
from pscluster.psserver.coordinator.events import CoordinatorSettings
from tests.simulation.coordinator import CoordinatorProcess
from tests.simulation.disk import Folder
from tests.simulation.faults import Faults
from tests.simulation.members import ServerProcess
from tests.simulation.network import SESSION_TIMEOUT, Clock, Network
from tests.simulation.oracle import Oracle, Violation, model_of
from tests.simulation.registry import Registry
from tests.simulation.round_oracle import RoundOracle
from tests.simulation.round_trainer import short_spans
from tests.simulation.schedule import schedule_of
from tests.simulation.state import small_blocks
from tests.simulation.worker import WorkerProcess

HANG_SECONDS = 90.0
HARMLESS = {"join", "leave", "suspect"}
"""These faults destroy no copy, however many of them come together."""
ROLES = {"c": CoordinatorProcess, "s": ServerProcess, "w": WorkerProcess}
TIMEOUTS = {"session_timeout": SESSION_TIMEOUT, "stall_timeout": 4, "recovery_timeout": 30}


class World:
    def __init__(self, seed, tracing=False, pulses=False, **kind):
        """Without `pulses`, the coordinator's kernel tells it nothing, and members are judged by session."""
        self.pulses = pulses
        self.rng, self.clock, self.tracing = random.Random(seed), Clock(), tracing
        self.schedule = schedule = schedule_of(self.rng, **kind)
        self.memory_is_full = False
        self.limits = Limits(lambda _: "it is full" if self.memory_is_full else None, 150, 0, 0.1)
        self.settings = CoordinatorSettings(
            ClusterSpec(replicas=schedule.replicas, balance="on" if schedule.uneven else "off", **TIMEOUTS),
            schedule.workers,
            schedule.servers,
            m.Welcome("", ""),
            checkpoints=CheckpointSpec(every=schedule.checkpoint_every).cadence,
            checkpoint_seconds=schedule.checkpoint_seconds,
            alone_if_faster=schedule.uneven and schedule.workers > 1 and schedule.settings == (Sync(),),
            buckets=schedule.buckets,
        )
        bad_steps = {step * schedule.sync.period for step in schedule.bad_steps}
        self.oracle = RoundOracle(schedule) if schedule.overlaps else Oracle(model_of(schedule), bad_steps)
        self.processes, self.incarnations = {}, itertools.count()
        self.network, self.registry, self.folder = Network(self), Registry(self), Folder()
        self.faults = Faults(self)
        self.progress = -1
        """The newest version that a worker has had in full, or that the disk has as the final model."""
        self._had = -1
        """The newest that a worker has had. Primaries send a snapshot before their backups have confirmed."""
        self.poisoned = set()
        self.seen = Counter()
        """What happened, so that a test can tell that the schedules reach it."""
        self.end = self._blemish = None

    def run(self):
        """Raises `Violation`."""
        with small_blocks(), short_spans() if self.schedule.overlaps else contextlib.nullcontext():
            self._run()
            if self.schedule.overlaps and self.end[1].outcome == "interrupted":
                self._resume()
        return self

    def _resume(self):
        """New processes take the job to its end. Only the run's folder is left of the old ones."""
        view = self.end[0].view
        for process in self.processes.values():
            process.alive = False
        self.clock.queue.clear()
        self.seen["resumed"] += bool(self.folder.checkpoints)
        self.schedule = self.schedule._replace(faults=(), one_at_a_time=False)
        self.settings = dataclasses.replace(
            self.settings,
            first_view=max(self.oracle.starts, default=0) + 100,
            frozen=view.frozen if self.folder.checkpoints else "",
        )
        self.network, self.registry = Network(self), Registry(self)
        self.faults, self.end, self._had = Faults(self), None, -1
        self._run()

    def _run(self):
        schedule, clock, queue = self.schedule, self.clock, self.clock.queue
        self.log(schedule)
        for role, count in (("c", 1 + schedule.standby), ("s", schedule.servers), ("w", schedule.workers)):
            for index in range(count):
                self.start(f"{role}{index}", after=self.rng.random() * 0.01)
        self.faults.consider()
        while self.end is None:
            clock.now, _, action, arguments = heapq.heappop(queue)
            if clock.now > HANG_SECONDS:
                machine = self.registry.leader and self.registry.leader.machine
                raise Violation(
                    "hang", f"waiting for {machine.waiting_for() if machine else 'a coordinator'}"
                )
            action(*arguments)
        self._check_end(*self.end)
        self.seen.update(self.faults.fired)

    def start(self, name, after):
        self.clock.after(after, ROLES[name[0]], self, name)

    def log(self, *words):
        if self.tracing:
            print(f"{self.clock.now:8.4f}", *(str(word)[:900] for word in words))

    def is_newest(self, view):
        return view.number == self.registry.view.number

    def count(self, step):
        """The number of versions up to this one."""
        return -(-step // self.schedule.sync.period)

    def reached(self, step, *, on_worker=True):
        if on_worker:
            self._had = max(self._had, self.count(step))
        if self.count(step) > self.progress:
            self.progress = self.count(step)
            self.faults.consider()

    def restoring(self, change, held, known):
        """`held` is the workers' stamp for the version, if the view goes on from that.

        `known` is the newest step of which the coordinator has heard.
        """
        view, stamp = change.view.number, change.stamp
        known = self._had if self.schedule.overlaps else known  # Steps run ahead of the versions there.
        if self.schedule.update and HARMLESS.issuperset(self.faults.fired) and stamp.step < known - 1:
            raise Violation("redone", f"view {view} goes back from step {known} to {stamp.step}")
        self.oracle.starts[view] = stamp
        if held and change._states[change.keepers[0]].is_apart:
            self.oracle.adopt(view, self.processes[change.keepers[0]].trainer.last_own)
            self.seen["regrouped"] += 1
            if any(own.held and stamp.step < own.held.step for own in change._states.values()):
                raise Violation("redone", f"view {view} takes a script back to step {stamp.step}")
        elif held:
            self.oracle.loaded(view, held)
        if self.schedule.one_at_a_time and self._had >= 0 and view == self.registry.view.number:
            # No server gets further than one step beyond the workers, so this bounds what is redone.
            if stamp.view == view and not self.oracle.model.updates_on_workers:
                raise Violation("fallback", f"a single failure lost every copy in view {view}")
            # The only worker that has had a whole mean may go when the servers have lost it too: with the
            # same host, or since tensors were unfrozen. That costs one step.
            unshared = self.schedule.replicas == 1 and "lose_host" in self.faults.fired
            unshared |= self.schedule.thaw_step == self._had > 0
            if self.schedule.overlaps and unshared:  # The mean may be that of a whole round.
                if change.source not in ("servers", "workers") and self._had > 0:
                    raise Violation("fallback", f"a single failure lost every copy in view {view}")
            elif self.count(stamp.step) < self._had - unshared:
                raise Violation("redone", f"view {view} goes back from step {self._had} to {stamp.step}")

    def refused(self, process, message, why):
        """The shells only count a refusal. So the run goes on, and may come to something worse."""
        self._blemish = self._blemish or Violation("refused", f"{process.id} refused {why}: {message}")

    def noted(self, note):
        self.log("note:", note.text)
        if note.kind == "view":
            self.seen[f"view from {note.facts['source']}"] += 1
            self.seen["step redone"] += bool(note.facts["redone"])
            self.seen["chunks copied"] += bool(note.facts["copied"])
            # The stall timeout is the last resort. It would hide any hang that a new view happens to cure.
            if "stall_timeout" in note.text and not self.seen["message lost"]:
                self._blemish = Violation("stall", note.text)
        if note.kind == "left" and self.faults.are_holds():
            raise Violation("evicted", note.text)
        self.seen["eviction"] += note.kind == "left" and "stalled twice" in note.text

    def ended(self, coordinator, end):
        self.end = self.end or (coordinator.machine, end)

    def _check_end(self, machine, end):
        schedule, model = self.schedule, self.oracle.model
        worth_saving = self._had if schedule.overlaps else self.progress
        must_save = schedule.one_at_a_time and not self.seen["message lost"]  # A stop waits out no stall.
        if end.outcome == "finished":
            if not self.folder.model or self.folder.model.step != model.steps:
                raise Violation("result", "the job finished without its model on the disk")
            used = sorted(self.oracle.version(self.folder.model).batches)
            if schedule.overlaps:
                self.oracle.check_end(machine, self.folder, self.seen)
            elif used != list(range(0, model.steps, model.sync.period)):
                raise Violation("batches", f"the model has had the batches {used}")
            self._check_copies(machine.view)
            if model.frozen and machine.view.frozen not in self.folder.frozen:
                raise Violation("result", "the job finished without its frozen tensors on the disk")
        elif "frozen tensors are not those" in end.reason and self.folder.full_until:
            self.seen["frozen lost"] += 1  # Every worker that had them has died while the disk was full.
        elif not (
            "it is full" in end.reason if end.outcome == "failed" else "interrupt" in self.faults.fired
        ):
            raise Violation("failure", end.reason)
        elif must_save and max(map(self.count, self.folder.checkpoints), default=-1) < worth_saving:
            raise Violation("result", f"an interrupt did not save step {worth_saving}: {end.reason}")
        if self.faults.pending or self.poisoned != self.oracle.bad_steps:
            raise Violation(
                "unfired", f"{list(self.faults.pending)}, {self.oracle.bad_steps - self.poisoned}"
            )
        self.seen.update((end.outcome, schedule.sync.mode, f"codec {schedule.sync.codec}"))
        self.seen["non_finite"] += len(self.poisoned)
        if self._blemish:
            raise self._blemish

    def _check_copies(self, view):
        if view.solo or not self.is_newest(view) or self.oracle.model.updates_on_workers:
            return
        stamp, first = self.oracle.stamp(view.number, self.oracle.model.steps), {}
        for server in (self.processes[seat.member.id] for seat in view.servers):
            server.check(stamp)
            for chunk in server.shard.stepper.replicator.steps:
                copy = server.shard.store.version(chunk, stamp.step)
                other = first.setdefault(chunk, copy)
                if not (
                    np.array_equal(copy.weights, other.weights) and np.array_equal(copy.state, other.state)
                ):
                    raise Violation("copy", f"the copies of chunk {chunk} differ")
