"""Pushes a step: copies each `.grad` to where it travels from, and names chunks as they fill."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pscluster.common.codec.gpu import GpuCodec
from pscluster.common.model.plan import Readiness
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.messages import Resend
from pscluster.common.protocol.view import Stamp
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.gradients import Grads
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.overlap import MOST_CHUNKS, Overlap, Run
from pscluster.worker.torch.update.pull import Pushed, Receiver
from pscluster.worker.torch.update.site import UpdateSite
from pscluster.worker.torch.update.streams import Lane
from pscluster.worker.torch.update.transfer import Transfer, copy_by_kind

LEAST_WEIGHT = 1e-30
"""A worker that ran the loop's body always has a weight, for the scheduler's state to go by."""


class Outlet(NamedTuple):
    """Where gradients are copied to: the host, or a flat array on the GPU that a codec or a pool reads."""

    views: list[Tensor]
    written: set[int]
    """The parameters whose place does not hold zeros."""


class Terms(NamedTuple):
    """What all pushes of one step share. It is settled when the first gradient leaves."""

    hyper: Hyper
    frozen: list[int]
    factor: float
    """What the mean over the passes is multiplied by. It undoes the scaler's scale."""
    weight: float


@dataclass
class Push:
    """One step's gradient on its way out."""

    turn: Turn
    outer: Hyper | None
    """In local mode, the servers' options. `.grad` then holds a period's change in place of a gradient."""
    codec: GpuCodec | None
    outlet: Outlet
    readiness: Readiness
    weight: float = 0.0
    """That of the step's last pass."""
    terms: Terms | None = None
    early: list[int] = field(default_factory=list)
    """The parameters whose gradients have left while backward ran."""
    held: list[int] | None = None
    """Once this is a list, chunks gather in it and are not pushed."""
    is_spoilt: bool = False
    """Whether the servers have chunks that are out of date. The step is then sent in the next view."""
    absent: list[int] = field(default_factory=list)


