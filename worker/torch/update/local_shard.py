"""A worker that trains alone runs the script's own optimiser. The version is the model and that optimiser."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pscluster.common.errors import JobFailed
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.view import Stamp
from pscluster.worker.runtime.local_shard import Holder
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.torch.state.gradients import Gradients
from pscluster.worker.torch.state.layout import ModelLayout, copy_all
from pscluster.worker.torch.state.loop_state import LoopState
from pscluster.worker.torch.update.async_scalars import AsyncScalars
from pscluster.worker.torch.update.nan_check import NanCheck
from pscluster.worker.torch.update.site import Closure, UpdateSite

SCALE_CHECK_STEPS = 16
LEAST_SCALE = 2.0**-30
"""No sound gradient overflows at this scale."""

Export = tuple[Sequence[Floats], Sequence[int]]


class TorchShard(Holder, UpdateSite):
    """To the coordinator it is the job's only server, and to the learner the place where the update runs.

    On a GPU no step waits for the device. So without a scaler, a gradient that is not finite is noticed only
    after its update. That fails the worker, and nothing that was computed from it is ever saved.
    """

    restores_skipped_steps = False

    def __init__(
        self,
        member_id: str,
        model: Model,
        plan: Plan,
        layout: ModelLayout,
        state: LoopState,
        gradients: Gradients,
        saves: bool,
    ) -> None:
        """Under plain `python`, nobody `saves` the model."""
        super().__init__(member_id, plan)
        self._layout, self._optimizer, self._state, self._gradients = (
            layout,
            state.optimizer,
            state,
            gradients,
        )
        self._clip_norm, self._saves = model.clip_norm, saves
        self._params = [layout.params[index] for index in layout.optimized]
        self._all_buffers = range(layout.buffers.start, layout.exact.stop)
        self._can_skip = layout.device.type == "cpu" and not state.scaler
        """Whether each gradient is checked before its update, which on a GPU would make every step wait."""
        self._grads: list[Tensor] = []
        self._closure: Closure | None = None
        self._old_buffers: list[Tensor] = []
        self._old_groups: list[dict[str, Any]] = []
        """The buffers and the optimiser's options as the last step left them."""
        self._one = torch.ones((), device=layout.device)
        self._scalars = AsyncScalars(layout.device)
        self._nan_check: NanCheck | None = None
        self._arriving: tuple[Floats, list[int]] | None = None
        self._kept: tuple[Stamp | None, Export] | None = None
        """A copy of the version, so that what a script does to its model after the loop is not saved."""

    def send(self, weight: float, closure: Closure | None) -> Hyper:
        """Only completes the gradient. The session applies it when the turn is finished."""
        if not weight:
            self._gradients.clear()
        self._grads = list(self._gradients.complete(self._layout.optimized, weight).values())
        self._closure = closure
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
            if self._can_skip:
                copy_all(self._layout.live(self._all_buffers), self._old_buffers)
            for group, old in zip(self._optimizer.inner.param_groups, self._old_groups, strict=False):
                group.update(old)
        self.check_finite()
        if self._saves:
            self._kept = self.stamp, self._export(True)

    def _settled(self) -> None:
        self._old_groups, self._kept = [dict(group) for group in self._optimizer.inner.param_groups], None

    def _apply(self, hyper: Hyper, absent: Collection[int]) -> bool:
        assert self.stamp is not None
        scaler, skipped = self._state.scaler, len(absent) == len(self._layout.specs)
        grads, self._grads = [] if skipped else self._grads, []
        if grads and self._can_skip and not self._finite(grads):
            return self._refuse()
        if skipped:
            self._state.update_scaler(overflow=True)
        else:
            self._state.step_optimizer(bool(grads), self._clip_norm, self._closure)
        if scaler and not self.stamp.step % SCALE_CHECK_STEPS and scaler.get_scale() < LEAST_SCALE:
            raise JobFailed(
                f"by step {self.stamp.step}, the gradient is not finite at any scale; lower the rate"
            )
        if self._can_skip:
            buffers = self._layout.live(self._all_buffers)
            copy_all(*((buffers, self._old_buffers) if skipped else (self._old_buffers, buffers)))
        if self._nan_check:
            self._nan_check.applied(self.stamp.step)
        self._state.advance_to(self.stamp.step + 1)
        self._settled()
        return True

    def _finite(self, grads: list[Tensor]) -> bool:
        found = torch.zeros_like(self._one)
        with torch.no_grad():
            dense = [grad._values() if grad.is_sparse else grad for grad in grads]
            torch._amp_foreach_non_finite_check_and_unscale_(dense, found, self._one)
        return not found

    def _refuse(self) -> bool:
        """Takes back what the pass has changed."""
        copy_all(self._layout.live(self._all_buffers), self._old_buffers)
        return False

    def _load(self, chunk: int, counts: tuple[int, ...], arrays: list[Floats]) -> None:
        layout = self._layout
        if self._arriving is None or len(self._lacking) + 1 == len(self._plan.chunks):
            rows = np.zeros((1 + len(self._optimizer.rule.state), self._plan.size), np.float32)
            self._arriving = rows, [0] * len(layout.specs)
        rows, updates = self._arriving
        for row, array in zip(rows, arrays, strict=False):
            row[self._plan.span(chunk)] = array
        for segment, count in zip(self._plan.segments[chunk], counts, strict=True):
            updates[segment.tensor] = count
        if not self._lacking:
            self._arriving = None
            layout.unpack(rows[0])
            step = self._target.step if self._target else 0
            self._state.load(layout.read_state(rows[0]), step)
            self._optimizer.import_state(layout, list(rows[1:]), updates)
            self._settled()
            if self._can_skip:
                self._old_buffers = [buffer.detach().clone() for buffer in layout.live(self._all_buffers)]
            elif not self._state.scaler:
                self._nan_check = NanCheck(self._params, self._scalars, step)

    def _export(self, with_state: bool) -> Export:
        if self._kept and self._kept[0] == self.stamp:
            rows, counts = self._kept[1]
            return rows if with_state else rows[:1], counts
        self.check_finite()
        state = list(np.zeros((len(self._optimizer.rule.state) * with_state, self._plan.size), np.float32))
        counts = self._optimizer.export_state(self._layout, state)
        return [self._layout.pack(self._state.dump()), *state], counts
