"""Overlapped local steps: the script's own optimiser steps on this worker's gradient, and nothing waits."""

import bisect
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.torch.state.async_scalars import AsyncScalars
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.measures import norms
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.nan_check import check_scale
from pscluster.worker.torch.update.site import UpdateSite


def _has_finite_norm(grads: list[Tensor]) -> bool:
    return bool(norms([real(own._values() if own.is_sparse else own) for own in grads]).isfinite().all())


class TorchReplica(UpdateSite):
    """To the learner it is the place where the update runs, and to the rounds the model's own copy.

    Tensors that are not floats, such as counters, stay each worker's own.
    """

    restores_skipped_steps = False
    weights = gradient = None

    def __init__(self, training: Training) -> None:
        self._training = training
        self._grads: list[Tensor] = []
        self._update = Update()
        self._scalars = AsyncScalars(training.layout.device)

    @property
    def can_take_back(self) -> bool:
        return True

    def send(self, weight: float, update: Update, last_check: Callable[[], None]) -> Hyper:
        """Only completes the gradient. The session applies it when the turn is finished."""
        last_check()
        self._grads, self._update = list(self._training.gradients.complete_all(weight).values()), update
        return ((),)

    def read_loss(self, loss: Tensor) -> Loss:
        return self._scalars.of(loss) if loss.is_cuda else float(loss)

    # What the rounds call.

    def step(self, hyper: Hyper, absent: Collection[int]) -> bool:
        state, buffers, grads, self._grads = self._training.state, self._training.buffers, self._grads, []
        is_sound = bool(state.scaler) or not grads or _has_finite_norm(grads)
        if is_sound:
            state.step_optimizer(bool(grads), state.clip_norm, self._update)
            check_scale(state)
        if not (is_sound and grads):
            buffers.restore()
        buffers.forget()
        state.advance(self._update)
        return is_sound

    def read(self, run: slice, flat: Floats) -> None:
        for tensor, part, values in self._parts(run, flat):
            values.copy_(tensor.reshape(-1)[part])

    def write(self, run: slice, flat: Floats) -> None:
        self._edit(run, flat, Tensor.copy_)

    def add(self, run: slice, flat: Floats) -> None:
        self._edit(run, flat, lambda own, change: own.add_(change.to(own.device)))

    def coarsen(self, flat: Floats) -> None:
        for tensor, _, values in self._parts(slice(0, len(flat)), flat):
            if tensor.dtype.itemsize < values.dtype.itemsize:
                values.copy_(values.to(tensor.dtype))

    def _edit(self, run: slice, flat: Floats, edit: Callable[[Tensor, Tensor], object]) -> None:
        for tensor, part, values in self._parts(run, flat):
            ordered = tensor.contiguous()
            edit(ordered.view(-1)[part], values)
            if ordered is not tensor:
                tensor.copy_(ordered)

    def _parts(self, run: slice, flat: Floats) -> Iterator[tuple[Tensor, slice, Tensor]]:
        """Yields each float tensor that the run touches, which of its values it does, and their place."""
        layout, whole = self._training.layout, torch.from_numpy(flat)
        offsets = layout.flat.offsets[: layout.exact.start]
        indices = range(
            max(bisect.bisect_right(offsets, run.start) - 1, 0), bisect.bisect_left(offsets, run.stop)
        )
        for index, tensor in zip(indices, layout.live(indices), strict=True):
            offset = offsets[index]
            start, stop = max(run.start, offset), min(run.stop, offset + layout.specs[index].size)
            if start < stop:
                yield real(tensor.data), slice(start - offset, stop - offset), whole[start:stop]
