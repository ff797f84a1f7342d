"""The user's side of a PyTorch job: `join`, the loop over batches, and `step`."""

import logging
import math
import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import MAX_SKIPPED_IN_A_ROW, Model
from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.session import Session, Turn
from pscluster.worker.script.participant import Place
from pscluster.worker.torch.checksums import tensor_marks
from pscluster.worker.torch.embedding import tables_in
from pscluster.worker.torch.gradients import Gradients
from pscluster.worker.torch.layout import Inventory, clean
from pscluster.worker.torch.loader import Loader, count_samples
from pscluster.worker.torch.local_shard import Lone
from pscluster.worker.torch.loop_checks import check_loop, is_breaking
from pscluster.worker.torch.loop_state import LoopState
from pscluster.worker.torch.optimizer import Optimizer, ServedOptimizer
from pscluster.worker.torch.pull import Replica
from pscluster.worker.torch.push import Sender
from pscluster.worker.training.batch_split import Piece

if TYPE_CHECKING:
    from pscluster.worker.torch.tables import ModelTables

log = logging.getLogger(__name__)

MAX_OVERFLOWS_IN_A_ROW = 60
"""With a scaler. That is enough to halve any scale in use down to nothing."""


def _weight(value: Any) -> float:
    weight = float(value)
    if not 0 <= weight < 1e20:
        raise InputError(f"a weight must be a finite number, and at least 0, not {weight}")
    return weight


def _wrap(optimizer: torch.optim.Optimizer, place: Place) -> Optimizer:
    if place.sync.mode == "local":
        return Optimizer(optimizer)
    try:
        return ServedOptimizer(optimizer)
    except InputError as error:
        if isinstance(place.session, Session):
            raise
        plain = Optimizer(optimizer)
        log.warning("this trains alone, but ps-launch would refuse it: %s", error)
        return plain


