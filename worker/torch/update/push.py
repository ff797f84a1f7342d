"""Pushes a step: copies each `.grad` to where it travels from, and names chunks as they fill."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pscluster.common.codec.gpu import GpuCodec
from pscluster.common.errors import InputError
from pscluster.common.model.plan import Readiness
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.view import Stamp
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.torch.checks.agreement import Agreement
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.optimizer import Update
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.pull import Pushed, Receiver
from pscluster.worker.torch.update.site import UpdateSite
from pscluster.worker.torch.update.streams import Lane
from pscluster.worker.torch.update.transfer import Transfer, copy_by_kind

LEAST_WEIGHT = 1e-30
"""A worker that ran the loop's body always has a weight, for the scheduler's state to go by."""
FEWEST_CHUNKS, MOST_CHUNKS = 4, 32
"""Hooks send in few runs, since each costs backward half a millisecond. Runs grow, so that the link is soon
busy, and shrink again, so that little is left for the end."""
_NO_OVERLAP = "remove overlap=True"


def _clamp(values: int, chunk: int) -> int:
    return max(FEWEST_CHUNKS * chunk, min(MOST_CHUNKS * chunk, values))


class _Outlet(NamedTuple):
    """Where gradients are copied to: the host, or the flat array on the GPU that a codec reads."""

    views: list[Tensor]
    written: set[int]
    """The parameters whose place does not hold zeros."""


class Terms(NamedTuple):
    """What all pushes of one step share. It is settled when the first gradient leaves."""

    hyper: Hyper
    frozen: list[int]
    factor: float
    """What undoes the scaler's scale."""
    weight: float
    trained_values: int


@dataclass
class Push:
    """One step's gradient on its way out."""

    turn: Turn
    weight: float
    """That of the step's last pass."""
    listening: bool
    """Whether hooks send gradients while backward runs."""
    outer: Hyper | None
    """In local mode, the servers' options. `.grad` then holds a period's change in place of a gradient."""
    codec: GpuCodec | None
    outlet: _Outlet
    readiness: Readiness
    enough: int
    """Hooks send once so many values are waiting."""
    terms: Terms | None = None
    waiting: list[int] = field(default_factory=list)
    waiting_values: int = 0
    sent_values: int = 0
    seen: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    """The gradients that hooks have taken, each with PyTorch's count of its in-place edits."""
    copying: deque[tuple[Any, list[int]]] = field(default_factory=deque)
    """Chunks that are on their way to the host, each run with the CUDA event that follows its copy."""
    absent: list[int] = field(default_factory=list)


