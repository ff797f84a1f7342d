"""The user's side of a PyTorch job: the loop over batches, and `step`."""

import logging
import math
import os
import random
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import MAX_SKIPPED_IN_A_ROW, Model
from pscluster.common.protocol.modes import MODES
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.batches import ScriptBatches
from pscluster.worker.torch.data.checksums import tensor_marks
from pscluster.worker.torch.data.loader import ScriptLoader, count_samples, subset_checksum
from pscluster.worker.torch.embedding import tables_in
from pscluster.worker.torch.learner import TorchLearner
from pscluster.worker.torch.local_sgd import LocalTorchLearner
from pscluster.worker.torch.loop_checks import check_loop
from pscluster.worker.torch.state.layout import ModelLayout, clean
from pscluster.worker.torch.state.loop_state import LoopState
from pscluster.worker.torch.state.optimizer import Optimizer, ServedOptimizer
from pscluster.worker.training.loop import StepLoop

if TYPE_CHECKING:
    from pscluster.worker.torch.tables import ModelTables

log = logging.getLogger(__name__)

MAX_OVERFLOWS_IN_A_ROW = 60
"""So many steps in a row may overflow under a scaler. That halves any scale in use down to nothing."""


def _weight(value: Any) -> float:
    weight = float(value)
    if not 0 <= weight < 1e20:
        raise InputError(f"a weight must be a finite number, and at least 0, not {weight}")
    return weight


def _wrap(optimizer: torch.optim.Optimizer, participant: Participant) -> Optimizer:
    if MODES[participant.sync.mode].has_periods:
        return Optimizer(optimizer)
    try:
        return ServedOptimizer(optimizer)
    except InputError as error:
        if isinstance(participant.session, Session):
            raise
        plain = Optimizer(optimizer)
        log.warning("this trains alone, but ps-launch would refuse it: %s", error)
        return plain


