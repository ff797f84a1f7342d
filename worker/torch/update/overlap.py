"""Finds the gradients that may leave while backward still runs, and finds out whether they were final.

No script says what it will do between a backward and its `job.step()`. So earlier steps are taken as a guide,
and every step checks that guess. A wrong one costs time and nothing else, since `.grad` is left as it is and
the pusher sends the step again.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pscluster.common.codec.registry import CODECS
from pscluster.common.protocol.view import Member, View
from pscluster.worker.runtime.session import Turn
from pscluster.worker.torch.state.async_scalars import AsyncFlag
from pscluster.worker.torch.state.files import real
from pscluster.worker.torch.state.gradients import Grads
from pscluster.worker.torch.state.layout import ModelLayout
from pscluster.worker.torch.state.measures import fingerprint

log = logging.getLogger(__name__)

LEAST_VALUES, LEAST_VALUES_ON_ONE_HOST = 1 << 20, 1 << 25
"""A smaller gradient crosses a network, or a GPU's bus, in less time than its hooks and checks would take."""
FEWEST_CHUNKS, MOST_CHUNKS = 4, 32
"""Gradients leave in few runs, since each costs backward half a millisecond. Runs grow, so that the link is
soon busy, and shrink again, so that little is left for the end."""
PATIENCE_GROWTH = 8
"""After each step that is sent again, it takes this many times more orderly steps to try anew."""
MEMORY_STEPS = 32
"""A parameter waits for as many gradients as it has had in any of at least so many recent steps."""


def _fingerprint(grads: Grads) -> Tensor:
    """It shows an edit through `.data`, which PyTorch does not count."""
    return fingerprint([real(grad) for grad in grads.values()])


class Run(NamedTuple):
    """Gradients that leave together."""

    grads: Grads
    edits: list[int]
    """PyTorch's count of in-place edits for each."""
    fingerprint: Tensor | None
    """A rehearsal takes none."""


@dataclass
class _Pass:
    on_run: Callable[[Run], bool]
    is_rehearsal: bool
    chunk_values: int
    enough: int
    """A run leaves once so many values are waiting."""
    arrivals: list[int]
    waiting: list[int] = field(default_factory=list)
    waiting_values: int = 0
    sent_values: int = 0
    runs: list[Run] = field(default_factory=list)


