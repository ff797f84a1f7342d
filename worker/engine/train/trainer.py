"""A worker process that trains a job's `model` with the layer engine."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from pscluster.common.model.plan import Layout, Plan, Readiness
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.node import NodeConfig
from pscluster.common.optim.rules import choose_rule
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Stamp, cut
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.net import Net, Pass
from pscluster.worker.engine.graph.sharded import table_options
from pscluster.worker.engine.train.batches import Batches, Part
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.engine.train.evaluation import Tests
from pscluster.worker.engine.train.warmup import warm_up
from pscluster.worker.runtime.flat_optimizer import Arithmetic, HostArithmetic
from pscluster.worker.runtime.local_shard import Solo
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.local_sgd import FlatPeriods

if TYPE_CHECKING:
    from pscluster.worker.engine.train.gpu_transfer import CudaMirror
    from pscluster.worker.engine.train.graph_steps import Bursts

POLL_SECONDS = 1e-4

Passes = Iterator[tuple[Part, Pass]]


class Ahead(NamedTuple):
    """The next step, begun on the tensors that have come while the rest are still on their way."""

    stamp: Stamp
    begun: Pass
    passes: Passes


class Trainer:
    def __init__(self, session: Session, config: NodeConfig, welcome: m.Welcome, spec: JobSpec) -> None:
        assert spec.data is not None
        self._session, self._spec = session, spec
        checked = msgspec.json.decode(welcome.data, type=DataInfo) if welcome.data else None
        info, self._graph, self._model = declare(spec, checked)
        sets = open_sets(spec.data, info)
        train = sets.pop(TRAIN)
        self._layout = Layout(self._model.tensors)
        self._options = spec.optimizer.options()
        self._rule = choose_rule(spec.optimizer.type, self._options)
        self._device = device = open_device(config.device, config.threads)
        settings = self._graph, device, spec.train.seed, spec.train.precision or "fp32"
        self._table_net = None
        if self._model.tables:
            from pscluster.worker.engine.execute.table_net import TableNet

            self._table_net = TableNet(*settings)
        self._net = self._table_net or Net(*settings)
        self._batches = Batches(session.me, self._net, train, spec.train, self._model)
        self._tests = Tests(self._net, sets, spec.train, self._model)
        self._views: dict[int, tuple[Any, list[Any]]] = {}
        local = spec.sync.mode == "local"  # There shares count steps, which no trial pass has a cost for.
        size = min(welcome.share, len(train), spec.train.micro_batch or len(train))
        timings = (
            warm_up(
                self._net,
                self._batches,
                size,
                trial=welcome.trial and not local,
                accumulate=size < min(welcome.share, len(train)),
            )
            if self._model.steps
            else ()
        )
        self._mirror: CudaMirror | None = None
        self._bursts: Bursts | None = None
        self._ahead: Ahead | None = None
        if device.name == "cpu":
            self._arithmetic: Callable[[], Arithmetic] = HostArithmetic
        else:
            from pscluster.worker.engine.cuda.update import CudaArithmetic
            from pscluster.worker.engine.train import gpu_transfer

            self._mirror = gpu_transfer.CudaMirror(
                device, self._layout, self._go_ahead, coded=spec.sync.codec != "none"
            )
            self._arithmetic = functools.partial(CudaArithmetic, device)
        self._periods = (
            FlatPeriods(self._model, spec.sync, spec.optimizer, self._arithmetic()) if local else None
        )
        session.join(
            m.Ready(self._model, len(train), timings), self._initial, mirror=self._mirror, holder=self._hold
        )
        if self._table_net:
            self._table_net.read = lambda keys: session.tables.read(keys)

    def run(self) -> None:
        while True:
            turn = self._session.next_turn()
            if self._ahead and self._ahead.stamp != (turn.step, turn.view.number):
                self._ahead.begun.drop()
                self._ahead = None
            mirror = None if turn.view.solo else self._mirror
            if mirror:
                mirror.await_weights()
                if self._bursts:
                    self._let_go()
            weights, gradient = (mirror.weights, mirror.gradient) if mirror else (turn.weights, turn.gradient)
            due, ended = self._tests.due(turn.step, turn.batch), turn.step == self._model.steps
            if due or ended:
                self._evaluate(turn, due, self._split(weights))
            if ended:
                continue
            if self._periods:
                self._train_period(turn, self._periods, weights, gradient)
            elif self._bursts and turn.view.solo and not turn.skipped:
                stop = self._tests.next_due(turn.step)
                self._bursts.run(turn, stop, self._split(weights), self._split(gradient), self._hyper)
            else:
                self._train(turn, weights, gradient)

    def _initial(self) -> Floats:
        flat = np.zeros(self._layout.size, np.float32)
        values = self._graph.initial_values(self._spec.train.seed)
        for target, value in zip(self._layout.split(flat), values, strict=True):
            target[...] = value
        return flat

    def _hold(self, member_id: str, model: Model, plan: Plan) -> Solo:
        self._let_go()
        solo = Solo(member_id, model, plan, self._arithmetic())
        if self._mirror and not model.tables:  # Rows go through the host at every step.
            from pscluster.worker.engine.train.graph_steps import Bursts

            self._bursts = Bursts(self._session, self._net, self._batches, model, solo)
        return solo

    def _let_go(self) -> None:
        """Of the arrays that the steps so far have used, which may be a lone worker's whole version."""
        self._bursts = None
        self._views.clear()
        self._net.forget()

    def _split(self, flat: Any) -> list[Any]:
        if id(flat) not in self._views:
            self._views[id(flat)] = flat, self._layout.split(flat)
        return self._views[id(flat)][1]

    def _hyper(self, step: int) -> Hyper:
        rate = learning_rate(self._spec.optimizer, step, self._model.steps)
        return (self._rule.pack({**self._options, "lr": rate}),)

    def _push(self, turn: Turn, chunks: Sequence[int], weight: float, hyper: Hyper) -> None:
        if self._mirror:
            self._mirror.send(self._session, turn, chunks, weight, hyper)
        else:
            self._session.push(turn, chunks, weight, hyper)

    def _sit_out(self, turn: Turn, hyper: Hyper) -> None:
        self._session.push(turn, self._session.plan.chunks, 0, hyper)
        self._session.finish(turn, 0, None, hyper)

    def _passes(self, turn: Turn, pieces: Sequence[Piece], weights: Any, gradient: Any) -> Passes:
        """After a piece's last pass, `gradient` holds its mean."""
        params, grads, pushes = (
            self._split(weights),
            self._split(gradient),
            not (turn.view.solo or self._periods),
        )
        for part in self._batches.parts(turn, pieces):
            options = {"accumulate": not part.first, "split": pushes and part.last}
            yield part, self._net.begin(params, grads, part.samples, part.position, tail=None, **options)

    def _finish(self, turn: Turn, hyper: Hyper) -> None:
        totals = self._net.take_totals()
        if self._mirror:
            self._mirror.drain()
        loss = totals["loss"] / (totals.get("loss count") or totals["samples"])
        self._session.finish(turn, int(totals["samples"]), loss, hyper)

    def _train(self, turn: Turn, weights: Any, gradient: Any) -> None:
        hyper, pieces = self._hyper(turn.step), self._batches.work.of(turn)
        if not pieces or turn.skipped:
            return self._sit_out(turn, hyper)
        readiness, weight = Readiness(self._session.plan), self._batches.weight(turn.view, pieces[0])

        def ready(tensors: Sequence[int]) -> None:
            if chunks := [chunk for tensor in tensors for chunk in readiness.finish(tensor)]:
                self._push(turn, chunks, weight, hyper)

        ahead, self._ahead = self._ahead, None
        for part, own in ahead.passes if ahead else self._passes(turn, pieces, weights, gradient):
            own.finish(ready if part.last and not turn.view.solo else None)
        if self._table_net:
            options = table_options(
                self._table_net.tables, self._spec.optimizer, turn.step, self._model.steps
            )
            self._session.tables.push(turn.view, turn.step, weight, self._table_net.gradient(options))
        overlaps = self._mirror is not None and not self._table_net and len(own.program.segments) > 1
        end = self._device.mark() if overlaps else None
        while end and not end.done:  # Early replies cross the bus while backward goes on.
            self._session.absorb()
            time.sleep(POLL_SECONDS)
        self._finish(turn, hyper)
        if overlaps and self._model.sync.mode == "sync":
            self._look_ahead(turn._replace(step=turn.step + 1, batch=turn.step + 1), weights, gradient)

    def _look_ahead(self, turn: Turn, weights: Any, gradient: Any) -> None:
        if turn.step == self._model.steps or turn.skipped or self._tests.due(turn.step, turn.batch):
            return
        passes = self._passes(turn, self._batches.work.of(turn), weights, gradient)
        if first := next(passes, None):
            self._ahead = Ahead(
                Stamp(turn.step, turn.view.number), first[1], itertools.chain([first], passes)
            )
            self._go_ahead()

    def _go_ahead(self) -> None:
        if self._ahead and self._mirror:
            self._ahead.begun.run_forward(functools.partial(self._mirror.has, self._ahead.stamp))

    def _train_period(self, turn: Turn, periods: FlatPeriods, weights: Any, gradient: Any) -> None:
        pieces = self._batches.work.of(turn)
        periods.start(turn, weights)
        if not pieces or turn.skipped:
            return self._sit_out(turn, periods.hyper)
        for part, own in self._passes(turn, pieces, periods.weights, periods.gradient):
            own.finish()
            if part.last:
                periods.step(self._hyper(part.piece.batch))
                if not self._session.goes_on(turn, part.piece.batch):
                    self._net.take_totals()
                    return None
        periods.end(gradient)
        weight = periods.say(sum(self._batches.weight(turn.view, piece) for piece in pieces))
        self._push(turn, self._session.plan.chunks, weight, periods.hyper)
        self._finish(turn, periods.hyper)

    def _evaluate(self, turn: Turn, phases: Sequence[str], params: list[Any]) -> None:
        """Each worker takes its share of a test. Before the end, one async group takes it all."""
        self._session.begin("evaluating")
        me, final = self._session.me.id, turn.step == self._model.steps
        team = self._batches.sharing_data(turn.view.workers if final else turn.view.group(me))
        share = next(seat.share for seat in team if seat.member.id == me)
        batch = turn.step if final else turn.batch
        self._session.evaluated(
            turn, self._tests.run(phases, batch, params, share, functools.partial(cut, team, me))
        )
        self._session.begin("computing")
