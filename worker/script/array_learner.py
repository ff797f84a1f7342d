"""The flat arrays behind a `Client`, as the step loop sees them."""

from collections.abc import Sequence

from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.modes import MODES
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.worker.runtime.flat_optimizer import HostArithmetic
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.local_sgd import FlatPeriods
from pscluster.worker.training.loop import Contribution, Learner
from pscluster.worker.training.step_options import StepOptions


class ArrayLearner(Learner):
    """Says which arrays a step reads and fills. `Client.push` reports each filled gradient to it."""

    # `load` and `open` set these, which are flat arrays on the host.
    weights: Floats
    gradient: Floats

    def __init__(self, participant: Participant, optimizer: OptimizerSpec) -> None:
        self._session, model = participant.session, participant.model
        self._options = StepOptions(optimizer, model.steps)
        self._periods: FlatPeriods | None = None
        if MODES[model.sync.mode].has_periods:
            self._periods = FlatPeriods(model, participant.sync, optimizer, HostArithmetic())
        self._tensors = range(len(model.tensors))
        self._steps: list[tuple[int, float, float | None]] = []
        """The samples, weight and loss of each of the turn's steps so far."""
        self._absent: Sequence[int] = ()

    def note_gradient(self, samples: int, weight: float, loss: float | None, absent: Sequence[int]) -> None:
        self._steps.append((samples, weight, loss))
        self._absent = absent

    def load(self, turn: Turn) -> None:
        self.weights, self.gradient = turn.weights, turn.gradient

    def open(self, turn: Turn, pieces: Sequence[Piece]) -> None:
        self._steps = []
        if self._periods:
            self._periods.start(turn, turn.weights)
            self.weights, self.gradient = self._periods.weights, self._periods.gradient

    def idle_options(self, turn: Turn) -> Hyper:
        return self._periods.hyper if self._periods else self._options.at(turn.step)

    def step_locally(self, piece: Piece) -> None:
        assert self._periods is not None
        _, weight, _ = self._steps[-1]
        self._periods.step(self._options.at(piece.batch), self._absent if weight else self._tensors)

    def send(self, turn: Turn) -> Contribution:
        hyper, absent = self.idle_options(turn), self._absent
        samples, weight, loss = self._steps[0]
        pushed_weight = weight
        if self._periods:
            samples, weight = sum(step[0] for step in self._steps), sum(step[1] for step in self._steps)
            known = [(loss, weight) for _, weight, loss in self._steps if weight and loss is not None]
            loss = sum(own * part for own, part in known) / sum(part for _, part in known) if known else None
            absent, pushed_weight = self._periods.end(turn.gradient), self._periods.weight_of_change(weight)
        self._session.push(turn, self._session.plan.chunks, pushed_weight, hyper, absent)
        return Contribution(samples, loss, hyper, absent, weight)
