"""Copies a mean's large tensors to the GPU as they arrive, while the last gradients are still leaving."""

from collections.abc import Sequence

import torch

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats
from pscluster.common.protocol.view import Stamp
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.gradients import Grads
from pscluster.worker.torch.state.layout import copy_all
from pscluster.worker.torch.update.streams import Lane
from pscluster.worker.torch.update.transfer import Transfer

LANDING_VALUES = 1 << 22
"""Copies wait until so many values are ready, since each call to CUDA costs as much as a few megabytes."""


class Landing:
    """Belongs to one step. It writes only to `.grad`, so a view change still finds the model at a version.

    The pusher calls `allow` once it can no longer need `.grad`, and `close` before anything else uses that.
    """

    def __init__(self, stamp: Stamp, plan: Plan, transfer: Transfer, lane: Lane) -> None:
        """Work that reads `.grad` must have been queued by now, apart from the copies to the host."""
        self._stamp, self._plan, self._transfer, self._lane = stamp, plan, transfer, lane
        self._lacking = [len(chunks) for chunks in plan.chunks_of]
        self._ready: list[int] = []
        self._ready_values = 0
        self._mean: Floats | None = None
        self._grads: Grads = {}
        self._landed: set[int] = set()
        lane.follow_compute()

    def allow(self, params: Sequence[torch.Tensor]) -> None:
        found = ((index, params[index].grad) for index in self._transfer.undocked if index < len(params))
        self._grads = {index: grad for index, grad in found if grad is not None and not grad.is_sparse}

    def arrived(self, stamp: Stamp, chunks: Sequence[int], mean: Floats) -> None:
        if stamp != self._stamp:
            return
        self._mean = mean
        for index, *_ in (segment for chunk in chunks for segment in self._plan.segments[chunk]):
            self._lacking[index] -= 1
            if not self._lacking[index]:
                self._ready.append(index)
                self._ready_values += self._plan.tensors[index].size
        if self._ready_values >= LANDING_VALUES:
            self.land()

    def land(self) -> None:
        if not self._grads or self._mean is None:
            return
        ready = [index for index in self._ready if index in self._grads]
        views = self._transfer.views(self._mean)
        with self._lane.copying():
            copy_all([real(self._grads[i]) for i in ready], [views[i] for i in ready], wait=False)
        self._landed.update(ready)
        self._ready, self._ready_values = [], 0

    def close(self, stamp: Stamp) -> set[int]:
        """Returns the parameters whose `.grad` has the mean that has this stamp."""
        self._lane.precede_compute()
        return self._landed if stamp == self._stamp else set()
