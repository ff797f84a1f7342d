"""A fake trainer around a real `Turns`, which checks every turn."""

import functools
from collections import deque

import numpy as np

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Stamp, cut
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.heartbeat import BeatNow, Doing
from pscluster.worker.runtime.buffers import HostMemory
from pscluster.worker.runtime.local_shard import host_holder
from pscluster.worker.runtime.tables import ServedTables
from pscluster.worker.runtime.turns import Equipment, Turns
from tests.simulation import tables
from tests.simulation.oracle import BATCH, HYPER, Violation


class SimulatedMemory(HostMemory):
    """Has no pages to map, so `read` looks into the other processes' arrays."""

    def __init__(self, process, payloads):
        super().__init__(process.member, payloads, np.zeros(4 * payloads.stride, np.float32), for_gpu=False)
        self._processes = process.world.processes
        self._fails_once = not process.world.schedule.one_at_a_time and process.rng.random() < 0.05
        """A living peer's memory may fail to open too, as when the worker is out of file descriptors."""

    def _overlay(self, source, chunks):
        if not self._processes[source.id].alive:
            return False
        if self._fails_once and source != self._me:
            self._fails_once = False
            return False
        for chunk in chunks:
            for version in self.weights:
                version[self.payloads.plan.span(chunk)] = 0  # Other pages lie here now.
        return True

    def refresh(self):
        """Copies what is mapped from a team's lead, for code that reads the buffers by itself."""
        for chunk, member in self._mapped.items():
            if member.role == "worker" and member != self._me:
                span, there = self.payloads.plan.span(chunk), self._processes[member.id].trainer.memory
                if there and there.payloads.stride == self.payloads.stride:
                    for own, leads in zip(self.weights, there.weights, strict=True):
                        own[span] = leads[span]

    def read(self, step):
        plan, weights = self.payloads.plan, self.buffers.version(step).copy()
        for chunk, member in self._mapped.items():
            source = self._processes[member.id]
            if source.role == "server":
                there = source.segment.all[self.payloads.model.slot(step) * self.payloads.stride :]
            else:
                there = source.trainer.memory.buffers.version(step)
            weights[plan.span(chunk)] = there[plan.span(chunk)]
        return weights[: plan.size]


class SimulatedMirror:
    """Notes which chunks a device would have been given of the version that is arriving."""

    def __init__(self):
        self.stamp, self.chunks = None, set()

    def release(self):
        self.stamp = None

    def attach(self, memory):
        self.chunks = set()

    def arrived(self, stamp, chunks, weights, form):
        if stamp != self.stamp:
            self.stamp, self.chunks = stamp, set()
        self.chunks.update(chunks)