class Pusher(UpdateSite):
    """Sends the gradient to the servers: `open_last_pass`, then any number of early runs, then `send`.

    The last chunk goes only in `send`, so a step that raises on the way is never applied. Nor is one whose
    early runs were out of date: it asks for a new view, in which all workers push their outboxes again.
    """

    restores_skipped_steps = True

    def __init__(
        self,
        session: Session,
        training: Training,
        puller: Receiver,
        agreement: Agreement,
        *,
        overlap: Overlap,
    ) -> None:
        layout = training.layout
        self._session, self._layout, self._state = session, layout, training.state
        self._gradients, self._buffers, self._agreement = training.gradients, training.buffers, agreement
        self._puller, self._lane, self._overlap = puller, Lane(layout.device), overlap
        self._outlets: dict[bool, Outlet] = {}
        self._codec: GpuCodec | None = None
        """The codec that reads the outlet on the GPU."""
        self._push: Push | None = None
        self._guess: Terms | None = None
        """The terms as they were when backward formed its first run."""
        self._closed: Push | None = None
        self._expected: Pushed | None = None
        """These two are of the last push, in case it must be sent again."""
        overlap.use(layout)

    def load(self, turn: Turn) -> None:
        self._puller.settle(turn, self._buffers, self._agreement)

    def open_last_pass(self, turn: Turn, weight: Callable[[], float]) -> None:
        self._push, self._guess = self._open(turn), None
        if not (turn.skipped or self._push.is_spoilt) and self._overlap.suits(turn.view, self._session.me):
            on_run = functools.partial(self._send_run, self._push, weight)
            self._overlap.listen(turn, self._session.plan.values, on_run)

    def check_last_pass(self, turn: Turn) -> None:
        self._puller.audit(turn, self._session)

    def send(self, weight: float, update: Update, last_check: Callable[[], None]) -> Hyper:
        push, self._push = self._push, None
        assert push is not None
        surprise = self._overlap.stop()
        if self._guess and self._guess != self._terms_now(push, weight):
            surprise = surprise or "the weight, a rate, requires_grad or the scale changed after backward()"
        if surprise and push.early:
            push.held = []
            self._lane.precede_compute()
            push = self._open(push.turn)
        push.weight = weight
        if self._layout.on_workers:
            self._puller.open_landing(Stamp(push.turn.step + 1, push.turn.view.number))
        return self._close(push, last_check, surprise)

    def send_change(self, turn: Turn, weight: float, outer: Hyper) -> None:
        """In local mode, pushes the period's change, which the caller has put in `.grad`."""
        push = self._open(turn, outer)
        push.weight = weight
        self._close(push, lambda: None, "")

    def send_again(self, turn: Turn) -> None:
        """Pushes the last step's whole outbox once more, in a view that has asked for that."""
        push = self._closed
        assert push is not None
        push.turn, push.held, push.is_spoilt = turn, None, False
        self._expect_again(turn)
        self._push_whole(push, list(self._session.plan.chunks))

    def leave_loop(self, *, raised_in_pass: bool) -> None:
        self._push = None
        self._overlap.forget_pass()  # A later backward, as in an evaluation, must send nothing.
        self._lane.finish()

    def _open(self, turn: Turn, outer: Hyper | None = None) -> Push:
        puller = self._puller
        if not self._outlets:
            # Where workers run the optimiser, an earlier pusher may have used the same outbox.
            used = set(self._layout.optimized if self._layout.on_workers else ())
            self._outlets[False] = Outlet(self._transfer.views(turn.gradient), used)
        # A pool takes the plain gradients, and packs their sum.
        codec = puller.codec if puller.memory.payloads.packer(turn.step) and not turn.block else None
        if codec is not self._codec:
            self._codec = codec
            self._outlets.pop(True, None)
        if codec and True not in self._outlets:
            self._outlets[True] = Outlet(
                self._layout.views(puller.flat_gradient), set(self._layout.optimized)
            )
        push = Push(turn, outer, codec, self._outlets[bool(codec)], Readiness(self._session.plan))
        if self._overlap.spoilt == (turn.view.number, turn.step, turn.batch):
            push.held, push.is_spoilt = [], True
        return push

    @property
    def _transfer(self) -> Transfer:
        assert self._puller.transfer is not None
        return self._puller.transfer

    def _options(self) -> Hyper:
        return self._state.optimizer.hyper()

    def _close(self, push: Push, last_check: Callable[[], None], surprise: str) -> Hyper:
        """Pushes the rest. Returns the step's options."""
        layout, state, turn = self._layout, self._state, push.turn
        if turn.skipped:
            self._gradients.reset()
        elif not push.weight:
            self._gradients.clear()
        terms = self._settle_terms(push)
        done = {*terms.frozen, *push.early}
        self._send_late(push, [index for index in layout.optimized if index not in done])
        with self._lane.copying():
            buffers = zip(layout.buffers, layout.live(layout.buffers), strict=True)
            self._transfer.to_host(dict(buffers), turn.gradient)
            layout.stage_exact(wait=False)
        kept_buffers = turn.skipped and not state.scaler  # A scaler's overflow is routine; the pass is sound.
        self._describe(push, terms, kept_buffers)
        if edit := self._overlap.edited():
            self._lane.finish()
            push.held, push.is_spoilt, push.readiness = [], True, Readiness(self._session.plan)
            self._send_late(push, push.early)
        if self._puller.landing and not push.is_spoilt:
            self._puller.landing.allow(layout.params)
        rest = range(layout.buffers.start, len(layout.specs))
        last_chunks = [chunk for index in rest for chunk in push.readiness.finish(index)]
        last_check()
        self._lane.finish(self._take_replies)
        self._overlap.conclude(surprise or edit)
        self._finish_buffers(push, kept_buffers)
        if push.codec:
            tail = slice(layout.flat.offsets[rest.start], layout.flat.size)
            with self._lane.copying():
                self._puller.flat_gradient[tail].copy_(
                    torch.from_numpy(turn.gradient[tail]), non_blocking=True
                )
        self._closed = push
        if push.is_spoilt:
            self._session.report(Resend(turn.view.number))
            return terms.hyper
        held, push.held = push.held or [], None
        self._push_chunks(push, held)
        self._push_whole(push, last_chunks)
        return terms.hyper

    def _push_whole(self, push: Push, chunks: list[int]) -> None:
        """Pushes chunks whose values are all in the outlet."""
        if not push.codec:
            return self._push_chunks(push, chunks)
        with self._lane.copying():
            self._stage(push, chunks)
        self._lane.finish(self._take_replies)

    def _take_replies(self) -> None:
        """The first replies are on their way while later chunks are still being copied."""
        self._session.absorb()
        self._puller.land()

    def _describe(self, push: Push, terms: Terms, kept_buffers: bool) -> None:
        """Writes the loop's state as it is after this step. In sync mode that advances the scheduler."""
        state, turn, mode = self._state, push.turn, self._puller.mode
        if mode.is_lockstep or (mode.hands_out_batches and not turn.skipped):
            state.update_scaler(overflow=turn.skipped)
        if mode.is_lockstep:
            state.advance_to(turn.step + 1)
        dump = state.dump(terms.hyper if mode.is_lockstep else (), self._agreement.record(turn))
        self._layout.write_state(turn.gradient, dump)
        if mode.is_lockstep:  # With a codec, a parameter that has been frozen may still be catching up.
            still = () if self._puller.memory.payloads.codec else set(terms.frozen)
            compares = not (kept_buffers or terms.weight == LEAST_WEIGHT)
            self._expected = Pushed(Stamp(turn.step + 1, turn.view.number), still, dump, compares)
            self._puller.expect(self._expected)

    def _expect_again(self, turn: Turn) -> None:
        """Early replies may have reached the model. So it takes the turn's version, and the push's state."""
        assert self._expected is not None
        self.load(turn)
        self._state.load(self._expected.state, turn.step + 1)
        self._puller.expect(self._expected._replace(stamp=Stamp(turn.step + 1, turn.view.number)))

    def _terms_now(self, push: Push, weight: float) -> Terms:
        layout, state, frozen = self._layout, self._state, self._layout.frozen()
        if push.outer:  # One that was frozen within the period has a change all the same.
            frozen = [index for index in frozen if layout.params[index].grad is None]
        scaler = None if push.outer or state.unscaled() else state.scaler
        return Terms(
            hyper=push.outer or self._options(),
            frozen=frozen,
            factor=self._gradients.gain / (scaler.get_scale() if scaler else 1),
            weight=max(self._gradients.held_weight + weight, LEAST_WEIGHT),
        )

    def _settle_terms(self, push: Push) -> Terms:
        """The first call also pushes the chunks of frozen parameters, which go with no values."""
        if push.terms:
            return push.terms
        turn, terms = push.turn, self._terms_now(push, push.weight)
        push.terms, chunks = terms, self._leave_out(push, terms.frozen)
        if self._puller.lands_early:  # `_close` completes this.
            self._puller.expect(
                Pushed(Stamp(turn.step + 1, turn.view.number), terms.frozen, b"", compares_buffers=False)
            )
        if not push.is_spoilt:
            self._session.push(turn, chunks, 0, terms.hyper)
        return terms

    def _send_run(self, push: Push, weight: Callable[[], float], run: Run) -> bool:
        """Backward calls this. It leaves `.grad` as it is, since the script may yet read or add to that."""
        if self._guess is None:
            push.weight = weight()
            self._guess = self._terms_now(push, push.weight) if push.weight else None
        if self._guess is None or run.fingerprint is None:
            return self._guess is not None
        turn, factor = push.turn, self._settle_terms(push).factor
        self._overlap.spoilt = turn.view.number, turn.step, turn.batch
        push.early += run.grads
        self._lane.follow_compute()
        with self._lane.copying():
            size = run.fingerprint.sum().to("cpu", non_blocking=True)
            self._lane.then(functools.partial(self._hold_unless_finite, push, size), at_leisure=True)
            means = functools.partial(self._gradients.preview, weight=push.weight, factor=factor)
            self._send_all(push, run.grads, means, at_leisure=True)
        if self._puller.lands_early:
            self._take_replies()
        return True

    @staticmethod
    def _hold_unless_finite(push: Push, size: Tensor) -> None:
        """The servers would skip the whole step, but the script may yet leave its pass out."""
        if push.held is None and not math.isfinite(size):
            push.held = []

    def _send_late(self, push: Push, indices: Sequence[int]) -> None:
        """Completes these gradients in `.grad`, and sends them."""
        grads = self._gradients.complete(indices, push.weight, self._settle_terms(push).factor)
        self._lane.follow_compute()
        with self._lane.copying():
            if chunks := self._leave_out(push, [index for index in indices if index not in grads]):
                self._stage(push, chunks)
            self._send_all(push, grads, lambda own: own, at_leisure=False)

    def _send_all(
        self, push: Push, grads: Grads, means: Callable[[Grads], Grads], *, at_leisure: bool
    ) -> None:
        """Copies in batches, so that the first chunks are pushed while the others cross."""
        push.outlet.written.update(grads)
        chunks, batch = [], {}
        for left, (index, grad) in zip(range(len(grads) - 1, -1, -1), grads.items(), strict=True):
            batch[index] = grad
            chunks += push.readiness.finish(index)
            if len(chunks) >= MOST_CHUNKS or not left:
                self._copy_out(push, means(batch))
                self._stage(push, chunks, at_leisure=at_leisure)
                chunks, batch = [], {}

    def _copy_out(self, push: Push, grads: Grads) -> None:
        dense = {index: real(grad.to_dense()) for index, grad in grads.items()}
        if push.codec:
            copy_by_kind([push.outlet.views[index] for index in dense], list(dense.values()))
        else:
            self._transfer.to_host(dense, push.turn.gradient)

    def _stage(self, push: Push, chunks: list[int], *, at_leisure: bool = False) -> None:
        """Has the chunks pushed once the copies that are queued on the lane are done."""
        if push.is_spoilt or not chunks:
            return
        if push.codec:
            puller = self._puller
            push.codec.encode(
                push.turn.attempt, chunks, puller.flat_gradient, push.absent, puller.memory.packed
            )
        self._lane.then(functools.partial(self._push_chunks, push, chunks), at_leisure=at_leisure)

    def _leave_out(self, push: Push, indices: Sequence[int]) -> list[int]:
        """Marks parameters as having no gradient. Returns the chunks that this completes."""
        push.absent = [*push.absent, *indices]  # A new list: earlier pushes may still read the old one.
        for index in push.outlet.written.intersection(indices):
            push.outlet.views[index].zero_()
            push.outlet.written.remove(index)
        return [chunk for index in indices for chunk in push.readiness.finish(index)]

    def _finish_buffers(self, push: Push, keep_old: bool) -> None:
        layout, new, old = self._layout, push.turn.gradient, push.turn.weights
        new[layout.exact_span] = old[layout.exact_span] if keep_old else layout.staged
        filled = [index for index in layout.buffers if layout.specs[index].size]
        if not filled:
            return
        starts = np.array([layout.flat.offsets[index] for index in filled])
        span = slice(starts[0], layout.exact_span.start)
        if push.turn.skipped:  # This push must be finite.
            np.copyto(new[span], old[span], where=keep_old | ~np.isfinite(new[span]))
        # A mean of equal values may round, so a constant would drift unless all workers call it absent.
        changed = np.logical_or.reduceat(new[span] != old[span], starts - starts[0])
        push.absent = [*push.absent, *np.array(filled)[~changed].tolist()]

    def _push_chunks(self, push: Push, chunks: Sequence[int]) -> None:
        if push.held is not None:
            return push.held.extend(chunks)
        terms = self._settle_terms(push)
        self._session.push(push.turn, chunks, terms.weight, terms.hyper, push.absent, packed=bool(push.codec))
