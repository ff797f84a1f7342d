"""A worker process that trains a job's `model` with the layer engine."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Layout, Plan, Readiness
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.node import NodeConfig
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Stamp, cut
from pscluster.common.spec.job import JobSpec
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.net import Net, Pass
from pscluster.worker.engine.graph.sharded import table_options
from pscluster.worker.engine.train.batches import Batches, PassInput
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.engine.train.evaluation import Evaluation
from pscluster.worker.engine.train.warmup import warm_up
from pscluster.worker.runtime.flat_optimizer import Arithmetic, FlatOptimizer, HostArithmetic
from pscluster.worker.runtime.local_shard import Solo
from pscluster.worker.runtime.rounds.replica import FlatReplica
from pscluster.worker.runtime.rounds.rounds import Overlapping
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.local_sgd import FlatPeriods
from pscluster.worker.training.loop import Contribution, Learner, StepLoop
from pscluster.worker.training.step_options import StepOptions

if TYPE_CHECKING:
    from pscluster.worker.engine.train.gpu_transfer import CudaMirror
    from pscluster.worker.engine.train.graph_steps import GraphSteps

POLL_SECONDS = 1e-4

Passes = Iterator[tuple[PassInput, Pass]]


class Ahead(NamedTuple):
    """The next step, begun on the tensors that have come while the rest are still on their way."""

    stamp: Stamp
    begun: Pass
    passes: Passes


class Trainer(Learner):
    """Owns the net and its data. `run` drives the step loop, which calls back the methods of a `Learner`."""

    def __init__(self, session: Session, config: NodeConfig, welcome: m.Welcome, spec: JobSpec) -> None:
        assert spec.data is not None
        self._session, self._spec = session, spec
        checked = msgspec.json.decode(welcome.data, type=DataInfo) if welcome.data else None
        info, self._graph, self._model = declare(spec, checked)
        sets = open_sets(spec.data, info)
        train = sets.pop(TRAIN)
        self._layout = Layout(self._model.tensors)
        self._options = StepOptions(spec.optimizer, self._model.steps)
        self._device = device = open_device(config.device, config.threads)
        settings = self._graph, device, spec.train.seed, spec.train.precision or "fp32"
        self._table_net = None
        if self._model.tables:
            from pscluster.worker.engine.execute.table_net import TableNet

            self._table_net = TableNet(*settings)
        self._net = self._table_net or Net(*settings)
        self._batches = Batches(session, self._net, train, spec.train, self._model)
        self._tests = Evaluation(self._net, sets, spec.train, self._model)
        self._views: dict[int, tuple[Any, list[Any]]] = {}
        local = spec.sync.kind.has_periods  # There shares count steps, so no trial pass helps.
        share, trial = min(welcome.share, len(train)), welcome.trial and not local
        size = min(share, spec.train.micro_batch or share)
        timings: tuple[tuple[int, float], ...] = ()
        if self._model.steps:
            timings = warm_up(self._net, self._batches, size, trial=trial, accumulate=size < share)
        self._mirror: CudaMirror | None = None
        self._bursts: GraphSteps | None = None
        self._ahead: Ahead | None = None
        self._weights: Any = None
        self._gradient: Any = None
        """The turn's flat arrays on the device."""
        self._pushes = False
        """Whether chunks go to the servers as backward finishes them."""
        self._passes_left: Passes = iter(())
        self._pieces: Sequence[Piece] = ()
        if device.name == "cpu":
            self._arithmetic: Callable[[], Arithmetic] = HostArithmetic
        else:
            from pscluster.worker.engine.cuda.update import CudaArithmetic
            from pscluster.worker.engine.train import gpu_transfer

            self._mirror = gpu_transfer.CudaMirror(
                device, self._go_ahead, coded=CODECS[spec.sync.codec].packs or spec.sync.is_auto
            )
            self._arithmetic = functools.partial(CudaArithmetic, device)
        self._periods = (
            FlatPeriods(self._model, spec.sync, spec.optimizer, self._arithmetic()) if local else None
        )
        initial = functools.partial(self._graph.initial_flat, spec.train.seed)
        self._join(m.Ready(self._model, len(train), timings), initial)
        if self._table_net:
            self._table_net.read_with(lambda keys: session.tables.read(keys))

    def run(self) -> None:
        """Trains until the session raises `Ended`. At the last step, each new view repeats the test."""
        loop = StepLoop(self._session, self._model, self._batches.split, self)
        while True:
            if piece := loop.begin():
                turn = loop.advance()
                if self._bursts:
                    stop, split = self._tests.next_due(turn.step), self._split
                    self._bursts.run(
                        turn, stop, split(self._weights), split(self._gradient), self._options.at
                    )
                    loop.drop_turn()
                    continue
                overlaps = self._compute(turn, piece)
                loop.end()
                if overlaps and MODES[turn.view.sync.mode].is_lockstep:
                    self._look_ahead(turn._replace(step=turn.step + 1, batch=turn.step + 1))
            else:
                loop.drop_turn()

    def load(self, turn: Turn) -> None:
        if self._ahead and self._ahead.stamp != (turn.step, turn.view.number):
            self._ahead.begun.drop()
            self._ahead = None
        self._take_version(turn)
        if (due := self._tests.due(turn.step, turn.batch)) or turn.step == self._model.steps:
            self._evaluate(turn, due, self._split(self._weights))

    def open(self, turn: Turn, pieces: Sequence[Piece]) -> None:
        ahead, self._ahead, self._pieces = self._ahead, None, pieces
        if self._periods:
            self._periods.start(turn, self._weights)
        self._passes_left = ahead.passes if ahead else self._passes(turn, pieces)

    def idle_options(self, turn: Turn) -> Hyper:
        return self._periods.hyper if self._periods else self._options.at(turn.step)

    def step_locally(self, piece: Piece) -> None:
        assert self._periods is not None
        self._periods.step(self._options.at(piece.batch))

    def abandon_period(self) -> None:
        self._net.take_totals()

    def send(self, turn: Turn) -> Contribution:
        hyper = self.idle_options(turn)
        if self._periods:
            self._periods.end(self._gradient)
            weight = sum(self._batches.weight(turn.view, piece) for piece in self._pieces)
            self._push(turn, self._session.plan.chunks, self._periods.weight_of_change(weight), hyper)
        totals = self._net.take_totals()
        if self._mirror:
            self._mirror.drain()
        loss = totals["loss"] / (totals.get("loss count") or totals["samples"])
        return Contribution(int(totals["samples"]), loss, hyper)

    def _join(self, ready: m.Ready, initial: Callable[[], Floats]) -> None:
        overlapping = Overlapping.of(self._spec.sync, lambda: FlatReplica(self._model, self._arithmetic()))
        self._session.join(ready, initial, mirror=self._mirror, holder=self._hold, overlapping=overlapping)

    def _take_version(self, turn: Turn) -> None:
        served = not turn.is_local
        self._pushes = served and not self._periods
        self._weights, self._gradient = turn.weights, turn.gradient
        if served and self._mirror:
            self._mirror.await_weights()
            self._weights, self._gradient = self._mirror.weights, self._mirror.gradient
            if self._bursts:
                self._let_go()

    def _hold(self, member_id: str, model: Model, plan: Plan) -> Solo:
        self._let_go()
        self._weights = self._gradient = None
        solo = Solo(member_id, plan, FlatOptimizer(model, self._arithmetic()))
        if self._mirror and not model.tables:  # Rows go through the host at every step.
            from pscluster.worker.engine.train.graph_steps import GraphSteps

            self._bursts = GraphSteps(self._session, self._net, self._batches, model, solo)
        return solo

    def _let_go(self) -> None:
        """Drops all references to the arrays of earlier steps, which may be a lone worker's whole version."""
        self._bursts, self._passes_left = None, iter(())
        self._views.clear()
        self._net.forget()

    def _split(self, flat: Any) -> list[Any]:
        if id(flat) not in self._views:
            self._views[id(flat)] = flat, self._layout.split(flat)
        return self._views[id(flat)][1]

    def _push(self, turn: Turn, chunks: Sequence[int], weight: float, hyper: Hyper) -> None:
        if self._mirror:
            self._mirror.send(self._session, turn, chunks, weight, hyper)
        else:
            self._session.push(turn, chunks, weight, hyper)

    def _passes(self, turn: Turn, pieces: Sequence[Piece]) -> Passes:
        """Begins each pass when it is asked for. After a piece's last pass, the gradient holds its mean."""
        own = self._periods
        weights, gradient = (own.weights, own.gradient) if own else (self._weights, self._gradient)
        params, grads = self._split(weights), self._split(gradient)
        for part in self._batches.parts(turn, pieces):
            options = {"accumulate": not part.first, "split": self._pushes and part.last}
            yield part, self._net.begin(params, grads, part.samples, part.position, tail=None, **options)

    def _compute(self, turn: Turn, piece: Piece) -> bool:
        """Runs the piece's passes. Returns whether a GPU's copies overlap them, as the next step can."""
        hyper, weight = self._options.at(turn.step), self._batches.weight(turn.view, piece)
        readiness = Readiness(self._session.plan)

        def ready(tensors: Sequence[int]) -> None:
            if chunks := [chunk for tensor in tensors for chunk in readiness.finish(tensor)]:
                self._push(turn, chunks, weight, hyper)

        for part, own in self._passes_left:
            own.finish(ready if part.last and self._pushes else None)
            if part.last:
                break
        if self._table_net:
            options = table_options(
                self._table_net.tables, self._spec.optimizer, turn.step, self._model.steps
            )
            self._session.tables.push(turn.view, turn.step, weight, self._table_net.gradient(options))
        if not (self._mirror and self._pushes and not self._table_net and len(own.segments) > 1):
            return False
        end = self._device.mark()
        while end and not end.done:  # Early replies cross the bus while backward goes on.
            self._session.absorb()
            time.sleep(POLL_SECONDS)
        return True

    def _look_ahead(self, turn: Turn) -> None:
        if turn.step == self._model.steps or turn.skipped or self._tests.due(turn.step, turn.batch):
            return
        passes = self._passes(turn, self._batches.split.of(turn))
        if first := next(passes, None):
            self._ahead = Ahead(
                Stamp(turn.step, turn.view.number), first[1], itertools.chain([first], passes)
            )
            self._go_ahead()

    def _go_ahead(self) -> None:
        if self._ahead and self._mirror:
            self._ahead.begun.run_forward(functools.partial(self._mirror.has, self._ahead.stamp))

    def _evaluate(self, turn: Turn, phases: Sequence[str], params: list[Any]) -> None:
        """Each worker takes its share of a test. Before the end, one async group takes it all."""
        self._session.begin("evaluating")
        me, final = self._session.me.id, turn.step == self._model.steps
        group = self._batches.sharing_data(turn.view.workers if final else turn.view.group(me))
        share = next(seat.share for seat in group if seat.member.id == me)
        batch = turn.step if final else turn.batch
        self._session.evaluated(
            turn, self._tests.run(phases, batch, params, share, functools.partial(cut, group, me))
        )
        self._session.begin("computing")
