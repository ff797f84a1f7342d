"""Checks the lines of a loop's body that follow `job.step()`, and takes them back after a mere pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.files import digests
from pscluster.worker.torch.state.keeper import copies
from pscluster.worker.torch.state.marks import Mark
from pscluster.worker.torch.state.training import Training


class _Before(NamedTuple):
    """The script's state when `job.step()` returned False. A write through `.data` shows only in digests."""

    mark: Mark
    fingerprints: dict[str, object]
    digests: dict[str, list[int]]
    objects: dict[str, Any]
    tensors: dict[str, Tensor]
    live: dict[str, Tensor]
    """Some of the model's parameters. The next two fields are their digests and their copies."""
    weight_digests: list[int]
    weights: dict[str, Tensor]


class BodyCheck:
    """A line after `job.step()` runs once for each pass, and one process would run it once for each step.

    So what such a line does to the script's state is undone whenever `job.step()` has returned False.
    """

    def __init__(self, training: Training, has_state: bool) -> None:
        self._training, self._has_state = training, has_state
        self._settled: object = None
        self._before: _Before | None = None
        self._must_copy = True
        """A copy costs time. So after the first, one is only made for a script that has needed it."""

    def before_step(self) -> None:
        scalers = (own for own in self._training.script.things if isinstance(own, torch.amp.GradScaler))
        if self._training.state.scaler is None and any(
            own.is_enabled() and own._scale is not None for own in scalers
        ):
            raise InputError(
                "the loss is scaled, and nothing would unscale it; pass join(..., scaler=scaler)"
            )

    def after_step(self, *, stepped: bool, void: bool, settled: bool, edits_weights: bool) -> None:
        """A step has `settled` if it has brought a new version."""
        training, script = self._training, self._training.script
        self._settled, self._before = self._glance() if settled else None, None
        if not self._has_state or stepped:
            return
        tensors: dict[str, Tensor] = {}
        names = script.at_most(training.state_limit) if void or self._must_copy else ()
        objects = script.export(tensors, only=names)
        live = self._weights(trained=edits_weights or not void) if void or self._must_copy else {}
        self._before = _Before(
            Mark(training, with_values=False),
            script.fingerprints(),
            {name: script.digests(name) for name in objects},
            objects,
            copies(tensors, "cpu"),
            live,
            digests(live.values()),
            copies(live, "cpu"),
        )

    def before_next(self) -> None:
        if self._settled is not None and self._glance() != self._settled:
            raise InputError(
                "job.step() steps the scheduler that join() was given; remove scheduler.step(), or, to step "
                "it yourself, pass it as state={'scheduler': scheduler}"
                if self._has_state
                else "a rate, the scheduler or requires_grad was changed after job.step(), where a "
                "checkpoint or a worker that joins would miss it. job.step() steps the scheduler "
                "itself; make other changes at the top of the loop's body"
            )
        if self._before is None:
            return
        before, self._before, script = self._before, None, self._training.script
        before.mark.restore()
        then = before.fingerprints
        changed = {name for name, own in script.fingerprints().items() if own != then.get(name, own)}
        changed |= {name for name, own in before.digests.items() if own != script.digests(name)}
        for name in changed - before.objects.keys():
            raise InputError(
                f"the script's {name} was updated after a job.step() that returned False, and so too often; "
                "update it under `if job.step(...):`"
            )
        objects = {name: before.objects[name] for name in changed}
        script.load(objects, before.tensors, self._training.layout.device)
        is_edited = digests(before.live.values()) != before.weight_digests
        for name, live in before.live.items() if is_edited else ():
            live.data.copy_(before.weights[name])
        if before.objects or before.live:
            self._must_copy = bool(changed) or is_edited

    def _weights(self, *, trained: bool) -> dict[str, Tensor]:
        """Returns the parameters that the script may edit. A base that is too large for a teacher is not."""
        training = self._training
        if not training.on_workers:
            return {}
        params = {own.name: own.tensor for own in training.tensors if type(own.tensor) is nn.Parameter}
        frozen = {name: own for name, own in params.items() if not own.requires_grad}
        values = sum(own.numel() for own in frozen.values())
        is_small = values <= 2 * sum(own.numel() for own in training.layout.params) + 4096
        return {name: own.data for name, own in params.items() if (is_small if name in frozen else trained)}

    def _glance(self) -> object:
        state = self._training.state
        return state.schedule_steps() if self._has_state else state.glance()
