"""Pushes a step: copies each `.grad` to where it travels from, and names chunks as they fill."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Readiness
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.view import Stamp
from pscluster.common.spec.sync import SyncSpec
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.torch.gradients import Gradients
from pscluster.worker.torch.layout import Inventory
from pscluster.worker.torch.loop_state import LoopState
from pscluster.worker.torch.pull import Pushed, Replica
from pscluster.worker.torch.streams import Lane
from pscluster.worker.torch.transfer import copy_by_kind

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


class Sender:
    """`open`, then any number of hooks, then `close`. The last chunk goes only in `close`, so a step that
    raises on the way is never applied."""

    def __init__(
        self,
        session: Session,
        inventory: Inventory,
        state: LoopState,
        gradients: Gradients,
        replica: Replica,
        sync: SyncSpec,
    ) -> None:
        self._session, self._inventory, self._state, self._gradients = session, inventory, state, gradients
        self._replica, self._lane = replica, Lane(inventory.device)
        self._mode = sync.mode
        self._outlets: dict[bool, _Outlet] = {}
        self._all_values = sum(param.numel() for param in inventory.params)
        self._hooked: set[int] = set()
        self.listening = False

    def open(self, turn: Turn, weight: float, *, overlap: bool, outer: Hyper | None = None) -> None:
        """`weight` is that of the step's last pass. With `overlap`, its backward is yet to come.

        With `outer` options, `.grad` holds a period's change in place of a gradient.
        """
        inventory, replica = self._inventory, self._replica
        self._turn, self.weight, self.listening, self._outer = turn, weight, overlap, outer
        self._codec = replica.codec if replica.memory.payloads.packer(turn.step) else None
        if not self._outlets:
            assert replica.bus is not None
            self._bus = replica.bus
            self._outlets[False] = _Outlet(self._bus.views(turn.gradient), set())
            if replica.codec:
                self._outlets[True] = _Outlet(inventory.views(replica.flat_gradient), set())
        self._views, self._written = self._outlets[bool(self._codec)]
        self._readiness = Readiness(self._session.plan)
        self._copying: deque[tuple[Any, list[int]]] = deque()
        self._seen: dict[int, tuple[Tensor, int]] = {}
        self._waiting: list[int] = []
        self._waiting_values = self._sent_values = 0
        self._enough = FEWEST_CHUNKS * self._session.plan.values
        self._fixed: tuple[Hyper, list[int]] | None = None
        self._absent: list[int] = []
        for index in inventory.optimized if overlap else ():
            if index not in self._hooked and inventory.params[index].requires_grad:
                self._hooked.add(index)
                inventory.params[index].register_post_accumulate_grad_hook(
                    functools.partial(self._hook, index)
                )

    @property
    def under_way(self) -> bool:
        return self.listening and bool(self._seen)

    def close(self, weight: float) -> Hyper:
        """Pushes the rest, and in sync mode advances the scheduler. Returns the step's options."""
        inventory, state, turn = self._inventory, self._state, self._turn
        self.listening, self.weight, skipped = False, weight, turn.skipped
        if skipped:
            self._gradients.reset()
        elif not weight:
            self._gradients.clear()
        hyper, frozen = self._fixed or self._fix()
        idle = set(frozen)
        self._waiting += [i for i in inventory.optimized if i not in self._seen and i not in idle]
        self._send_waiting()
        with self._lane.copying():
            buffers = zip(inventory.buffers, inventory.live(inventory.buffers), strict=True)
            self._bus.to_host(dict(buffers), turn.gradient)
            inventory.stage_exact(wait=False)
        in_step = self._mode == "sync"
        if in_step or (self._mode == "async" and not skipped):
            state.update_scaler(overflow=skipped)
        if in_step:
            state.advance_to(turn.step + 1)
        dump = state.dump(hyper if in_step else ())
        inventory.write_state(turn.gradient, dump)
        kept_buffers = skipped and not state.scaler  # A scaler's overflow is routine, and the pass is sound.
        if in_step:  # With a codec, a parameter that has been frozen may still be catching up.
            still = () if self._replica.memory.payloads.codec else idle
            self._replica.pushed = Pushed(Stamp(turn.step + 1, turn.view.number), still, dump, kept_buffers)
        self._push_copied(wait=True)
        self._lane.drain()
        self._finish_buffers(skipped, kept_buffers)
        rest = range(inventory.buffers.start, len(inventory.specs))
        chunks = [chunk for index in rest for chunk in self._readiness.finish(index)]
        if self._codec:
            tail = slice(inventory.layout.offsets[rest.start], inventory.layout.size)
            with self._lane.copying():
                self._replica.flat_gradient[tail].copy_(
                    torch.from_numpy(turn.gradient[tail]), non_blocking=True
                )
                self._stage(chunks)
            self._push_copied(wait=True)
        else:
            self._push(chunks)
        return hyper

    def _fix(self) -> tuple[Hyper, list[int]]:
        """Settles what all of the step's pushes share. Chunks of frozen parameters go with no values."""
        state, frozen = self._state, self._inventory.frozen()
        if self._outer:  # One that was frozen within the period has a change all the same.
            frozen = [index for index in frozen if self._inventory.params[index].grad is None]
        self._fixed = self._hyper, _ = self._outer or state.glance()[0], frozen
        scaler = None if self._outer or state.unscaled() else state.scaler
        self._factor = 1 / scaler.get_scale() if scaler else 1.0
        self._total = max(self._gradients.held_weight + self.weight, LEAST_WEIGHT)
        self._trained_values = self._all_values - sum(self._inventory.specs[index].size for index in frozen)
        if self._replica.lands_early:  # `close` completes this.
            stamp = Stamp(self._turn.step + 1, self._turn.view.number)
            self._replica.pushed = Pushed(stamp, frozen, b"", kept_buffers=False)
        self._session.push(self._turn, self._leave_out(frozen), 0, self._hyper)
        return self._fixed

    def _hook(self, index: int, param: Tensor) -> None:
        if not self.listening or not self.weight or param.grad is None:
            return
        if index in self._seen:
            raise InputError(
                f"{self._inventory.specs[index].name} got a second gradient in one pass, after the first was "
                f"sent; add the losses and call backward() once, or {_NO_OVERLAP}"
            )
        self._fixed = self._fixed or self._fix()
        self._seen[index] = param.grad, param.grad._version
        self._waiting.append(index)
        self._waiting_values += param.numel()
        if self._waiting_values >= self._enough:
            self._check_unedited(self._waiting)
            self._sent_values += self._waiting_values
            wanted = min(3 * self._sent_values, (self._trained_values - self._sent_values) // 2)
            self._enough = _clamp(wanted, self._session.plan.values)
            self._send_waiting()
            if self._replica.lands_early:
                self._session.absorb()
                self._replica.land()
        if self._copying:
            self._push_copied(wait=False)

    def _check_unedited(self, indices: Sequence[int]) -> None:
        for index in indices:
            grad, edits = self._seen[index]
            if self._inventory.params[index].grad is not grad or grad._version != edits:
                raise InputError(
                    f"the gradient of {self._inventory.specs[index].name} was edited after backward() had "
                    f"sent it; clip with join(..., clip_norm=...), or {_NO_OVERLAP}"
                )

    def check_unchanged(self, weight: float) -> None:
        """Raises InputError if what hooks have sent is not what `close` would send now."""
        if not self.under_way:
            return
        self._check_unedited(list(self._seen))
        if self._state.unscaled():
            raise InputError(f"job.step() unscales the gradients; remove scaler.unscale_(), or {_NO_OVERLAP}")
        if weight != self.weight:
            raise InputError(
                f"backward() sent the gradient with the weight {self.weight:g}, not {weight:g}; "
                f"call job.weigh(count) before backward(), or {_NO_OVERLAP}"
            )
        if self._fixed != (self._state.glance()[0], self._inventory.frozen()):
            raise InputError(
                f"a rate or requires_grad changed after backward() began; change it before, or {_NO_OVERLAP}"
            )

    def _send_waiting(self) -> None:
        indices, self._waiting, self._waiting_values = self._waiting, [], 0
        grads = self._gradients.complete(indices, self.weight, self._factor)
        self._seen.update((index, (grad, grad._version)) for index, grad in grads.items())
        self._written.update(grads)
        self._lane.follow_compute()
        with self._lane.copying():
            chunks, batch = self._leave_out([index for index in indices if index not in grads]), []
            for left, index in zip(range(len(grads) - 1, -1, -1), grads, strict=True):
                batch.append(index)
                chunks += self._readiness.finish(index)
                if len(chunks) >= MOST_CHUNKS or not left:
                    self._copy_out({i: grads[i] for i in batch})
                    self._stage(chunks)
                    chunks, batch = [], []
            if chunks:
                self._stage(chunks)

    def _copy_out(self, grads: dict[int, Tensor]) -> None:
        if self._codec:
            copy_by_kind([self._views[index] for index in grads], list(grads.values()))
        else:
            self._bus.to_host(grads, self._turn.gradient)

    def _stage(self, chunks: list[int]) -> None:
        """On the lane. The chunks are pushed when what has been queued there is done."""
        if self._codec:
            replica, view = self._replica, self._turn.view.number
            self._codec.encode(view, chunks, replica.flat_gradient, self._absent, replica.memory.packed)
        self._copying.append((self._lane.mark(), chunks))
        self._push_copied(wait=False)

    def _leave_out(self, indices: Sequence[int]) -> list[int]:
        """For parameters without a gradient. Returns the chunks that this completes."""
        self._absent = [*self._absent, *indices]  # A new list: earlier pushes may still read the old one.
        for index in self._written.intersection(indices):
            self._views[index].zero_()
            self._written.remove(index)
        return [chunk for index in indices for chunk in self._readiness.finish(index)]

    def _finish_buffers(self, skipped: bool, keep_old: bool) -> None:
        inventory, new, old = self._inventory, self._turn.gradient, self._turn.weights
        new[inventory.exact_span] = old[inventory.exact_span] if keep_old else inventory.staged
        filled = [index for index in inventory.buffers if inventory.specs[index].size]
        if not filled:
            return
        starts = np.array([inventory.layout.offsets[index] for index in filled])
        span = slice(starts[0], inventory.exact_span.start)
        if skipped:  # This push must be finite.
            np.copyto(new[span], old[span], where=keep_old | ~np.isfinite(new[span]))
        # A mean of equal values may round, so a constant would drift unless all workers call it absent.
        changed = np.logical_or.reduceat(new[span] != old[span], starts - starts[0])
        self._absent = [*self._absent, *np.array(filled)[~changed].tolist()]

    def _push_copied(self, *, wait: bool) -> None:
        while self._copying:
            event, chunks = self._copying[0]
            if event and not event.query():
                if not wait:
                    return
                self._session.absorb()  # Early replies are on their way while backward still runs.
                self._replica.land()
                event.synchronize()
            self._copying.popleft()
            self._push(chunks)

    def _push(self, chunks: Sequence[int]) -> None:
        self._session.push(
            self._turn, chunks, self._total, self._hyper, self._absent, packed=bool(self._codec)
        )
