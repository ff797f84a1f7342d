"""Checks the lines of a loop's body that follow `job.step()`, and takes them back after a mere pass."""

from typing import Any

import torch
from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.keeper import copies
from pscluster.worker.torch.state.marks import Mark
from pscluster.worker.torch.state.training import Training


class BodyCheck:
    """A line after `job.step()` runs once for each pass, and one process would run it once for each step.

    So what such a line does to the script's state is undone whenever `job.step()` has returned False.
    """

    def __init__(self, training: Training, has_state: bool) -> None:
        self._training, self._has_state = training, has_state
        self._settled: object = None
        self._before: tuple[Mark, dict[str, object], dict[str, Any], dict[str, Tensor]] | None = None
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

    def after_step(self, *, stepped: bool, void: bool, settled: bool = False) -> bool:
        """Returns `stepped`. A step has `settled` if it has brought a new version."""
        training, script = self._training, self._training.script
        self._settled, self._before = self._glance() if settled else None, None
        if self._has_state and not stepped:
            tensors: dict[str, Tensor] = {}
            names = script.at_most(training.state_limit) if void or self._must_copy else ()
            objects = script.export(tensors, only=names)
            self._before = (
                Mark(training, with_values=False),
                script.fingerprints(),
                objects,
                copies(tensors, "cpu"),
            )
        return stepped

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
        (mark, fingerprints, objects, tensors), script = self._before, self._training.script
        self._before = None
        mark.restore()
        changed = [name for name, own in script.fingerprints().items() if own != fingerprints.get(name, own)]
        for name in set(changed) - objects.keys():
            raise InputError(
                f"the script's {name} was updated after a job.step() that returned False, and so too often; "
                "update it under `if job.step(...):`"
            )
        if objects:
            self._must_copy = bool(changed)
            script.load({name: objects[name] for name in changed}, tensors, self._training.layout.device)

    def _glance(self) -> object:
        state = self._training.state
        return state.schedule_steps() if self._has_state else state.glance()
