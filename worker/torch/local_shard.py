"""A worker that trains alone runs the script's own optimiser. The version is the model and that optimiser."""

from collections.abc import Callable, Collection, Sequence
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
from pscluster.worker.torch.async_scalars import Readings
from pscluster.worker.torch.layout import Inventory, copy_all
from pscluster.worker.torch.loop_state import LoopState
from pscluster.worker.torch.nan_check import Lookout
from pscluster.worker.torch.optimizer import Optimizer

SCALE_CHECK_STEPS = 16
LEAST_SCALE = 2.0**-30
"""No sound gradient overflows at this scale."""

Export = tuple[Sequence[Floats], Sequence[int]]


class Lone(Holder):
    """On a GPU no step waits for the device. So without a scaler, a gradient that is not finite is noticed
    only after its update; that fails the worker, and nothing computed from it is ever saved."""

    def __init__(
        self,
        member_id: str,
        model: Model,
        plan: Plan,
        inventory: Inventory,
        optimizer: Optimizer,
        state: LoopState,
    ) -> None:
        super().__init__(member_id, plan)
        self._inventory, self._optimizer, self._state = inventory, optimizer, state
        self._clip_norm = model.clip_norm
        self._params = [inventory.params[index] for index in inventory.optimized]
        self._all_buffers = range(inventory.buffers.start, inventory.exact.stop)
        self._can_skip = inventory.device.type == "cpu" and not state.scaler
        self.grads: list[Tensor] = []
        self.closure: Callable[[], Any] | None = None
        """What the next step applies: every `.grad` of the optimiser's, and the script's closure."""
        self._old_buffers: list[Tensor] = []
        self._old_groups: list[dict[str, Any]] = []
        self._one = torch.ones((), device=inventory.device)
        self.readings = Readings(inventory.device)
        self._lookout: Lookout | None = None
        self._arriving: tuple[Floats, list[int]] | None = None
        self._kept: tuple[Stamp | None, Export] | None = None

    @property
    def failed(self) -> bool:
        return bool(self._lookout and self._lookout.failed)

    def check(self) -> None:
        """Raises JobFailed if a gradient that was not finite has reached the model."""
        if self._lookout:
            self._lookout.check()

    def keep(self) -> None:
        """Copies the version, so that what a script does to its model after the loop is not saved."""
        self._kept = self.stamp, self._export(True)

    def take_back(self) -> None:
        """Undoes what a pass that does not become a step has changed. A GPU keeps no copy of its buffers."""
        if self._can_skip:
            copy_all(self._inventory.live(self._all_buffers), self._old_buffers)
        for group, old in zip(self._optimizer.inner.param_groups, self._old_groups, strict=False):
            group.update(old)

    def _settled(self) -> None:
        self._old_groups = [dict(group) for group in self._optimizer.inner.param_groups]

    def _apply(self, hyper: Hyper, absent: Collection[int]) -> bool:
        assert self.stamp is not None
        scaler, skipped = self._state.scaler, len(absent) == len(self._inventory.specs)
        grads, self.grads = [] if skipped else self.grads, []
        if grads and self._can_skip and not self._finite(grads):
            return self._refuse()
        if skipped:
            self._state.update_scaler(overflow=True)
        else:
            self._state.step_optimizer(bool(grads), self._clip_norm, self.closure)
        if scaler and not self.stamp.step % SCALE_CHECK_STEPS and scaler.get_scale() < LEAST_SCALE:
            raise JobFailed(
                f"by step {self.stamp.step}, the gradient is not finite at any scale; lower the rate"
            )
        if self._can_skip:
            buffers = self._inventory.live(self._all_buffers)
            copy_all(*((buffers, self._old_buffers) if skipped else (self._old_buffers, buffers)))
        if self._lookout:
            self._lookout.applied(self.stamp.step)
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
        copy_all(self._inventory.live(self._all_buffers), self._old_buffers)
        return False

    def _load(self, chunk: int, counts: tuple[int, ...], arrays: list[Floats]) -> None:
        inventory = self._inventory
        if self._arriving is None or len(self._lacking) + 1 == len(self._plan.chunks):
            rows = np.zeros((1 + len(self._optimizer.rule.state), self._plan.size), np.float32)
            self._arriving = rows, [0] * len(inventory.specs)
        rows, updates = self._arriving
        for row, array in zip(rows, arrays, strict=False):
            row[self._plan.span(chunk)] = array
        for segment, count in zip(self._plan.segments[chunk], counts, strict=True):
            updates[segment.tensor] = count
        if not self._lacking:
            self._arriving = None
            inventory.unpack(rows[0])
            step = self._target.step if self._target else 0
            self._state.load(inventory.read_state(rows[0]), step)
            self._optimizer.import_state(inventory, list(rows[1:]), updates)
            self._settled()
            if self._can_skip:
                self._old_buffers = [buffer.detach().clone() for buffer in inventory.live(self._all_buffers)]
            elif not self._state.scaler:
                self._lookout = Lookout(self._params, self.readings, step)

    def _export(self, with_state: bool) -> Export:
        if self._kept and self._kept[0] == self.stamp:
            rows, counts = self._kept[1]
            return rows if with_state else rows[:1], counts
        self.check()
        state = list(np.zeros((len(self._optimizer.rule.state) * with_state, self._plan.size), np.float32))
        counts = self._optimizer.export_state(self._inventory, state)
        return [self._inventory.pack(self._state.dump()), *state], counts