class Job:
    """Equivalent to one process that runs the same loop on whole batches. Made by `join`."""

    def __init__(
        self,
        place: Place,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        clip_norm: float | None,
        scaler: torch.amp.GradScaler | None,
        overlap: bool,
    ) -> None:
        if clip_norm is not None and not 0 < clip_norm < math.inf:
            raise InputError(f"clip_norm must be a number above 0, or None, not {clip_norm}")
        self._model, self._overlap = model, overlap
        self._clip_norm = None if clip_norm is None else float(clip_norm)
        self._place, self._optimizer = place, _wrap(optimizer, place)
        self._state = LoopState(model, self._optimizer, scheduler, scaler)
        self._inventory = Inventory(model, optimizer, self._state.room)
        self._state.dump()
        self._optimizer.guard()
        self._lone: Lone | None = None
        self._tables: ModelTables | None = None
        if modules := tables_in(model):
            from pscluster.worker.torch import tables  # Here, since its kernels take time to load.

            self._tables = self._state.tables = tables.ModelTables(modules, place, self._state)
        self._samples: int | None = None
        """Of the pass that has been handed out, until its `step`."""
        self._inspected = self._overlapping = False

    @property
    def steps_done(self) -> int:
        """The number of steps behind the model's present values. It falls if the job goes back."""
        return self._place.steps_done

    @property
    def epoch(self) -> int:
        """The number of whole passes over the data behind the model's present values."""
        return self.steps_done // self._place.steps_per_epoch if self._place.model else 0

    @property
    def is_chief(self) -> bool:
        """True on exactly one worker, which in sync mode sees every step. A failure may move it."""
        return self._place.is_chief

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
        if self._place.model is not None:
            raise InputError(
                "job.batches covers the whole job, so call it once; for several passes give epochs="
            )
        samples, state, place = count_samples(dataset, options), self._state, self._place
        train = place.train(
            batch=batch, steps=steps, epochs=epochs, micro_batch=micro_batch, seed=seed, shuffle=shuffle
        )
        if drop_last and samples < train.batch:
            raise InputError(f"drop_last leaves nothing of {samples} samples in batches of {train.batch}")
        loader = Loader(place, dataset, train, options)
        self._inventory = inventory = Inventory(self._model, self._optimizer.inner, state.room)
        model = Model(
            inventory.specs,
            self._optimizer.rule.name,
            train.total_steps(samples - samples % train.batch * drop_last),
            train.batch,
            samples,
            train.seed,
            self._clip_norm,
            setup=state.begin() + (self._tables.begin() if self._tables else ""),
            max_skipped=MAX_OVERFLOWS_IN_A_ROW if state.scaler else MAX_SKIPPED_IN_A_ROW,
            tables=self._tables.specs if self._tables else (),
            shuffle=train.shuffle,
            last_batch="dropped" if drop_last else "short",
        )
        inner = self._optimizer.inner
        self._gradients = Gradients(inventory, keep_sparse=isinstance(inner, torch.optim.SparseAdam))
        self._replica = Replica(inventory, state, inner, place.sync)
        if isinstance(place.session, Session):
            self._sender = Sender(place.session, inventory, state, self._gradients, self._replica, place.sync)
        initial = inventory.pack(state.dump())  # Kept, for a job that has to go back to its start.
        marks = (*tensor_marks(self._model), *loader.marks()) if place.has_peers else ()
        self._joined(place.join(model, lambda: initial, marks, mirror=self._replica, holder=self._hold))
        return self._loop(loader)

    def weigh(self, weight: Any) -> None:
        """Gives `step`'s weight ahead of `backward()`, as `overlap=True` needs."""
        self._require_pass("weigh")
        if self._overlapping and self._sender.under_way:
            raise InputError("with overlap=True, call job.weigh() before backward()")
        self._weight = _weight(weight)
        if self._overlapping:
            self._sender.weight = self._weight

    def step(self, loss: Any = None, *, weight: Any = None, closure: Callable[[], Any] | None = None) -> bool:
        """In place of `optimizer.step()`, `scheduler.step()`, the scaler's steps and `zero_grad()`.

        `.grad` must be of a mean loss: over the batch's samples, or over `weight` things such as tokens.
        Returns False after a micro-batch, and after a step that will be done again. `closure` is passed to
        an optimiser that this worker runs itself, such as L-BFGS in local mode.
        """
        samples, self._closure = self._require_pass("step"), closure
        if closure and isinstance(self._optimizer, ServedOptimizer):
            raise InputError("the servers' optimisers take no closure; remove it")
        weight = self._weight if weight is None else _weight(weight)
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise InputError(f"loss= takes one number, not a tensor of shape {list(loss.shape)}")
        if not self._inspected:
            self._inspected = True
            check_loop(sys._getframe(1), self._state.scaler)
        if weight:
            self._check_backward()
        if self._last_pass and not self._turn.view.solo:
            self._check_last_pass(weight)
        self._samples = None
        self._step_samples += samples
        self._state.note_modes()
        if weight and loss is not None:
            self._losses.append((loss.detach() if isinstance(loss, Tensor) else float(loss), weight))
        if self._tables:
            self._tables.end_pass(weight)
        if not self._last_pass:
            if self._state.unscaled():
                raise InputError("job.step() unscales the gradients; remove scaler.unscale_()")
            self._gradients.set_aside(weight)
            return False
        before = self.steps_done
        self._complete(weight)
        self._place.between_steps = self.steps_done > before
        return self._place.between_steps

    def log(self, **figures: Any) -> None:
        """Records numbers about the model as it is now. Several workers' values for a step are averaged."""
        self._place.log(figures)

    def save(self, path: str | os.PathLike[str]) -> None:
        """On the chief, writes the model's `state_dict` as a safetensors file, whole or not at all.

        Embedding tables go to the folder of the same name, with `.tables` in place of any `.safetensors`.
        """
        if not self.is_chief:
            return
        if self._lone:
            self._lone.check()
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

    def _joined(self, model: Model) -> None:
        """`model` is as the servers know it."""

    def _hold(self, member_id: str, model: Model, plan: Plan) -> Lone:
        kind: type[Lone] = Lone
        if self._tables:
            from pscluster.worker.torch import tables

            kind = tables.LoneWithTables
        self._lone = kind(member_id, model, plan, self._inventory, self._optimizer, self._state)
        return self._lone

    def _loop(self, loader: Loader) -> Iterator[Any]:
        place, session = self._place, self._place.session
        self._advance()
        self._decorrelate()
        if self._tables:
            self._tables.connect()
        try:
            while not place.done:
                turn = self._turn
                if not turn.view.solo:
                    session.begin("computing")
                pieces = self._begin_turn(turn)
                if not pieces:
                    self._sit_out(turn)
                    continue
                self._step_samples, self._losses = 0, list[tuple[Any, float]]()
                for part, last, batch in loader.read(turn, pieces):
                    self._begin_pass(turn, len(part.positions), last)
                    yield batch
                    if self._samples is not None:
                        raise InputError(
                            "every batch needs its job.step(); to leave one out, call job.step(weight=0)"
                        )
                    place.between_steps = False
                    if self._turn is not turn:  # A view change has cut a period short.
                        break
                if self._state.glance() != self._settled:
                    raise InputError(
                        "a rate, the scheduler or requires_grad was changed after job.step(), where a "
                        "checkpoint or a worker that joins would miss it. job.step() steps the scheduler "
                        "itself; make other changes at the top of the loop's body"
                    )
        except GeneratorExit:
            if is_breaking(sys._getframe().f_back):
                place.break_off()
            elif self._lone and self._turn.view.solo and not place.between_steps:
                self._lone.take_back()
            raise
        finally:
            self._samples = None
            loader.close()
            if self._overlapping:
                self._sender.listening = False
            if self._lone and self._turn.view.solo and not self._lone.failed:
                self._lone.check()
                if isinstance(session, Session):
                    self._lone.keep()

    def _decorrelate(self) -> None:
        """Workers with one seed would drop the same units, and a restart would repeat its first masks.

        Python's `random` stays in step on all workers, since a loop draws from it once for a whole batch.
        """
        if (key := self._place.own_seed(torch.initial_seed())) is not None:
            torch.manual_seed(key)
            np.random.seed(key >> 24)
        if self._turn.step:
            random.seed(f"{random.random()} {self._turn.step}")

    def _begin_turn(self, turn: Turn) -> list[Piece]:
        return self._place.work.of(turn)

    def _begin_pass(self, turn: Turn, samples: int, last: bool) -> None:
        self._samples, self._weight, self._last_pass = samples, float(samples), last
        self._gradients.clear()
        self._overlapping = False
        if last and not turn.view.solo:
            self._before_last_pass(turn)

    def _before_last_pass(self, turn: Turn) -> None:
        self._overlapping = self._overlap and not turn.skipped
        self._sender.open(turn, self._weight, overlap=self._overlapping)

    def _check_last_pass(self, weight: float) -> None:
        assert isinstance(self._place.session, Session)
        self._replica.audit(self._turn, self._place.session)
        self._sender.check_unchanged(weight)

    def _complete(self, weight: float) -> None:
        """Ends the step, and waits for the next turn."""
        turn = self._turn
        self._finish(turn, weight)
        self._advance()
        if self._place.done:
            return
        if not self._turn.view.solo:
            self._place.session.begin("evaluating")
        elif self._turn.step == turn.step and self._turn.skipped:
            self._finish(self._turn, 0)  # Nothing was restored, so the loop's body must not run again.
            self._advance()

    def _require_pass(self, method: str) -> int:
        if self._samples is None:
            raise InputError(
                f"job.{method}() belongs inside the loop over job.batches(), once for each batch"
            )
        return self._samples

    def _check_backward(self) -> None:
        if all(param.grad is None for param in reversed(self._inventory.params)):
            raise InputError(
                "no parameter has a gradient; call loss.backward() before job.step(), with no zero_grad() "
                "between them. To leave a batch out, call job.step(weight=0)"
            )
        self._state.check_scaled()

    def _finish(self, turn: Turn, weight: float) -> None:
        total = self._gradients.held_weight + weight
        if self._tables:
            self._tables.push(turn)
        if self._lone and turn.view.solo:
            if not weight:
                self._gradients.clear()
            grads = self._gradients.complete(self._inventory.optimized, weight)
            self._lone.grads, self._lone.closure = list(grads.values()), self._closure
            self._report(turn, (), total)
        else:
            self._report(turn, self._sender.close(weight), total)

    def _report(self, turn: Turn, hyper: Hyper, total: float) -> None:
        skipped = turn.skipped
        loss: Any = None
        if self._losses and not skipped and isinstance(self._place.session, Session):
            total = sum(part for _, part in self._losses)
            loss = self._losses[0][0]
            if len(self._losses) > 1:
                loss = sum(value * (part / total) for value, part in self._losses)
            if isinstance(loss, Tensor):
                lone = self._lone if loss.is_cuda and turn.view.solo else None
                loss = lone.readings.of(loss) if lone else float(loss)
        absent = range(len(self._inventory.specs) if skipped else 0)
        self._place.session.finish(turn, self._step_samples, loss, hyper, absent, total)

    def _idle_options(self) -> Hyper:
        return self._optimizer.hyper()

    def _sit_out(self, turn: Turn) -> None:
        session, hyper = self._place.session, self._idle_options()
        session.push(turn, session.plan.chunks, 0, hyper)
        session.finish(turn, 0, None, hyper)
        self._advance()

    def _advance(self) -> None:
        self._gradients.reset()
        self._turn: Turn = self._place.next_turn()
        if not self._turn.view.solo:
            self._replica.settle(self._turn)
        self._settled = self._state.glance()