class Pusher(UpdateSite):
    """Sends the gradient to the servers: `open_last_pass`, then any number of hooks, then `send`.

    The last chunk goes only in `send`, so a step that raises on the way is never applied.
    """

    restores_skipped_steps = True

    def __init__(
        self,
        session: Session,
        training: Training,
        puller: Receiver,
        agreement: Agreement,
        *,
        overlap: bool,
    ) -> None:
        layout = training.layout
        self._session, self._layout, self._state = session, layout, training.state
        self._gradients, self._buffers, self._agreement = training.gradients, training.buffers, agreement
        self._puller, self._lane, self._overlap = puller, Lane(layout.device), overlap
        self._outlets: dict[bool, _Outlet] = {}
        self._all_values = sum(param.numel() for param in layout.params)
        self._hooks: dict[int, RemovableHandle] = {}
        self._push: Push | None = None

    def load(self, turn: Turn) -> None:
        self._puller.settle(turn, self._buffers, self._agreement)

    def open_last_pass(self, turn: Turn, weight: float) -> None:
        self._push = self._open(turn, weight, listening=self._overlap and not turn.skipped)
        if not self._push.listening:
            return
        for index in self._layout.optimized:
            if index not in self._hooks and (param := self._layout.params[index]).requires_grad:
                hook = functools.partial(self._hook, index)
                self._hooks[index] = param.register_post_accumulate_grad_hook(hook)

    def remove_hooks(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def weigh(self, weight: float) -> None:
        assert self._push is not None
        if self._push.seen:
            raise InputError("with overlap=True, call job.weigh() before backward()")
        self._push.weight = weight

    def check_last_pass(self, turn: Turn, weight: float) -> None:
        self._puller.audit(turn, self._session)
        push = self._push
        if not (push and push.terms):  # No hook has sent anything that could be out of date.
            return
        self._check_unedited(push, list(push.seen))
        if self._state.unscaled():
            raise InputError(f"job.step() unscales the gradients; remove scaler.unscale_(), or {_NO_OVERLAP}")
        if weight != push.weight:
            raise InputError(
                f"backward() sent the gradient with the weight {push.weight:g}, not {weight:g}; "
                f"call job.weigh(count) before backward(), or {_NO_OVERLAP}"
            )
        if (push.terms.hyper, push.terms.frozen) != (self._options(), self._layout.frozen()):
            raise InputError(
                f"a rate or requires_grad changed after backward() began; change it before, or {_NO_OVERLAP}"
            )

    def send(self, weight: float, update: Update, last_check: Callable[[], None]) -> Hyper:
        push, self._push = self._push, None
        assert push is not None
        push.weight = weight
        return self._close(push, last_check)

    def send_change(self, turn: Turn, weight: float, outer: Hyper) -> None:
        """In local mode, pushes the period's change, which the caller has put in `.grad`."""
        self._close(self._open(turn, weight, listening=False, outer=outer), lambda: None)

    def leave_loop(self, *, raised_in_pass: bool) -> None:
        self._push = None  # A later backward, as in an evaluation, must send nothing.

    def _open(self, turn: Turn, weight: float, *, listening: bool, outer: Hyper | None = None) -> Push:
        puller, plan = self._puller, self._session.plan
        if not self._outlets:
            self._outlets[False] = _Outlet(self._transfer.views(turn.gradient), set())
            if puller.codec:
                self._outlets[True] = _Outlet(self._layout.views(puller.flat_gradient), set())
        codec = puller.codec if puller.memory.payloads.packer(turn.step) else None
        outlet = self._outlets[bool(codec)]
        return Push(
            turn, weight, listening, outer, codec, outlet, Readiness(plan), FEWEST_CHUNKS * plan.values
        )

    @property
    def _transfer(self) -> Transfer:
        assert self._puller.transfer is not None
        return self._puller.transfer

    def _options(self) -> Hyper:
        return self._state.optimizer.hyper()

    def _close(self, push: Push, last_check: Callable[[], None]) -> Hyper:
        """Pushes the rest. Returns the step's options."""
        layout, state, turn = self._layout, self._state, push.turn
        if turn.skipped:
            self._gradients.reset()
        elif not push.weight:
            self._gradients.clear()
        terms = self._settle_terms(push)
        idle = set(terms.frozen)
        push.waiting += [i for i in layout.optimized if i not in push.seen and i not in idle]
        self._send_waiting(push)
        with self._lane.copying():
            buffers = zip(layout.buffers, layout.live(layout.buffers), strict=True)
            self._transfer.to_host(dict(buffers), turn.gradient)
            layout.stage_exact(wait=False)
        kept_buffers = turn.skipped and not state.scaler  # A scaler's overflow is routine; the pass is sound.
        self._describe(push, terms, kept_buffers)
        self._push_copied(push, wait=True)
        self._lane.drain()
        last_check()
        self._finish_buffers(push, kept_buffers)
        rest = range(layout.buffers.start, len(layout.specs))
        chunks = [chunk for index in rest for chunk in push.readiness.finish(index)]
        if push.codec:
            tail = slice(layout.flat.offsets[rest.start], layout.flat.size)
            with self._lane.copying():
                self._puller.flat_gradient[tail].copy_(
                    torch.from_numpy(turn.gradient[tail]), non_blocking=True
                )
                self._stage(push, chunks)
            self._push_copied(push, wait=True)
        else:
            self._push_chunks(push, chunks)
        return terms.hyper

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
            self._puller.expect(Pushed(Stamp(turn.step + 1, turn.view.number), still, dump, compares))

    def _settle_terms(self, push: Push) -> Terms:
        """The first call also pushes the chunks of frozen parameters, which go with no values."""
        if push.terms:
            return push.terms
        layout, state, turn, frozen = self._layout, self._state, push.turn, self._layout.frozen()
        if push.outer:  # One that was frozen within the period has a change all the same.
            frozen = [index for index in frozen if layout.params[index].grad is None]
        scaler = None if push.outer or state.unscaled() else state.scaler
        push.terms = Terms(
            hyper=push.outer or self._options(),
            frozen=frozen,
            factor=1 / scaler.get_scale() if scaler else 1.0,
            weight=max(self._gradients.held_weight + push.weight, LEAST_WEIGHT),
            trained_values=self._all_values - sum(layout.specs[index].size for index in frozen),
        )
        if self._puller.lands_early:  # `_close` completes this.
            self._puller.expect(
                Pushed(Stamp(turn.step + 1, turn.view.number), frozen, b"", compares_buffers=False)
            )
        self._session.push(turn, self._leave_out(push, frozen), 0, push.terms.hyper)
        return push.terms

    def _hook(self, index: int, param: Tensor) -> None:
        push = self._push
        if push is None or not push.listening or not push.weight or param.grad is None:
            return
        if index in push.seen:
            raise InputError(
                f"{self._layout.specs[index].name} got a second gradient in one pass, after the first was "
                f"sent; add the losses and call backward() once, or {_NO_OVERLAP}"
            )
        terms = self._settle_terms(push)
        push.seen[index] = param.grad, param.grad._version
        push.waiting.append(index)
        push.waiting_values += param.numel()
        if push.waiting_values >= push.enough:
            self._check_unedited(push, push.waiting)
            push.sent_values += push.waiting_values
            wanted = min(3 * push.sent_values, (terms.trained_values - push.sent_values) // 2)
            push.enough = _clamp(wanted, self._session.plan.values)
            self._send_waiting(push)
            if self._puller.lands_early:
                self._session.absorb()
                self._puller.land()
        if push.copying:
            self._push_copied(push, wait=False)

    def _check_unedited(self, push: Push, indices: Sequence[int]) -> None:
        for index in indices:
            grad, edits = push.seen[index]
            if self._layout.params[index].grad is not grad or grad._version != edits:
                raise InputError(
                    f"the gradient of {self._layout.specs[index].name} was edited after backward() had "
                    f"sent it; clip with join(..., clip_norm=...), or {_NO_OVERLAP}"
                )

    def _send_waiting(self, push: Push) -> None:
        indices, push.waiting, push.waiting_values = push.waiting, [], 0
        grads = self._gradients.complete(indices, push.weight, self._settle_terms(push).factor)
        push.seen.update((index, (grad, grad._version)) for index, grad in grads.items())
        push.outlet.written.update(grads)
        self._lane.follow_compute()
        with self._lane.copying():
            chunks, batch = self._leave_out(push, [index for index in indices if index not in grads]), []
            for left, index in zip(range(len(grads) - 1, -1, -1), grads, strict=True):
                batch.append(index)
                chunks += push.readiness.finish(index)
                if len(chunks) >= MOST_CHUNKS or not left:
                    self._copy_out(push, {i: grads[i] for i in batch})
                    self._stage(push, chunks)
                    chunks, batch = [], []
            if chunks:
                self._stage(push, chunks)

    def _copy_out(self, push: Push, grads: dict[int, Tensor]) -> None:
        if push.codec:
            copy_by_kind([push.outlet.views[index] for index in grads], list(grads.values()))
        else:
            self._transfer.to_host(
                {index: real(grad.to_dense()) for index, grad in grads.items()}, push.turn.gradient
            )

    def _stage(self, push: Push, chunks: list[int]) -> None:
        """Has the chunks pushed once the copies that are queued on the lane are done."""
        if push.codec:
            puller, view = self._puller, push.turn.view.number
            push.codec.encode(view, chunks, puller.flat_gradient, push.absent, puller.memory.packed)
        push.copying.append((self._lane.mark(), chunks))
        self._push_copied(push, wait=False)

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

    def _push_copied(self, push: Push, *, wait: bool) -> None:
        while push.copying:
            event, chunks = push.copying[0]
            if event and not event.query():
                if not wait:
                    return
                self._session.absorb()  # Early replies are on their way while backward still runs.
                self._puller.land()
                event.synchronize()
            push.copying.popleft()
            self._push_chunks(push, chunks)

    def _push_chunks(self, push: Push, chunks: Sequence[int]) -> None:
        terms = self._settle_terms(push)
        self._session.push(push.turn, chunks, terms.weight, terms.hyper, push.absent, packed=bool(push.codec))
