"""A worker that trains alone runs the script's own optimiser. The version is the model and that optimiser."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.view import Stamp
from pscluster.worker.runtime.local_shard import Holder
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.torch.state.async_scalars import AsyncScalars
from pscluster.worker.torch.state.layout import ModelLayout
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.nan_check import NanCheck, are_finite, check_scale
from pscluster.worker.torch.update.site import UpdateSite

Export = tuple[Sequence[Floats], Sequence[int]]


class TorchShard(Holder, UpdateSite):
    """To the coordinator it is the job's only server, and to the learner the place where the update runs.

    On a GPU no step waits for the device. So without a scaler, a gradient that is not finite is noticed only
    after its update. That fails the worker, and nothing that was computed from it is ever saved.
    """

    restores_skipped_steps = False

    def __init__(self, member_id: str, model: Model, plan: Plan, training: Training, saves: bool) -> None:
        """Under plain `python`, nobody `saves` the model."""
        super().__init__(member_id, plan)
        self._training, self._saves = training, saves
        self._grads: list[Tensor] = []
        self._update = Update()
        self._old_groups: list[dict[str, Any]] = []
        """The optimiser's options as the last step left them."""
        self._scalars = AsyncScalars(training.layout.device)
        self._nan_check: NanCheck | None = None
        self._checked: ModelLayout | None = None
        """The layout whose parameters `_nan_check` looks at."""
        self._arriving: tuple[Floats, list[int]] | None = None
        self._kept: tuple[Stamp | None, Export] | None = None
        """A copy of the version, so that what a script does to its model after the loop is not saved."""

    @property
    def can_take_back(self) -> bool:
        """Each gradient is then checked before its update, which on a GPU would make every step wait."""
        return self._training.layout.device.type == "cpu" and not self._training.state.scaler

    def send(self, weight: float, update: Update, last_check: Callable[[], None]) -> Hyper:
        """Only completes the gradient. The session applies it when the turn is finished."""
        assert self.stamp is not None
        layout, gradients = self._training.layout, self._training.gradients
        last_check()
        self._grads, self._update = list(gradients.complete_all(weight).values()), update
        if self._checked is not layout and not (self.can_take_back or self._training.state.scaler):
            self.check_finite()
            self._checked, self._nan_check = layout, NanCheck(layout.params, self._scalars, self.stamp.step)
        return ()

    def read_loss(self, loss: Tensor) -> Loss:
        return self._scalars.of(loss) if loss.is_cuda else float(loss)

    def check_finite(self) -> None:
        if self._nan_check:
            self._nan_check.check()

    def leave_loop(self, *, raised_in_pass: bool) -> None:
        if self._nan_check and self._nan_check.failed:
            return
        if raised_in_pass:  # The pass will be done again. A GPU keeps no copy of its buffers to go back to.
            self._training.buffers.restore()
            for group, old in zip(self._training.state.optimizer.groups, self._old_groups, strict=False):
                group.update(old)
        self.check_finite()
        if self._saves and not self._training.on_workers:
            self._kept = self.stamp, self._export(True)

    def _settled(self) -> None:
        if not self._training.on_workers:
            self._old_groups, self._kept = (
                [dict(group) for group in self._training.state.optimizer.groups],
                None,
            )

    def _clip_norm(self) -> float | None:
        return self._training.state.clip_norm

    def _apply(self, hyper: Hyper, absent: Collection[int]) -> bool:
        assert self.stamp is not None
        state, buffers = self._training.state, self._training.buffers
        skipped = len(absent) >= len(self._plan.tensors)
        grads, self._grads = [] if skipped else self._grads, []
        if grads and self.can_take_back and not are_finite(grads):
            return self._refuse()
        if skipped:
            state.update_scaler(overflow=True)
        else:
            state.step_optimizer(bool(grads), self._clip_norm(), self._update)
        check_scale(state)
        if skipped and self.can_take_back:
            buffers.restore()
        buffers.forget()
        if self._nan_check:
            self._nan_check.applied(self.stamp.step)
        state.advance(self._update)
        self._settled()
        return True

    def _refuse(self) -> bool:
        """Takes back what the pass has changed."""
        self._training.buffers.restore()
        return False

    def _load(self, chunk: int, counts: tuple[int, ...], arrays: list[Floats]) -> None:
        layout, state = self._training.layout, self._training.state
        if self._arriving is None or len(self._lacking) + 1 == len(self._plan.chunks):
            rows = np.zeros((1 + len(state.optimizer.rule.state), self._plan.size), np.float32)
            self._arriving = rows, [0] * len(layout.specs)
        rows, updates = self._arriving
        for row, array in zip(rows, arrays, strict=False):
            row[self._plan.span(chunk)] = array
        for segment, count in zip(self._plan.segments[chunk], counts, strict=True):
            updates[segment.tensor] = count
        if not self._lacking:
            self._arriving = self._checked = self._nan_check = None
            layout.unpack(rows[0])
            state.load(layout.read_state(rows[0]), self._target.step if self._target else 0)
            views = [layout.views(row) for row in rows[1:]]
            state.optimizer.import_state(
                {layout.params[i]: (updates[i], [own[i] for own in views]) for i in layout.optimized}
            )
            self._settled()

    def _export(self, with_state: bool) -> Export:
        if self._kept and self._kept[0] == self.stamp:
            rows, counts = self._kept[1]
            return rows if with_state else rows[:1], counts
        self.check_finite()
        layout, state = self._training.layout, self._training.state
        rows = list(np.zeros((len(state.optimizer.rule.state) * with_state, self._plan.size), np.float32))
        counts = state.optimizer.export_state(layout, rows)
        return [layout.pack(state.dump()), *rows], counts
