"""One of the job's steps, with Lightning's hooks for each of the batches that it accumulates."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.outputs import Outputs
from pscluster.worker.torch.frameworks.lightning.package import package_of, replaced
from pscluster.worker.torch.frameworks.lightning.state import TrainerState
from pscluster.worker.torch.frameworks.lightning.tally import Tally

_ONE_STEP = "the module's optimizer_step must call optimizer.step(closure=optimizer_closure), and only once"


class _Void(BaseException):
    """Leaves the script's `optimizer_step` or `training_step`, since the step will be done again."""


class Steps:
    """Takes the place of the `advance` of Lightning's epoch loop.

    The hooks at a batch's start run before its passes. Those at its end, the counters and the logs wait until
    the step is certain. For all batches but the last, that is just before the optimiser runs.
    """

    def __init__(
        self,
        trainer: Any,
        driver: Driver,
        state: TrainerState,
        outputs: Outputs,
        on_certain: Callable[[], None],
    ) -> None:
        """`on_certain` is called once in each step, when that can no longer be taken back."""
        self._trainer, self._driver, self._state, self._outputs = trainer, driver, state, outputs
        self._on_certain, self._call = on_certain, package_of(trainer).trainer.call
        self._module, self._epoch = trainer.lightning_module, trainer.fit_loop.epoch_loop
        self._tally = Tally(trainer, driver)
        self._batch: Any = None
        """The samples of this worker's latest pass."""
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}
        """For the step's batches, this worker's last samples, and what `training_step` returned for them."""
        self._loss: Tensor | None = None
        self._part = 0
        """Which of the step's batches the open pass is in."""
        self._size = self._begun = self._ended = self._told = self._turns = 0
        """How many batches the step has; how many have had each hook; and the most that were announced."""
        self._is_certain = self._has_computed = False

    @property
    def has_batch(self) -> bool:
        return self._batch is not None

    def run_pass(self, samples: Any, size: int) -> bool:
        """Returns whether the pass has ended a step of `size` batches. `end_step` must follow then."""
        trainer, place = self._trainer, self._driver.place
        if place.is_first:
            self._told = self._told if self._state.begin_step() else 0
            self._tally.begin_step()
            self._size, self._begun, self._ended, self._turns = size, 0, 0, 0
            self._seen, self._is_certain = {}, False
        self._part = min(place.part, size - 1)
        samples = trainer.precision_plugin.convert_input(samples)
        samples = self._module._on_before_batch_transfer(samples, dataloader_idx=0)
        self._batch = self._call._call_strategy_hook(trainer, "batch_to_device", samples, dataloader_idx=0)
        self._has_computed = False
        try:
            self._begin_batches(self._part)
            self._tally.begin_pass()
            self._begin_batch(self._part, self._batch)
            with trainer.profiler.profile("run_training_batch"):
                return self._automatic() if self._module.automatic_optimization else self._manual()
        except _Void:
            self._module._current_fx_name = None
            return False
        finally:
            self._tally.drop_pass()

    def end_step(self, *, ends_stream: bool = False) -> None:
        """Ends the step's last batch."""
        self._end_earlier_batches()
        is_last = self._epoch.batch_progress.current.ready + 1 >= self._trainer.num_training_batches
        self._end_batch(self._size - 1, is_last=is_last or ends_stream)
        self._ended = 0

    def follow(self, size: int) -> None:
        """Outside sync mode, this counts a step that another worker has taken, and calls its hooks."""
        self._tally.begin_step()
        self._size, self._begun, self._told, self._seen = size, 0, 0, {}
        self._begin_batches(size)
        self.end_step()

    def discard(self) -> None:
        """Leaves a step uncounted, since the job has gone back and the counters are ahead of it."""
        self._state.end_step()
        self._ended = 0

    def note_loss(self, loss: Tensor) -> None:
        self._loss = loss.detach()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        """The strategy calls this for the script's or Lightning's `optimizer.step`."""
        result, is_automatic = closure(), self._module.automatic_optimization
        if is_automatic:
            if self._turns or not self._has_computed:
                raise InputError(_ONE_STEP)
            self._begin_batches(self._size)
            self._tally.send()
        clip = functools.partial(self._trainer.precision_plugin._after_closure, self._module, optimizer)

        def before_update() -> None:
            self._end_earlier_batches()
            with self.at(self._size - 1):
                clip()

        if not (self._step(before_update, None) if is_automatic else self._step(clip, optimizer)):
            raise _Void
        self._turns += 1
        return result

    # The passes.

    def _automatic(self) -> bool:
        if not self._driver.place.is_last:
            self._compute()
            return self._step(None, None)
        trainer = self._trainer
        index = self._epoch.batch_progress.current.ready + self._size - 1
        arguments = trainer.current_epoch, index, trainer.strategy._lightning_optimizers[0], self._compute
        self._call._call_lightning_module_hook(trainer, "optimizer_step", *arguments)
        if not self._turns:
            raise InputError(_ONE_STEP)
        return True

    @torch.enable_grad()
    def _compute(self) -> Tensor | None:
        """Lightning would divide the loss by the number of batches. The job does that to the gradient."""
        trainer, part = self._trainer, self._part
        if self._has_computed:
            raise InputError(
                "an optimiser that computes the loss twice would see a part of the batch; use another"
            )
        with self.at(part) as index, self._tally.recording():
            arguments = self._epoch._build_kwargs(OrderedDict(), self._batch, index).values()
            output = self._call._call_strategy_hook(trainer, "training_step", *arguments)
            result = self._epoch.automatic_optimization.output_result_cls.from_training_step_output(output)
            if result.closure_loss is not None:
                loss = output if isinstance(output, Tensor) else output["loss"]
                self._call._call_strategy_hook(trainer, "backward", loss, trainer.optimizers[0])
            elif self._size > 1:
                raise InputError(
                    "training_step has returned None for one of the batches that a step accumulates; "
                    "return a loss times 0 instead"
                )
        self._loss, self._has_computed = result.loss, True
        self._seen[part] = self._batch, result.extra
        self._tally.end_pass(self._batch, self._loss)
        return self._loss

    def _manual(self) -> bool:
        """Each call of an optimiser's `step` is one of the job's steps. A batch has all of them or none."""
        place = self._driver.place
        if not (place.is_first and place.is_last):
            raise InputError(
                "manual optimisation needs each worker's part of a batch in one pass; remove "
                "train.micro_batch and train.pieces, or make the batch smaller"
            )
        with self.at(0) as index, self._tally.recording():
            output = self._epoch.manual_optimization.run(
                self._epoch._build_kwargs(OrderedDict(), self._batch, index)
            )
        if not self._turns:
            raise InputError(
                "with manual optimisation, every training_step must step an optimiser. To accumulate "
                "gradients, make the batch that much larger"
            )
        self._seen[0] = self._batch, output
        self._tally.end_pass(self._batch, output.get("loss"))
        return True

    def _step(self, before_update: Callable[[], None] | None, only: Any) -> bool:
        is_left_out = self._loss is None and self._module.automatic_optimization
        weight = 0.0 if is_left_out else None
        return self._driver.step(self._loss, weight=weight, before_update=before_update, optimizer=only)

    # The hooks.

    @contextlib.contextmanager
    def at(self, part: int) -> Iterator[int]:
        """Shows the script the counters of one of the step's batches, and yields that batch's index."""
        progress, ahead = self._epoch.batch_progress, part + 1 - self._ended
        index = progress.current.ready + ahead - 1
        with (
            replaced(progress.current, ready=index + 1),
            replaced(progress.total, ready=progress.total.ready + ahead),
            replaced(progress, is_last_batch=index + 1 == self._trainer.num_training_batches),
        ):
            yield index

    def _begin_batches(self, stop: int) -> None:
        """Begins the batches of which this worker has no part. Their hooks get a copy of its own samples."""
        for part in range(self._begun, stop):
            self._begin_batch(part, tree_map_only(Tensor, Tensor.clone, self._batch))

    def _begin_batch(self, part: int, batch: Any) -> None:
        """The hooks may edit the samples, so a batch's further passes have them too, to no other effect."""
        trainer, note = self._trainer, self._state.note() if part < self._begun else None
        quiet = self._outputs.muted() if part < self._told else contextlib.nullcontext()
        with self.at(part) as index, self._tally.recording(), quiet:
            self._call._call_callback_hooks(trainer, "on_train_batch_start", batch, index)
            answer = self._call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, index)
        if note:
            note.restore()
        if answer == -1:
            raise InputError(
                "on_train_batch_start has returned -1, and a job cannot end an epoch within a step; use "
                "limit_train_batches, or set trainer.should_stop"
            )
        self._begun, self._told = max(self._begun, part + 1), max(self._told, part + 1)

    def _end_earlier_batches(self) -> None:
        if not self._is_certain:
            self._is_certain = True
            self._state.end_step()
            self._on_certain()
            self._tally.receive()
            if self._module.automatic_optimization:
                with self.at(0):
                    self._epoch.automatic_optimization._on_before_zero_grad(self._trainer.optimizers[0])
        for part in range(self._ended, self._size - 1):
            self._end_batch(part, is_last=False)

    def _end_batch(self, part: int, *, is_last: bool) -> None:
        trainer, epoch, connector = self._trainer, self._epoch, self._trainer._logger_connector
        progress, is_automatic = epoch.batch_progress, self._module.automatic_optimization
        batch, output = self._seen.pop(part, (self._batch, {}))
        self._ended, progress.is_last_batch = part + 1, is_last
        progress.increment_ready()
        progress.increment_started()
        connector.on_batch_start(batch)
        if (loss := self._tally.replay(part)) is not None:
            output = output | {"loss": loss / trainer.accumulate_grad_batches}
        if is_automatic and self._ended == self._size:
            counter = epoch.automatic_optimization.optim_progress.optimizer.step
            counter.increment_ready()
            counter.increment_completed()
        progress.increment_processed()
        epoch.update_lr_schedulers("step", update_plateau_schedulers=False)
        if is_last:
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self._call._call_callback_hooks(trainer, "on_train_batch_end", output, batch, epoch.batch_idx)
        self._call._call_lightning_module_hook(trainer, "on_train_batch_end", output, batch, epoch.batch_idx)
        connector.on_batch_end()
        progress.increment_completed()
        connector.update_train_step_metrics()