class Trainer:
    """Stands in for `Session` and a training loop. Where those would wait, it leaves a callback."""

    def __init__(self, process, model=None, holder=host_holder, state=None):
        self._process, self._post, self._after = process, process.post, process.after
        self._world, self._rng, self._oracle = process.world, process.rng, process.world.oracle
        self._model, self._hyper = model or self._oracle.model, HYPER
        self._mirror = SimulatedMirror() if self._rng.random() < 0.5 else None
        served = ServedTables(self._model, self._post, None) if self._model.tables else None
        equipment = Equipment(
            lambda: self._oracle.initial,
            self._make_memory,
            holder,
            self._world.limits,
            self._mirror,
            served,
            state,
            overlapping=self._overlapping(),
        )
        self._turns = Turns(process.member, self._model, equipment, self._post_from_turns)
        self._map_seconds = self._rng.choice((0.0, 0.01, 0.3))
        self.memory = self._order = self._turn = self._pushed_in = self._with_rows = None
        self._tasks, self._idle = deque(), True

    def _overlapping(self):
        return None

    def _make_memory(self, payloads):
        self.memory = SimulatedMemory(self._process, payloads)
        self._order = self._rng.sample(payloads.plan.chunks, len(payloads.plan.chunks))
        return self.memory

    def _post_from_turns(self, event):
        """A device's pushes are posted by a thread that waits for its copies, so they may come late."""
        if self._mirror and isinstance(event, e.Computed) and not event.reach:
            self._after(self._rng.random() * self._rng.choice((0.0, 0.0, 0.3)), self._post, event)
        else:
            self._post(event)

    def give(self, task):
        if isinstance(task, m.Welcome):
            seconds = self._rng.choice((0.01, 0.02, 1.0))
            ready = m.Ready(self._model, timings=((1, seconds), (2, 2 * seconds)))
            self._show("waiting")
            return self._after(self._rng.random() * 0.02, self._post, self.joined(ready))
        self._tasks.append(task)
        self._world.seen["lookup asked again"] += bool(self._with_rows) and isinstance(task, e.NewView)
        if self._idle:
            self._idle = False
            self._process.switch_threads(self._next_turn)

    def joined(self, ready):
        return e.Joined(ready, bool(self._mirror))

    def _begin(self, turn):
        """Comes first in each turn."""

    def take_rows(self, rows):
        with_rows, self._with_rows = self._with_rows, None
        self._show("computing")
        with_rows(rows)

    def _show(self, state):
        self._post(Doing(state, self._turn.step if self._turn else 0))

    def _next_turn(self):
        while self._tasks and not self._turns.is_urgent:
            task = self._tasks.popleft()
            if isinstance(task, e.MapMemory):
                return self._after(self._rng.random() * self._map_seconds, self._map, task)
            self._turns.do(task)
        turn = self._turns.take()
        if turn is None:
            return self._wait()
        self._turn = turn
        self._show("computing")
        if self._pushed_in == turn.view.number:
            self._post(m.StepRecord(turn.view.number, turn.step, 1, None, 0.0, 0.0, 0.0))
        self._start(turn)

    def _wait(self):
        self._idle = True
        self._show("waiting")

    def _start(self, turn):
        self._world.reached(turn.step)
        self._begin(turn)
        if not turn.view.solo:
            self._world.seen["team"] += len(turn.view.team(self._process.member)) > 1
            self.memory.buffers.outbox.fill(100)  # Backward may write anything here, so it must not be lent.
            self._check_mirror(turn)
        self._after(self._rng.random() * self._world.schedule.step_seconds, self._compute, turn)

    def _map(self, task):
        self._turns.do(task)
        self._next_turn()

    def _check_mirror(self, turn):
        mirror, stamp = self._mirror, Stamp(turn.step, turn.view.number)
        if mirror and (mirror.stamp, mirror.chunks) != (stamp, set(self._order)):
            raise Violation("weights", f"the device of {self._process.id} lacks a part of {stamp}")

    def _read_weights(self, turn):
        """A turn in a view that has been replaced may see anything, since nothing comes of it."""
        weights = turn.weights if turn.view.solo else self.memory.read(turn.step)
        if self._world.is_newest(turn.view):
            stamp, plan = self._oracle.stamp(turn.view.number, turn.step), self._turns.plan
            if not self._oracle.has_weights(stamp, weights):
                raise Violation("weights", f"{self._process.id} computes on something other than {stamp}")
            for chunk in plan.chunks:
                self._oracle.check_published(turn.view, stamp, chunk, weights[plan.span(chunk)])
        return weights

    def _compute(self, turn):
        view, step, batch, me = turn.view, turn.step, turn.batch, self._process.id
        if self._world.faults.holds_back(self._world.count(step)):
            if any(isinstance(task, e.NewView) for task in self._tasks):
                return self._next_turn()
            while self._tasks:
                self._turns.do(self._tasks.popleft())
            return self._after(0.2, self._compute, turn)
        weights = self._read_weights(turn)
        if step == view.last_step(self._model):
            self._post(BeatNow())
            self._post(e.Report([Send(COORDINATOR, m.Evaluated(view.number, step, {}))]))
            return self._next_turn()
        if MODES[view.sync.mode].hands_out_batches:
            group = view.seat(me).group
            self._oracle.computing[view.number, group] = step, batch
            self._oracle.check_bound(view, group)
            self._world.seen["stale push"] += batch != step
        samples = range(0) if turn.skipped else cut(view.group(me), me, BATCH)
        gradient = self._oracle.gradient(weights, batch, samples, view.number) if samples else None
        if not self._model.tables:
            return self._backward(turn, samples, gradient, None)
        keys = [own for own, _ in tables.keys_of_samples(batch, samples)]

        def with_rows(rows):
            if self._world.is_newest(view):
                self._oracle.check_rows(view.number, step, keys, rows)
            own = tables.gradient_of(batch, samples, rows, view.number) if samples else None
            self._backward(turn, samples, gradient, own)

        if view.solo:
            return with_rows(self._turns.tables.read(keys))
        self._with_rows = with_rows
        self._show("waiting")
        self._post(e.Asked(keys))

    def _backward(self, turn, samples, gradient, rows):
        """Pushes the gradient in up to three parts, with pauses between them, and then ends the turn."""
        batch, weight = turn.batch, len(samples)
        if batch in self._oracle.bad_steps and batch % BATCH in samples:
            spoiled = rows.rows[0].values.reshape(-1) if rows and batch % 3 else gradient
            spoiled[batch * 997 % len(spoiled)] = np.nan if batch % 2 else np.inf
            self._world.poisoned.add(batch)
        order = self._turns.plan.chunks if turn.view.solo else self._order
        count = self._rng.randint(1, 2 * len(order))
        parts = [
            functools.partial(self._push, turn, gradient, weight, chunks)
            for chunks in (order[:count], order[count:])
            if chunks
        ]
        if rows:
            self._oracle.row_pushes[turn.view.number, batch].append((rows, weight))
            push_rows = functools.partial(self._turns.tables.push, turn.view, turn.step, weight, rows)
            parts.insert(self._rng.randint(0, len(parts)), push_rows)
        self._go_on(turn, weight, parts)

    def _go_on(self, turn, weight, parts):
        parts.pop(0)()
        if parts:
            return self._after(self._rng.random() * 0.02, self._go_on, turn, weight, parts)
        self._pushed_in = turn.view.number
        self._turns.finish(turn, weight, self._hyper)
        self._next_turn()

    def _push(self, turn, gradient, weight, chunks):
        self._read_weights(turn)  # Backward needs the weights until it has finished its last chunk.
        if weight:
            for span in map(self._turns.plan.span, chunks):
                turn.gradient[span] = gradient[span]
        self._turns.push(turn, chunks, weight, self._hyper)
