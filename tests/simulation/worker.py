"""What a worker's session, channel, host memory and trainer do around its exchange, or around `Solo`."""

from collections import deque

import numpy as np

from pscluster.common.model.plan import Plan
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import cut
from pscluster.common.tables.gradient import Gradient
from pscluster.worker.protocol.exchange import Buffers, Exchange, routes, seed
from pscluster.worker.protocol.lookups import Lookups, Spread
from pscluster.worker.runtime.flat_optimizer import HostArithmetic
from pscluster.worker.runtime.local_shard import Solo
from pscluster.worker.runtime.network import Arrived, Order
from tests.simulation import tables
from tests.simulation.members import MemberProcess
from tests.simulation.oracle import BATCH, HYPER, Violation


class WorkerProcess(MemberProcess):
    role = "worker"

    def __init__(self, world, name):
        super().__init__(world, name)
        self.oracle, self.model = world.oracle, world.oracle.model
        self.inbox = deque()
        self.state, self.step, self.records = "waiting", 0, []
        self.plan = self.exchange = self.solo = self.view = self.due = self._pushed = None
        self._newest_view, self._welcomed = 0, False
        self._mapped, self._early, self._entered, self._handout = {}, [], 0, None
        self.lookups, self._with_rows = Lookups(self.model) if self.model.tables else None, None

    # The network thread.

    def beat(self):
        records, self.records = tuple(self.records), []
        return m.Beat(self.state, self.step, records, self.moved)

    def handle(self, sender, message, arrays):
        exchange = self.exchange
        if isinstance(message, m.Rows):
            self.lookups.handle(sender, message, arrays)
            return self._answer()
        if sender != COORDINATOR:
            if isinstance(message, m.Push | m.Pull) and message.view > self._entered:
                return self._early.append((sender, message, arrays))
            if (arrays := self.pointed_to(sender, message, arrays, exchange.payloads)) is None:
                return
            missing = bool(exchange.missing)
            self.send(exchange.handle(sender, message, arrays))
            if not missing or exchange.missing:
                return
            self.inbox.append(Arrived(message.view, message.step, (), True, handout=message.handout))
        elif isinstance(message, m.Welcome):
            if not self._welcomed:
                self._welcomed = True
                seconds = self.rng.choice((0.01, 0.02, 1.0))
                ready = m.Ready(self.model, timings=((1, seconds), (2, 2 * seconds)))
                self.after(self.rng.random() * 0.02, self.declare, ready)
            return
        else:
            if isinstance(message, m.Activate):
                if message.next.number <= self._newest_view:
                    return
                self._newest_view = message.next.number
                if exchange:
                    exchange.pause()
            self.inbox.append(Order(message, arrays))
            if self.lookups and isinstance(message, m.Seed | m.Activate) and not message.next.solo:
                self.world.seen["lookup asked again"] += bool(self._with_rows)
                self.enter(message.next)
                self.send(self.lookups.enter(message.next if isinstance(message, m.Activate) else None))
                self._answer()
        if self.state == "waiting" and not self._with_rows:
            self._next_turn()

    def _answer(self):
        if answer := self.lookups.take():
            self.after(0.0, self._with_rows, answer.rows)
            self.state, self._with_rows = "computing", None

    # The computing thread.

    def _next_turn(self):
        self.state = "obeying"
        while self.inbox:
            news = self.inbox.popleft()
            if isinstance(news, Order):
                self._obey(*news)
            elif self.view and news.view == self.view.number:
                self.due, self._handout = news.step if news.complete else None, news.handout
        self.state = "waiting"
        if self.due is not None and (not self.solo or self.solo.may_go_on):
            self.step, self.due, self.state = self.due, None, "computing"
            if self._pushed == self.view.number:
                self.records.append(m.StepRecord(self.view.number, self.step, 1, None, 0.0, 0.0, 0.0))
            self.world.reached(self.step)
            if not self.view.solo:
                self.outbox.fill(100)  # Backward may write anything here, so it must not be lent now.
            self.after(self.rng.random() * self.world.schedule.step_seconds, self._compute)

    def _obey(self, message, arrays):
        if isinstance(message, m.Prepare | m.Seed | m.Activate):
            self.plan = self.plan or Plan(self.model.tensors, message.next.chunk_values)
            self.view = self.due = None
        if isinstance(message, m.Prepare) and not self.solo:
            self.solo = Solo(self.id, self.model, self.plan, HostArithmetic())
            self.solo.keep_tables(self.model, message.next, self.world.limits)
        if isinstance(message, m.Activate):
            self._activate(message.next, message.stamp)
        elif isinstance(message, m.Seed):
            parts = seed(message.next, self.plan, self.oracle.initial)
            if message.next.solo:
                parts = [send for _, part, lent in parts for send in self.solo.handle(part, list(lent))]
            else:
                self.enter(message.next)
            self.send(parts)
        elif self.solo:
            self.send(self.solo.handle(message, arrays))

    def _activate(self, view, stamp):
        if view.solo:
            self.view, self.due = view, stamp.step
            return
        self.solo, plan = None, self.plan
        if self.exchange is None:
            payloads = Payloads(self.model, plan)
            self.outbox, weights = np.zeros((2, 2 * payloads.stride), np.float32)
            self.buffers = Buffers(self.model, self.outbox, weights.reshape(2, -1)[:, : plan.size])
            window = self.world.schedule.window * 4 * plan.values
            self.exchange = Exchange(self.member, payloads, self.buffers, window, lambda: self.clock.now)
            self._encoder = payloads.codec and payloads.codec.encoder()
            self._order = self.rng.sample(plan.chunks, len(plan.chunks))
        if unreachable := self._remap(view):
            return self.tell(m.Broken(view.number, unreachable.id))
        self.view = view
        if view.number == self._newest_view:
            self.enter(view)
            self.send(self.exchange.activate(view, stamp))
            self.inbox.append(Arrived(view.number, stamp.step, (), not self.exchange.missing))
            self._entered, early, self._early = view.number, self._early, []
            self.world.seen["team"] += len(view.team(self.member)) > 1
            for received in early:
                self.handle(*received)

    def _remap(self, view):
        for chunk, route in enumerate(routes(self.model, view, self.member, self.plan.chunks)):
            source = self.world.processes[route.peer.id]
            if not route.mapped:
                if self._mapped.pop(chunk, None):
                    self.buffers.weights[:, self.plan.span(chunk)] = 0
            elif self._mapped.get(chunk) is not source:
                if not source.alive:
                    return source
                self._mapped[chunk] = source
        return None

    def _read_weights(self):
        """A turn in a view that has been replaced may see anything, since nothing comes of it."""
        weights = self.solo.version.weights if self.view.solo else self.buffers.version(self.step).copy()
        for chunk, source in self._mapped.items():
            if source.role == "server":
                there = source.segment.values.reshape(2, -1)[self.model.slot(self.step)]
            else:
                there = source.buffers.version(self.step)
            weights[self.plan.span(chunk)] = there[self.plan.span(chunk)]
        stamp = self.oracle.stamp(self.view.number, self.step)
        if self.world.is_newest(self.view):
            if not self.oracle.has_weights(stamp, weights):
                raise Violation("weights", f"{self.id} computes on something other than {stamp}")
            for chunk in self.plan.chunks:
                self.oracle.check_published(stamp, chunk, weights[self.plan.span(chunk)])
        return weights

    def _compute(self):
        view, step, handout = self.view, self.step, self._handout
        if self.world.faults.holds_back(self.world.count(step)):
            return self._next_turn() if self.inbox else self.after(0.2, self._compute)
        weights = self._read_weights()
        if step == self.model.steps:
            self.tell(self.beat())
            self.tell(m.Evaluated(view.number, step, {}))
            return self._next_turn()
        batch = handout.batch if handout else step
        if handout:
            self.oracle.computing[view.number, handout.group] = step, batch
            self.oracle.check_bound(view, handout.group)
            self.world.seen["stale push"] += batch != step
        samples = range(0) if batch in view.skipped else cut(view.group(self.id), self.id, BATCH)
        gradient = self.oracle.gradient(weights, batch, samples, view.number) if samples else None
        if not self.lookups:
            return self._finish(batch, samples, gradient, None)
        keys = [own for own, _ in tables.keys_of_samples(batch, samples)]

        def with_rows(rows):
            if self.world.is_newest(view):
                self.oracle.check_rows(view.number, step, keys, rows)
            own = tables.gradient_of(batch, samples, rows, view.number) if samples else None
            self._finish(batch, samples, gradient, own or Gradient.absent(tables.TABLES))

        if view.solo:
            return with_rows(self.solo.tables.read(keys))
        self.state, self._with_rows = "waiting", with_rows
        self.send(self.lookups.ask(keys))
        self._answer()

    def _finish(self, batch, samples, gradient, rows):
        view, step = self.view, self.step
        if batch in self.oracle.bad_steps and batch % BATCH in samples:
            spoiled = rows.rows[0].values.reshape(-1) if rows and batch % 3 else gradient
            spoiled[batch * 997 % len(spoiled)] = np.nan if batch % 2 else np.inf
            self.world.poisoned.add(batch)
        if rows and samples:
            self.oracle.row_pushes[view.number, batch].append((rows, len(samples)))
        if rows and view.solo:
            self.solo.tables.push(view, step, len(samples), rows)
        elif rows:
            pushes = Spread(view).push(step, len(samples), rows)
            late = self.rng.random() * self.rng.choice((0.0, 0.03))  # Before the other chunks, or after.
            self.after(late, lambda: self.send(self.exchange.push_rows(view.number, step, pushes)))
        self._pushed = view.number
        if view.solo:
            self.solo.gradient[:] = gradient if samples else 0
            applied, sends = self.solo.step(HYPER, () if samples else range(len(self.model.tensors)))
            self.due = step + 1 if applied else None
            self.send(sends)
            self._next_turn()
        else:
            self._push(gradient, len(samples), self._order, self.rng.randint(1, 2 * len(self._order)))

    def _push(self, gradient, weight, chunks, count):
        """Backward finishes `count` chunks now; for the rest it needs the weights a while longer."""
        for chunk in chunks[:count] if weight else ():
            values = gradient[self.plan.span(chunk)]
            out = self.exchange.payloads.within(self.outbox, chunk, self.step)
            if self.model.packs_push(self.step):
                self._encoder.encode(self.view.number, chunk, values, (), out)
            else:
                out[:] = values
        self.send(self.exchange.push(self.view.number, self.step, chunks[:count], weight, HYPER))
        if chunks[count:]:
            self.after(self.rng.random() * 0.02, self._push_rest, gradient, weight, chunks[count:])
        else:
            self._next_turn()

    def _push_rest(self, gradient, weight, chunks):
        self._read_weights()
        self._push(gradient, weight, chunks, len(chunks))
