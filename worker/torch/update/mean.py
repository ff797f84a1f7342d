"""Steps in which the servers only average, and every worker runs the script's own optimiser on the mean.

Behind the gradient travel some notes, which are averaged like it: for each parameter and float buffer a 1 if
it has a gradient or has changed, then for each parameter how far the script has moved its norm, and last a 1
if the worker knows that. One that has just loaded its state does not.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.view import Stamp
from pscluster.worker.runtime.buffers import HostMemory
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.gradients import Grads
from pscluster.worker.torch.state.measures import Norms
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.overlap import Overlap
from pscluster.worker.torch.update.pull import Receiver
from pscluster.worker.torch.update.push import LEAST_WEIGHT, Push, Pusher, Terms
from pscluster.worker.torch.update.transfer import copy_by_kind

EDIT_TOLERANCE = 0.02
"""How far two workers' edits of a parameter may differ, as a part of the edit."""


class _Sent(NamedTuple):
    """What this worker has pushed, until the mean of that step comes."""

    turn: Turn
    update: Update
    brief: bytes
    compares_buffers: bool
    edits: Floats
    norms: Floats


class MeanPusher(Pusher):
    """Nothing of the model changes until the whole mean is here, so a view change finds it at a version."""

    def __init__(
        self,
        session: Session,
        training: Training,
        receiver: Receiver,
        agreement: Agreement,
        *,
        overlap: Overlap,
    ) -> None:
        super().__init__(session, training, receiver, agreement, overlap=overlap)
        self._update, self._figures = Update(), training.figures
        self._settled: Tensor | None = None
        """The parameters' norms as the last update left them, if there was one since the state was loaded."""
        self._measured = torch.empty(0)
        """What the notes are made of. It is on the host once the lane has finished."""
        self._memory: HostMemory | None = None
        self._unpacked: tuple[Tensor | None, list[Tensor]] = None, []
        """The flat array on the GPU into which a packed mean goes, and each tensor's place in it."""
        self._brief, self._norms = b"", Norms(self._layout.params)
        self._exact: list[Tensor] = []
        self._sent: _Sent | None = None

    @property
    def can_take_back(self) -> bool:
        return True

    def send(self, weight: float, update: Update, last_check: Callable[[], None]) -> Hyper:
        if update.closure:
            raise InputError(
                "a closure would compute on this worker's samples alone; train with cluster.workers=1, or "
                "set sync.mode to local"
            )
        self._update = update
        return super().send(weight, update, last_check)

    def load(self, turn: Turn) -> None:
        sent, self._sent = self._sent, None
        landed = self._puller.close_landing(Stamp(turn.step, turn.view.number))
        if sent and turn.handover.how == "stepped":
            self._apply(turn, sent, landed)

    def note_restore(self) -> None:
        self._settled = None

    def _open(self, turn: Turn, outer: Hyper | None = None) -> Push:
        if self._memory is not self._puller.memory:
            self._memory, self._outlets = self._puller.memory, {}
            self._puller.use(self._layout)
        return super()._open(turn, outer)

    def _options(self) -> Hyper:
        return ((),)

    def _describe(self, push: Push, terms: Terms, kept_buffers: bool) -> None:
        """It queues all work for the device, which stands idle from the lane's end until the update."""
        now, changed, self._exact = self._norms(), self._buffers.changed(), self._layout.exact_targets()
        edits = torch.zeros_like(now) if self._settled is None else now - self._settled
        measured = [edits, now, *([] if changed is None else [changed.to(now)])]
        self._measured = torch.cat(measured).to("cpu", non_blocking=True)
        self._brief = self._state.brief(self._agreement.record(push.turn) or {})
        self._layout.write_state(push.turn.gradient, self._brief)
        self._lane.precede_compute()
        self._buffers.restore()
        self._lane.follow_compute()

    def _expect_again(self, turn: Turn) -> None:
        """Does nothing, since no reply has touched the model."""

    def _finish_buffers(self, push: Push, keep_old: bool) -> None:
        layout, flat, count = self._layout, push.turn.gradient, len(self._layout.params)
        measured = self._measured.numpy()
        edits, now = np.nan_to_num(measured[: 2 * count], posinf=0, neginf=0).reshape(2, count)
        changed, self.has_seen_edits = measured[2 * count :], self.has_seen_edits or bool(edits.any())
        if push.turn.skipped:  # This push must be finite.
            for number in np.flatnonzero(keep_old | ~np.isfinite(changed)):
                self._transfer.views(flat)[count + number].zero_()
                changed[number] = 0
        flat[layout.exact_span] = layout.staged
        notes, flat[layout.notes_span][-1] = flat[layout.notes_span][:-1], self._settled is not None
        notes[:count], notes[count:-count], notes[-count:] = 1, changed != 0, edits
        notes[push.absent] = 0
        weight, chief = self._settle_terms(push).weight, push.turn.view.workers[0].member
        self._figures.write(flat[layout.figures_span], weight, is_chief=chief.id == self._session.me.id)
        counted = not keep_old and weight > LEAST_WEIGHT
        self._sent = _Sent(push.turn, self._update, self._brief, counted, edits, now)

    def _apply(self, turn: Turn, sent: _Sent, landed: set[int]) -> None:
        layout, state, mean = self._layout, self._state, turn.weights
        notes, knowing = mean[layout.notes_span][:-1], mean[layout.notes_span][-1]
        count, skipped = len(layout.params), sent.turn.skipped
        self._agreement.check(turn, state.check_agrees(sent.brief, layout.read_state(mean), sent.turn.step))
        if self._settled is not None and knowing > 1e-6:
            self._check_edits(sent, notes[-count:] / knowing)
        if sent.compares_buffers and not skipped:
            self._buffers.check_agree(sent.turn.gradient, mean, floats=True)
        self._figures.read(mean[layout.figures_span])
        if layout.exact and (not skipped or state.scaler):
            layout.load_exact(mean, self._exact)
        self._take_mean(mean, np.flatnonzero(notes[:-count]).tolist(), landed)
        self._buffers.forget()
        if state.unscaled() and state.scaler:
            state.scaler._per_optimizer_states.clear()
        if skipped:
            state.update_scaler(overflow=True)
        else:
            state.step_optimizer(bool(notes[:count].any()), state.clip_norm, sent.update, scaled=False)
        state.advance(sent.update)
        self._settled = self._norms()
        self._lane.follow_compute()

    def _take_mean(self, mean: Floats, present: list[int], landed: Collection[int]) -> None:
        """Makes the mean the `.grad` of the parameters that are `present`, and the value of such buffers."""
        grads, buffers = self._rooms(present)
        lacking = {index: real(grad) for index, grad in grads.items() if index not in landed}
        packed, flat = self._puller.packed_mean, self._puller.flat_gradient
        if self._unpacked[0] is not flat:
            self._unpacked = flat, self._layout.views(flat) if packed else []
        if packed and packed.unpack(mean, flat):
            copy_by_kind(list(lacking.values()), [self._unpacked[1][index] for index in lacking])
            if outlet := self._outlets.get(True):
                outlet.written.update(self._layout.optimized)
            lacking = {}
        self._transfer.from_host(lacking | buffers, mean)
        self._transfer.unload()
        self._give(grads)

    def _rooms(self, present: list[int]) -> tuple[Grads, dict[int, Tensor]]:
        count = len(self._layout.params)
        grads = {index: self._room_for_gradient(index) for index in present if index < count}
        changed = present[len(grads) :]
        return grads, {i: own.data for i, own in zip(changed, self._layout.live(changed), strict=True)}

    def _give(self, grads: Grads) -> None:
        for index, param in enumerate(self._layout.params):
            grad = grads.get(index)
            is_sparse = grad is not None and self._gradients.stays_sparse(index)
            param.grad = grad.to_sparse(1) if grad is not None and is_sparse else grad

    def _room_for_gradient(self, index: int) -> Tensor:
        param = self._layout.params[index]
        return grad if (grad := param.grad) is not None and not grad.is_sparse else torch.empty_like(param)

    def _check_edits(self, sent: _Sent, mean: Floats) -> None:
        if not (mean.any() or sent.edits.any()):
            return
        allowed = EDIT_TOLERANCE * np.maximum(np.abs(mean), np.abs(sent.edits)) + 1e-6 * sent.norms
        for index in np.flatnonzero(np.abs(sent.edits - mean) > allowed):
            if (
                self._layout.params[index].dtype in (torch.float16, torch.bfloat16)
                and self._agreement.devices_differ
            ):
                continue  # Their norms are rounded too coarsely to compare.
            raise InputError(
                f"{self._layout.specs[index].name} was changed outside job.step(), and not in the same way "
                "on every worker. Make the edit on all of them, and let it not depend on the samples of a "
                "pass"
            )
