"""All that a script has handed to its job, and the choice of where the update runs."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import TensorSpec
from pscluster.common.spec.validate import suggest
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.state.buffers import Buffers
from pscluster.worker.torch.state.figures import StepFigures
from pscluster.worker.torch.state.frozen import FrozenTensors
from pscluster.worker.torch.state.gradients import Gradients
from pscluster.worker.torch.state.layout import ModelLayout
from pscluster.worker.torch.state.loop_state import BASE_BYTES, LoopState, TableSettings
from pscluster.worker.torch.state.optimizer import Optimizer, ServedOptimizer
from pscluster.worker.torch.state.script_state import ScriptState
from pscluster.worker.torch.state.tensors import check_owned, for_servers, for_workers, model_tensors

log = logging.getLogger(__name__)


def updates_on_workers(participant: Participant, servable: bool, has_tables: bool) -> bool:
    """Only there is every script right: one that edits its weights, or that changes its optimiser later.

    So `auto` takes the workers wherever it can. The exception is a single worker with servers, whose death
    would otherwise cost all steps since the last checkpoint. A framework's hooks always need the workers.
    """
    sync, wanted = participant.sync, participant.spec.cluster.update if participant.spec else "auto"
    obstacles = {
        f"sync.mode {sync.mode}": not sync.kind.shares_steps,
        "embedding tables": has_tables,
    }
    obstacle = next((words for words, holds in obstacles.items() if holds), None)
    if wanted == "workers" and obstacle:
        raise InputError(f"cluster.update: workers does not go with {obstacle}; remove one of the two")
    if sync.kind.overlaps and wanted == "servers":
        raise InputError("with sync.overlap each worker runs the optimiser itself; remove cluster.update")
    if sync.kind.overlaps:
        return True
    if wanted != "auto" or obstacle:
        return wanted == "workers"
    is_single = participant.has_peers and participant.welcome.workers == 1
    return participant.has_framework or not (servable and is_single)


class Training:
    """Owns the model, the optimisers and what follows from them.

    `Job` makes it, and all its parts share it.
    """

    # `lay_out` sets these, and sets them anew when the script unfreezes tensors or begins another phase.
    layout: ModelLayout
    gradients: Gradients
    buffers: Buffers
    frozen: FrozenTensors
    """`declare` sets this."""

    def __init__(self, participant: Participant, model: nn.Module, tables: TableSettings | None) -> None:
        self._participant, self.model, self._tables = participant, model, tables
        self.tensors = model_tensors(model)
        self.script, self.figures = ScriptState(model), StepFigures()
        self.state: LoopState
        self.served: ServedOptimizer | None = None
        """The optimiser as the servers would run it, if they could."""
        self.on_workers = False
        self._averaged: Collection[str] = ()
        self.in_pieces = self._is_declared = False
        self._waiting: list[torch.Tensor] = []
        """The optimiser's parameters that steps do not exchange."""
        self._group_count = 0
        self._named: set[str] = set()

    def begin_phase(
        self,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        scaler: torch.amp.GradScaler | None,
        clip_norm: float | None,
        averaged: Collection[str],
    ) -> None:
        """Takes what `join` was given. Raises InputError for what cannot be trained rightly."""
        participant, optimizer, refusal = self._participant, Optimizer(*optimizers), None
        check_owned(self.tensors, optimizer.params())
        try:
            self.served = ServedOptimizer(*optimizers)
        except InputError as error:
            self.served, refusal = None, error
        if not self._is_declared:
            self.on_workers = updates_on_workers(participant, refusal is None, bool(self._tables))
        if participant.sync.kind.has_periods:
            if any(param.requires_grad and param.dtype != torch.float32 for param in optimizer.params()):
                raise InputError(
                    "in local mode, trained parameters must be float32; make them that and compute under "
                    "torch.autocast, or set sync.mode to sync"
                )
            optimizer.remember_state()
        elif not self.on_workers and refusal and participant.spec:
            raise refusal
        elif not self.on_workers and refusal:
            log.warning("this trains alone, but ps-launch would refuse it: %s", refusal)
        elif not self.on_workers:
            optimizer = self.served or optimizer
        names = [own.name for own in self.tensors if not isinstance(own.tensor, nn.Parameter)]
        for name in set(averaged) - set(names):
            raise InputError(
                f"averaged= names {name!r}, which is no buffer; {suggest(name, names, 'buffers')}"
            )
        self.state = LoopState(
            self.model, optimizer, schedulers, scaler, clip_norm=clip_norm, tables=self._tables
        )
        self._averaged = averaged
        self.lay_out(self.layout.specs if self._is_declared else ())
        self.state.dump(for_servers=not self.on_workers)  # This refuses what cannot be sent.
        optimizer.guard()

    def declare(self, *, in_pieces: bool) -> None:
        """Settles which tensors are frozen, as the script's first loop begins."""
        self.tensors, self.in_pieces = model_tensors(self.model), in_pieces
        self.lay_out(())
        self.frozen, self._is_declared = FrozenTensors(self.model, self.layout.tensors), True

    def describe(self) -> str:
        """Takes the present state for the script's own start, and says it in words that no site changes."""
        origin = self.state.begin()
        is_local = self._participant.sync.kind.has_periods
        optimizer = self.state.optimizer if is_local else self.served or self.state.optimizer
        return f"{optimizer.describe()}, with groups, scheduler and scaler {origin}"

    def check_schedulers(self) -> None:
        """Raises InputError for a scheduler that the job neither steps nor keeps."""
        is_kept = self._participant.sync.kind.shares_steps
        known = [
            getattr(own, "optimizer", None)
            for own in (*self.state.schedulers, *(self.script.things if is_kept else ()))
        ]
        for inner in self.state.optimizer.inners:
            # A script may set `initial_lr` by hand. Only in sync mode is a rate that it computes then kept.
            has_initial = any("initial_lr" in group for group in inner.param_groups)
            is_scheduled = hasattr(inner.step, "_wrapped_by_lr_sched") or (has_initial and not is_kept)
            if is_scheduled and not any(inner is own for own in known):
                raise InputError(
                    "the optimiser has a scheduler; pass it as join(..., scheduler=...), which steps it. "
                    "In sync mode, one that the script steps itself goes into "
                    "state={'scheduler': scheduler}"
                )

    def name_idle_schedulers(self) -> None:
        for name in set(self.script.idle_schedulers()) - self._named:
            self._named.add(name)
            log.warning(
                "the scheduler in the script's %s has not been stepped; job.step() steps only those that "
                "are passed as join(..., scheduler=...)",
                name,
            )

    def lay_out(self, specs: Sequence[TensorSpec]) -> None:
        """Lays out the tensors of a view; or, with none, those that the script trains now."""
        optimizer = self.state.optimizer
        self.layout = self._layout_of(specs, exactly=bool(specs))
        travelling, groups = {id(param) for param in self.layout.params}, optimizer.group_numbers()
        staying = [own.tensor for own in self.tensors if id(own.tensor) not in travelling]
        self._waiting, self._group_count = (
            [own for own in staying if id(own) in groups],
            len(optimizer.groups),
        )
        self.gradients = Gradients(self.layout, optimizer, [own for own in staying if own.requires_grad])
        self.buffers = Buffers(self.layout, self._averaged, in_pieces=self.in_pieces)

    def thawed(self) -> tuple[TensorSpec, ...] | None:
        """Returns what steps must exchange from now on, if the script has begun to train a frozen tensor."""
        optimizer = self.state.optimizer
        if self.on_workers and len(optimizer.groups) != self._group_count:
            check_owned(self.tensors, optimizer.params())
            travelling, self._group_count = {id(param) for param in self.layout.params}, len(optimizer.groups)
            self._waiting = [param for param in optimizer.params() if id(param) not in travelling]
        if not any(param.requires_grad for param in self._waiting):
            return None
        if not self.on_workers:
            name = next(
                own.name for own in self.tensors for p in self._waiting if own.tensor is p and p.requires_grad
            )
            raise InputError(
                f"{name} has begun to train, and the servers do not hold it. Make it float32, and freeze it "
                "only at the top of the loop's body; or set cluster.update to workers"
            )
        return self._layout_of(self.layout.specs, exactly=False).specs

    @property
    def state_limit(self) -> int:
        """An object with more values than this cannot be an average of the model, so no step copies it."""
        return 2 * sum(own.tensor.numel() for own in self.tensors) + 4096

    def _layout_of(self, specs: Sequence[TensorSpec], *, exactly: bool) -> ModelLayout:
        groups, names = self.state.optimizer.group_numbers(), {spec.name for spec in specs}
        if exactly:
            tensors = [own for own in self.tensors if own.name in names]
        elif self.on_workers:
            tensors = for_workers(self.tensors, groups, names.union(self._averaged))
        else:
            tensors = for_servers(self.tensors, groups, self._participant.welcome.stored)
        room = BASE_BYTES if self.on_workers else self.state.room
        return ModelLayout(tensors, groups, room, on_workers=self.on_workers, known=specs)