class Job:
    """Equivalent to one process that runs the same loop on whole batches. Made by `join`."""

    # `batches` sets these.
    _loop: StepLoop
    _learner: TorchLearner

    def __init__(
        self,
        participant: Participant,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        clip_norm: float | None,
        scaler: torch.amp.GradScaler | None,
        overlap: bool,
    ) -> None:
        if clip_norm is not None and not 0 < clip_norm < math.inf:
            raise InputError(f"clip_norm must be a number above 0, or None, not {clip_norm}")
        self._participant, self._model, self._overlap = participant, model, overlap
        wrapped = _wrap(optimizer, participant)
        self._tables: ModelTables | None = None
        if isinstance(model, nn.Module) and (modules := tables_in(model)):
            from pscluster.worker.torch import tables  # Here, since its kernels take time to load.

            self._tables = tables.ModelTables(modules, participant)
        self._state = LoopState(model, wrapped, scheduler, scaler, clip_norm=clip_norm, tables=self._tables)
        ModelLayout(model, optimizer, self._state.room)  # This and the next line refuse what cannot be sent.
        self._state.dump()
        wrapped.guard()
        self._in_pass = False
        """Whether a batch has been handed out, and has not had its `step` yet."""
        self._step_ended = self._inspected = False
        self._settled: object = None
        """What `LoopState.glance` gave when the last `step` brought a new version."""

    @property
    def steps_done(self) -> int:
        """The number of steps behind the model's present values. It falls if the job goes back."""
        return self._participant.steps_done

    @property
    def epoch(self) -> int:
        """The number of whole passes over the data behind the model's present values."""
        return self.steps_done // self._participant.steps_per_epoch if self._participant.loop else 0

    @property
    def is_chief(self) -> bool:
        """True on exactly one worker, which in sync mode sees every step. A failure may move it."""
        return self._participant.is_chief

    def batches(
        self,
        dataset: Any,
        *,
        batch: int | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        micro_batch: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """This worker's part of every step of the whole job. The model has each step's values by then.

        The job's `train` keys win over the arguments of the same name. `options` are a DataLoader's.
        """
        participant, state = self._participant, self._state
        if participant.loop:
            raise InputError(
                "job.batches covers the whole job, so call it once; for several passes give epochs="
            )
        samples = count_samples(dataset, options)
        train = participant.train(
            batch=batch, steps=steps, epochs=epochs, micro_batch=micro_batch, seed=seed, shuffle=shuffle
        )
        if drop_last and samples < train.batch:
            raise InputError(f"drop_last leaves nothing of {samples} samples in batches of {train.batch}")
        loader = ScriptLoader(participant, dataset, train, options)
        layout = ModelLayout(self._model, state.optimizer.inner, state.room)
        participant.declare(self._describe(layout, train, dataset, drop_last))
        kind = LocalTorchLearner if MODES[participant.sync.mode].has_periods else TorchLearner
        learner = self._learner = kind(
            participant, layout, state, loader, self._tables, overlap=self._overlap
        )
        initial = layout.pack(state.dump())  # It is kept, in case the job has to go back to its start.
        marks = (*tensor_marks(self._model), *loader.marks()) if participant.has_peers else ()
        self._loop = participant.join(
            learner, lambda: initial, marks, mirror=learner.puller, holder=learner.make_shard
        )
        return ScriptBatches(self._passes(loader), participant, self._leave_loop)

    def weigh(self, weight: Any) -> None:
        """Gives `step`'s weight ahead of `backward()`, as `overlap=True` needs."""
        self._require_pass("weigh")
        self._learner.weigh(_weight(weight))

    def step(self, loss: Any = None, *, weight: Any = None, closure: Callable[[], Any] | None = None) -> bool:
        """In place of `optimizer.step()`, `scheduler.step()`, the scaler's steps and `zero_grad()`.

        `.grad` must be of a mean loss: over the batch's samples, or over `weight` things such as tokens.
        Returns False after a micro-batch, and after a step that will be done again. `closure` is passed to
        an optimiser that this worker runs itself, such as L-BFGS in local mode.
        """
        turn = self._require_pass("step")
        if closure and isinstance(self._state.optimizer, ServedOptimizer):
            raise InputError("the servers' optimisers take no closure; remove it")
        weight = None if weight is None else _weight(weight)
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise InputError(f"loss= takes one number, not a tensor of shape {list(loss.shape)}")
        if not self._inspected:
            self._inspected = True
            check_loop(sys._getframe(1), self._state.scaler)
        self._step_ended, self._in_pass = self._learner.end_pass(turn, loss, weight, closure), False
        if not self._step_ended:
            return False
        loop, before = self._loop, self.steps_done
        loop.end()
        following = loop.advance()
        again = following.step == turn.step and following.skipped and not loop.done
        if again and not self._learner.site.restores_skipped_steps:
            loop.begin()  # Nothing was rolled back, so the loop's body must not run for this step again.
            loop.end()
            following = loop.advance()
        self._learner.catch_up(loop.steps_done)
        self._settled = None if following is turn else self._state.glance()
        loop.pause()
        return self.steps_done > before

    def log(self, **figures: Any) -> None:
        """Records numbers about the model as it is now. Several workers' values for a step are averaged."""
        self._participant.log(figures)

    def save(self, path: str | os.PathLike[str]) -> None:
        """On the chief, writes the model's `state_dict` as a safetensors file, whole or not at all.

        Embedding tables go to the folder of the same name, with `.tables` in place of any `.safetensors`.
        """
        if not self.is_chief:
            return
        self._learner.site.check_finite()
        tensors = {
            clean(name): value.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, value in self._model.state_dict().items()
        }
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        if self._tables:
            self._tables.save(target.with_name(f"{target.name.removesuffix('.safetensors')}.tables"))
        try:
            save_file(tensors, partial, {"format": "pt"})
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _describe(self, layout: ModelLayout, train: TrainSpec, dataset: Any, drop_last: bool) -> Model:
        state, tables, samples = self._state, self._tables, len(dataset)
        used = samples - samples % train.batch if drop_last else samples
        return Model(
            layout.specs,
            state.optimizer.rule.name,
            train.total_steps(used),
            train.batch,
            samples,
            train.seed,
            state.clip_norm,
            setup=state.begin() + (tables.begin() if tables else ""),
            max_skipped=MAX_OVERFLOWS_IN_A_ROW if state.scaler else MAX_SKIPPED_IN_A_ROW,
            tables=tables.specs if tables else (),
            shuffle=train.shuffle,
            last_batch="dropped" if drop_last else "short",
            subset=subset_checksum(dataset),
        )

    def _passes(self, loader: ScriptLoader) -> Generator[Any, None, None]:
        """Yields the samples of each pass. The script's call of `step` in between ends that pass."""
        loop, learner = self._loop, self._learner
        loop.advance()
        self._decorrelate()
        if self._tables:
            self._tables.connect()
        try:
            while loop.begin():
                learner.catch_up(loop.steps_done)
                self._step_ended = False
                while not self._step_ended:
                    batch, self._in_pass = learner.next_pass(loop.advance()), True
                    yield batch
                    self._check_body()
        finally:
            loader.close()

    def _check_body(self) -> None:
        if self._in_pass:
            raise InputError("every batch needs its job.step(); to leave one out, call job.step(weight=0)")
        if self._step_ended and self._settled is not None and self._state.glance() != self._settled:
            raise InputError(
                "a rate, the scheduler or requires_grad was changed after job.step(), where a "
                "checkpoint or a worker that joins would miss it. job.step() steps the scheduler "
                "itself; make other changes at the top of the loop's body"
            )

    def _leave_loop(self, raised: bool) -> None:
        raised_in_pass, self._in_pass = raised and not self._loop.between_steps, False
        if self._loop.view:
            self._learner.site.leave_loop(raised_in_pass=raised_in_pass)

    def _decorrelate(self) -> None:
        """Gives this worker its own random numbers, or all workers and restarts would drop the same units.

        Python's `random` stays in step on all workers, since a loop draws from it once for a whole batch.
        """
        if (key := self._participant.own_seed(torch.initial_seed())) is not None:
            torch.manual_seed(key)
            np.random.seed(key >> 24)
        if self.steps_done:
            random.seed(f"{random.random()} {self.steps_done}")

    def _require_pass(self, method: str) -> Turn:
        if not self._in_pass:
            raise InputError(
                f"job.{method}() belongs inside the loop over job.batches(), once for each batch"
            )
        return self._loop.advance()
