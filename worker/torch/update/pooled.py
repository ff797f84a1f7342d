"""Steps in which the workers of a host sum their gradients on the GPU. `runtime/pool` takes the sum."""

import logging
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.pool.cuda import CudaDevice
from pscluster.worker.runtime.pool.device import Block
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.gradients import Grads
from pscluster.worker.torch.state.layout import copy_all
from pscluster.worker.torch.state.measures import CUDA_MAJOR
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.mean import MeanPusher
from pscluster.worker.torch.update.overlap import Overlap
from pscluster.worker.torch.update.pull import Receiver
from pscluster.worker.torch.update.push import Outlet, Push, Terms
from pscluster.worker.torch.update.transfer import Pairs, by_kind, copy_by_kind

log = logging.getLogger(__name__)


class TorchDevice(CudaDevice):
    """The GPU of a PyTorch model, as a pool uses it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device.index, CUDA_MAJOR)
        self._device = device

    def allocate(self, values: int) -> tuple[Block, int]:
        try:
            return super().allocate(values)
        except OSError:  # PyTorch keeps the memory that it has once used.
            torch.cuda.empty_cache()
            return super().allocate(values)

    def tensor(self, block: Block) -> Tensor:
        """Returns a tensor on the block's memory, which it does not keep alive."""
        interface = {"shape": (block.values,), "typestr": "<f4", "data": (block.address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)


def open_device(device: torch.device) -> TorchDevice | None:
    """Returns None if a model on this device cannot be in a pool."""
    try:
        return TorchDevice(device) if device.type == "cuda" else None
    except OSError as error:
        log.warning("cannot sum on the GPU (%s), so gradients go through host memory, which is slower", error)
        return None


class _Route(NamedTuple):
    """The copies that take a mean to the model."""

    copies: list[Pairs]
    grads: Grads
    is_in_place: bool
    """Whether those are the parameters' `.grad` already."""


class PooledPusher(MeanPusher):
    """In a turn that has a block, the gradient goes there. In any other, this is a plain `MeanPusher`.

    `.grad` never lies in the block itself, since a script may keep a gradient for longer than a view lasts.
    """

    def __init__(
        self,
        session: Session,
        training: Training,
        receiver: Receiver,
        agreement: Agreement,
        device: TorchDevice,
        *,
        overlap: Overlap,
    ) -> None:
        super().__init__(session, training, receiver, agreement, overlap=overlap)
        self._device = device
        self._in_block: Outlet | None = None
        self._rescued: Grads = {}
        """What a block held when it was vacated. That is the mean, if the last step turns out to count."""
        self._present: list[int] = []
        """The tensors that the last mean had. The next one will most likely have the same."""
        self._route: _Route | None = None

    def vacate(self) -> None:
        """Lets go of the block. A step may count although its view has ended, so its mean is kept."""
        if self._in_block and self._sent and self._sent.turn.view.is_one_pool:
            self._rescued, _ = self._rooms(self._layout.optimized)
            for pairs in self._out_of_block(self._rescued):
                copy_all(*pairs, wait=False)
        self._in_block = self._route = None
        self._outlets.clear()  # The pool has written to the host's outbox.

    def load(self, turn: Turn) -> None:
        super().load(turn)
        self._rescued, self._route = {}, None

    def _open(self, turn: Turn, outer: Hyper | None = None) -> Push:
        push, layout = super()._open(turn, outer), self._layout.flat
        if turn.block and self._in_block is None:
            flat, places = self._device.tensor(turn.block), zip(layout.tensors, layout.offsets, strict=True)
            views = [flat[at : at + own.size].view(own.shape) for own, at in places if own.kind == "param"]
            self._in_block = Outlet(views, set(range(len(views))))
        push.outlet = self._in_block or push.outlet
        return push

    def _send_late(self, push: Push, indices: Sequence[int]) -> None:
        """If no gradient leaves the GPUs, the push of the last chunk stands for all of them."""
        if not self._session.plan.is_tail:
            return super()._send_late(push, indices)
        grads = self._gradients.complete(indices, push.weight, self._settle_terms(push).factor)
        self._leave_out(push, [index for index in indices if index not in grads])
        for index in grads:
            push.readiness.finish(index)
        self._copy_out(push, grads)
        return self._lane.follow_compute()

    def _copy_out(self, push: Push, grads: Grads) -> None:
        if not push.turn.block:
            return super()._copy_out(push, grads)
        push.outlet.written.update(grads)
        sources = [real(grad.to_dense() if grad.is_sparse else grad) for grad in grads.values()]
        return copy_by_kind([push.outlet.views[index] for index in grads], sources)

    def _describe(self, push: Push, terms: Terms, kept_buffers: bool) -> None:
        """The GPU is still busy with backward, and will stand idle from the reply until the update begins."""
        super()._describe(push, terms, kept_buffers)
        if self._session.plan.is_tail:
            self._route = self._find_route(self._puller.memory.buffers.version(push.turn.step + 1))

    def _take_mean(self, mean: Floats, present: list[int], landed: Collection[int]) -> None:
        if not self._session.plan.is_tail:
            return super()._take_mean(mean, present, landed)
        route, self._route = self._route, None
        if route is None or present != self._present:
            self._present = present
            route = self._find_route(mean)
        for pairs in route.copies:
            copy_all(*pairs, wait=False)
        return None if route.is_in_place else self._give(route.grads)

    def _find_route(self, mean: Floats) -> _Route:
        grads, buffers = self._rooms(self._present)
        copies = self._transfer.route(buffers, mean)
        if self._rescued:
            return _Route(copies, {index: self._rescued[index] for index in grads}, is_in_place=False)
        params, is_sparse = enumerate(self._layout.params), self._gradients.stays_sparse
        is_in_place = all(param.grad is grads.get(index) and not is_sparse(index) for index, param in params)
        return _Route([*self._out_of_block(grads), *copies], grads, is_in_place)

    def _out_of_block(self, grads: Grads) -> list[Pairs]:
        assert self._in_block is not None
        views, written = self._in_block
        written.update(grads)  # Another worker may have a gradient where this one has none.
        return by_kind([real(grad) for grad in grads.values()], [views[index] for index in grads])
