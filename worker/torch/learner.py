"""A PyTorch model as the step loop sees it: it sums the passes of a step, and hands the result over."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Model
from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.data.loader import ScriptLoader
from pscluster.worker.torch.state.gradients import Gradients
from pscluster.worker.torch.state.layout import ModelLayout
from pscluster.worker.torch.state.loop_state import LoopState
from pscluster.worker.torch.update.local_shard import TorchShard
from pscluster.worker.torch.update.pull import Puller
from pscluster.worker.torch.update.push import Pusher
from pscluster.worker.torch.update.site import Closure, UpdateSite
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.loop import Contribution, Learner

if TYPE_CHECKING:
    from pscluster.worker.torch.tables import ModelTables


class TorchLearner(Learner):
    """Owns the gradient and the losses of the present step. `Job` reports each pass to it."""

    computes_skipped_steps = True
    """A gradient scaler must lower its scale in step with the other workers', which needs a push."""

    site: UpdateSite
    """Where the present turn's update runs. There is none before the first turn."""

    def __init__(
        self,
        participant: Participant,
        layout: ModelLayout,
        state: LoopState,
        loader: ScriptLoader,
        tables: "ModelTables | None",
        *,
        overlap: bool,
    ) -> None:
        session, optimizer = participant.session, state.optimizer.inner
        self._layout, self._state, self._loader, self._tables = layout, state, loader, tables
        self._gradients = Gradients(layout, keep_sparse=isinstance(optimizer, torch.optim.SparseAdam))
        self.puller = Puller(layout, state, participant.sync)
        self._pusher: Pusher | None = None
        """It is None under plain `python`, where nothing is pushed and no loss is reported."""
        if isinstance(session, Session):
            self._pusher = Pusher(session, layout, state, self._gradients, self.puller, overlap=overlap)
        self._shard: TorchShard | None = None
        self._passes: Iterator[tuple[Piece, bool, Any]] = iter(())
        self._samples = 0
        self._losses: list[tuple[Any, float]] = []
        self._pass_samples, self._pass_weight, self._is_last = 0, 0.0, False
        self._closure: Closure | None = None

    def make_shard(self, member_id: str, model: Model, plan: Plan) -> TorchShard:
        """The session calls this if the worker comes to train alone."""
        kind = self._tables.shard_type if self._tables else TorchShard
        self._shard = kind(
            member_id, model, plan, self._layout, self._state, self._gradients, bool(self._pusher)
        )
        return self._shard

    # What the step loop calls.

    def load(self, turn: Turn) -> None:
        site = self._shard if turn.view.solo else self._pusher
        assert site is not None
        self.site = site
        self._gradients.reset()
        site.load(turn)

    def open(self, turn: Turn, pieces: Sequence[Piece]) -> None:
        self._passes, self._samples, self._losses = self._loader.read(turn, pieces), 0, []
        self._pass_weight = 0.0

    def idle_options(self, turn: Turn) -> Hyper:
        return self._state.optimizer.hyper()

    def send(self, turn: Turn) -> Contribution:
        weight = self._gradients.held_weight + self._pass_weight
        if self._tables:
            self._tables.push(turn, self._state.scaler)
        return self._contribution(turn, self.site.send(self._pass_weight, self._closure), weight)

    # What `Job` calls.

    def next_pass(self, turn: Turn) -> Any:
        """Begins the step's next micro-batch, and returns its samples."""
        part, self._is_last, batch = next(self._passes)
        self._pass_samples, self._pass_weight = len(part.positions), float(len(part.positions))
        self._gradients.clear()
        if self._sends_after_pass:
            self.site.open_last_pass(turn, self._pass_weight)
        return batch

    def weigh(self, weight: float) -> None:
        if self._sends_after_pass:
            self.site.weigh(weight)
        self._pass_weight = weight

    def end_pass(self, turn: Turn, loss: Any, weight: float | None, closure: Closure | None) -> bool:
        """Returns whether this pass was the step's last. An InputError leaves the pass open."""
        weight = self._pass_weight if weight is None else weight
        if weight:
            self._check_backward()
        if self._sends_after_pass:
            self.site.check_last_pass(turn, weight)
        if not self._is_last and self._state.unscaled():
            raise InputError("job.step() unscales the gradients; remove scaler.unscale_()")
        self._pass_weight, self._closure = weight, closure
        self._samples += self._pass_samples
        self._state.note_modes()
        if weight and loss is not None:
            self._losses.append((loss.detach() if isinstance(loss, Tensor) else float(loss), weight))
        if self._tables:
            self._tables.end_pass(weight)
        if not self._is_last:
            self._gradients.set_aside(weight)
        return self._is_last

    def catch_up(self, steps_done: int) -> None:
        """Does nothing here, since each step brings a new version, and that holds the scheduler's state."""

    @property
    def _sends_after_pass(self) -> bool:
        return self._is_last

    def _check_backward(self) -> None:
        if all(param.grad is None for param in reversed(self._layout.params)):
            raise InputError(
                "no parameter has a gradient; call loss.backward() before job.step(), with no zero_grad() "
                "between them. To leave a batch out, call job.step(weight=0)"
            )
        self._state.check_scaled()

    def _contribution(self, turn: Turn, hyper: Hyper, weight: float) -> Contribution:
        if turn.skipped:
            return Contribution(self._samples, None, hyper, range(len(self._layout.specs)), weight)
        if not (self._losses and self._pusher):
            return Contribution(self._samples, None, hyper, (), weight)
        weight = sum(part for _, part in self._losses)
        mean = self._losses[0][0]
        if len(self._losses) > 1:
            mean = sum(value * (part / weight) for value, part in self._losses)
        loss: Loss = self.site.read_loss(mean) if isinstance(mean, Tensor) else mean
        return Contribution(self._samples, loss, hyper, (), weight)
