"""A PyTorch model in local mode: the script's own optimiser steps, and each period's change is pushed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.loop.learner import TorchLearner
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.pull import Puller
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.local_sgd import Periods
from pscluster.worker.training.loop import Contribution

if TYPE_CHECKING:
    from pscluster.worker.torch.tables import ModelTables


class LocalTorchLearner(TorchLearner):
    """Within a period, the model has this worker's own values. A script may also edit them there."""

    computes_skipped_steps = False
    receiver: Puller

    def __init__(
        self,
        participant: Participant,
        training: Training,
        agreement: Agreement,
        tables: "ModelTables | None",
        *,
        overlap: bool | None,
    ) -> None:
        super().__init__(participant, training, agreement, tables, overlap=False)
        self._model = participant.model
        self._layout, self._state, self._gradients = training.layout, training.state, training.gradients
        plain_sgd = all(type(inner) is torch.optim.SGD for inner in self._state.optimizer.inners)
        self._periods = Periods(self._model, participant.sync, plain_sgd=plain_sgd)
        self._period_weight = 0.0
        self._stepped: set[int] = set()
        """The parameters that have had a gradient in this period."""
        self._edit_counts: list[int] = []
        """PyTorch's count of in-place edits for each parameter, at the period's start."""

    def load(self, turn: Turn) -> None:
        super().load(turn)
        if self._periods.elastic and turn.step >= turn.view.last_step(self._model):
            self.receiver.load_parameters(turn)  # The trained model is the centre.

    def open(self, turn: Turn, pieces: Sequence[Piece]) -> None:
        super().open(turn, pieces)
        if not self._periods.begin(turn) and self._periods.elastic:
            self.receiver.load_parameters(turn)
        if self._periods.resets or turn.skipped:  # What was not finite may have reached the optimiser.
            self._state.optimizer.reset()
        self._period_weight, self._stepped = 0.0, set()
        self._edit_counts = [param._version for param in self._layout.params]

    def idle_options(self, turn: Turn) -> Hyper:
        return self._periods.hyper

    def step_locally(self, piece: Piece) -> None:
        self._period_weight += self._gradients.held_weight + self.weighing.weight
        self.watch.verdict()
        grads = self._gradients.complete_all(self.weighing.weight)
        self._stepped.update(grads)
        self._state.step_optimizer(bool(grads), self._state.clip_norm, self._update)
        self._gradients.reset()
        self._gradients.gain = 1.0  # It is not for the period's change.
        self._passes_done = 0

    def send(self, turn: Turn) -> Contribution:
        assert self._pusher is not None, "local mode always has servers"
        periods, params, base = self._periods, self._layout.params, self.receiver.version(turn)
        self._state.advance_to(self._model.after(turn.step))
        edited = {index for index, count in enumerate(self._edit_counts) if params[index]._version != count}
        moved = [
            index
            for index in self._layout.optimized
            if params[index].dtype == torch.float32
            and (
                index in self._stepped or index in edited or (periods.elastic and params[index].requires_grad)
            )
        ]
        with torch.no_grad():
            for param, start in ((params[i], base[i]) for i in moved):
                param.grad = torch.empty_like(param).copy_(start, non_blocking=True).sub_(param)
                if periods.pull:
                    param.add_(param.grad, alpha=periods.pull)
        self._pusher.send_change(turn, periods.weight_of_change(self._period_weight), periods.hyper)
        return self._contribution(turn, periods.hyper, self._period_weight)

    def catch_up(self, steps_done: int) -> None:
        """Steps the scheduler on, since no version arrives within a period."""
        self._state.advance_to(steps_done)

    @property
    def _sends_after_pass(self) -> bool:
        return False

    def _is_partial(self, turn: Turn) -> bool:
        return not self._is_whole_gradient