class Overlap:
    """Owns the parameters' hooks, and what is known of the script's habits. It outlasts a job's pushers.

    For each step, a pusher calls `listen`, `stop`, `edited`, and `conclude`. Until the script has been
    orderly for long enough, a step is a rehearsal: its runs are formed and checked, and none is sent.
    """

    def __init__(self, wanted: bool | None) -> None:
        """`wanted` is the argument of `join`."""
        self.wanted = wanted
        self.spoilt: tuple[int, int, int] | None = None
        """The view, step and batch of the last turn in which gradients have left early."""
        self._params: list[Tensor] = []
        self._names: list[str] = []
        self._sizes: list[int] = []
        self._unhooked: list[int] = []
        self._hooks: list[RemovableHandle] = []
        self._awaited: list[int] = []
        """For each parameter, which arrival of a gradient is its last. Shared blocks may have several."""
        self._recent: list[int] = []
        self._early_values = self._steps_remembered = self._orderly_steps = self._view = 0
        self._patience = 1
        self._has_told = self._on_workers = False
        self._pass: _Pass | None = None
        self._runs: list[Run] = []
        self._changed: AsyncFlag | None = None

    def use(self, layout: ModelLayout) -> None:
        """Starts to learn anew, for these parameters."""
        for hook in self._hooks:
            hook.remove()
        self._params, self._hooks, self._on_workers = layout.params, [], layout.on_workers
        self._names = [spec.name for spec in layout.specs]
        self._sizes = [param.numel() for param in layout.params]
        self._unhooked = [index for index in layout.optimized if self._sizes[index]]
        self._awaited = self._recent = [0] * len(self._params)
        self._early_values = self._orderly_steps = 0

    def suits(self, view: View, me: Member) -> bool:
        """Whether to overlap in this view. By default that must save time, and never change the result.

        Only where workers run the optimiser does a codec keep its residual through a step that is resent.
        """
        if view.is_one_pool:  # No gradient is sent anywhere.
            return False
        if self.wanted is not None:
            return self.wanted
        values = sum(self._sizes)
        if all(me.shares_memory(seat.member) for seat in view.servers):
            saves_time = me.device != "cpu" and values >= LEAST_VALUES_ON_ONE_HOST
        else:
            saves_time = values >= LEAST_VALUES
        return saves_time and (self._on_workers or not CODECS[view.sync.codec].packs)

    def listen(self, turn: Turn, chunk_values: int, on_run: Callable[[Run], bool]) -> None:
        """From now on, backward calls `on_run`, which returns whether it has taken the run.

        A view's first step is a rehearsal, so that one view change is enough for all workers to send again.
        """
        for index in [index for index in self._unhooked if self._params[index].requires_grad]:
            hook = functools.partial(self._arrive, index)
            self._hooks.append(self._params[index].register_post_accumulate_grad_hook(hook))
            self._unhooked.remove(index)
        rehearses = self._orderly_steps < self._patience or turn.view.number != self._view
        self._view, arrivals = turn.view.number, [0] * len(self._params)
        self._pass = _Pass(on_run, rehearses, chunk_values, self._fewest(chunk_values), arrivals)

    @property
    def is_listening(self) -> bool:
        return self._pass is not None

    def stop(self) -> str:
        """Ends the pass. Returns in words which edit is known already, if any, and looks for others."""
        own, self._pass, self._changed = self._pass, None, None
        if own is None:
            return ""
        self._runs = own.runs
        self._remember(own.arrivals)
        for run in own.runs:
            for (index, grad), edits in zip(run.grads.items(), run.edits, strict=True):
                if self._params[index].grad is not grad or grad._version != edits:
                    return f"the gradient of {self._names[index]} changed after it had seemed final"
        if before := [run.fingerprint for run in own.runs if run.fingerprint is not None]:
            now = torch.cat([_fingerprint(run.grads) for run in own.runs])
            self._changed = AsyncFlag((torch.cat(before).view(torch.int32) != now.view(torch.int32)).any())
        return ""

    def edited(self) -> str:
        """Waits for the device, and returns in words the edit that `stop` has gone on to find, if any."""
        return "a gradient was edited through .data" if self._changed and self._changed.result() else ""

    def conclude(self, surprise: str) -> None:
        """Learns from a step. `surprise` says why its early runs were, or would have been, out of date."""
        runs = self._runs
        self.forget_pass()
        if not surprise:
            self._orderly_steps += bool(runs)
            return
        self._orderly_steps = 0
        if any(run.fingerprint is not None for run in runs):
            self._patience *= PATIENCE_GROWTH
        if not self._has_told:
            self._has_told, level = True, logging.WARNING if self.wanted else logging.INFO
            log.log(level, "gradients wait for job.step(), and do not overlap backward: %s", surprise)

    def forget_pass(self) -> None:
        self._runs, self._pass, self._changed = [], None, None

    def _fewest(self, chunk_values: int) -> int:
        return min(FEWEST_CHUNKS * chunk_values, self._early_values // 4)

    def _remember(self, arrivals: list[int]) -> None:
        self._steps_remembered += 1
        if self._steps_remembered > max(MEMORY_STEPS, self._patience):
            self._awaited, self._recent, self._steps_remembered = self._recent, arrivals, 0
        self._recent = list(map(max, self._recent, arrivals))
        self._awaited = list(map(max, self._awaited, arrivals))
        self._early_values = sum(size for size, count in zip(self._sizes, arrivals, strict=True) if count)

    def _arrive(self, index: int, _: Tensor) -> None:
        if (own := self._pass) is None:
            return
        own.arrivals[index] += 1
        if own.arrivals[index] == self._awaited[index]:
            own.waiting.append(index)
            own.waiting_values += self._sizes[index]
            if own.waiting_values >= own.enough:
                self._form_run(own)

    def _form_run(self, own: _Pass) -> None:
        found = ((index, self._params[index].grad) for index in own.waiting)
        grads = {index: grad for index, grad in found if grad is not None and not grad.is_sparse}
        own.sent_values += own.waiting_values
        wanted = min(3 * own.sent_values, (self._early_values - own.sent_values) // 2)
        own.enough = max(self._fewest(own.chunk_values), min(MOST_CHUNKS * own.chunk_values, wanted))
        own.waiting, own.waiting_values = [], 0
        if not grads:
            return
        edits = [grad._version for grad in grads.values()]
        run = Run(grads, edits, None if own.is_rehearsal else _fingerprint(grads))
        if own.on_run(run):
            own.runs.append(run)
