"""A Trainer's epochs on the job's loop. Its counters and callbacks move only with the steps that count."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset, SequentialSampler

from pscluster.common.errors import InputError
from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.transformers.events import Events
from pscluster.worker.torch.frameworks.transformers.passes import Passes
from pscluster.worker.torch.frameworks.transformers.record import Position, Record

NO_EPOCH = -1


class Plan(NamedTuple):
    """What the Trainer passes to its `_run_epoch`."""

    model: Any
    train_dataloader: Any
    steps_in_epoch: int
    """The loader's length in batches, or for a stream an upper bound."""
    num_update_steps_per_epoch: int
    ignore_keys_for_eval: Any
    start_time: float
    epochs_trained: int
    steps_trained_in_current_epoch: int


class Epochs:
    """Owns one call of `trainer.train()`.

    All epochs are one loop of the job if their order depends only on their number. Otherwise each has its
    own, and so have those after one that a callback has cut short.
    """

    def __init__(self, trainer: Any, driver: Driver, events: Events, plan: Plan, export: str | None) -> None:
        self._trainer, self._driver, self._events, self._plan = trainer, driver, events, plan
        self._loader = getattr(plan.train_dataloader, "base_dataloader", plan.train_dataloader)
        self._is_stream = isinstance(self._loader.dataset, IterableDataset)
        sampler = getattr(self._loader.batch_sampler, "sampler", self._loader.batch_sampler)
        follows_epoch = hasattr(sampler, "set_epoch") or isinstance(sampler, SequentialSampler)
        self._is_one_loop = not self._is_stream and (follows_epoch or not driver.shares_steps)
        self._accumulate = trainer.args.gradient_accumulation_steps
        self._at = Position(plan.epochs_trained, plan.steps_trained_in_current_epoch)
        self.passes = Passes(trainer, driver, plan.model)
        self.record = Record(trainer, driver, self._at)
        self._has_begun = self._has_updated = False
        self._attempted: int | None = None
        """The step whose callbacks have last been told that it begins."""
        self._refusal = ""
        """Why the Trainer's own checkpoint is not loaded. That is no fault if the job is under way."""
        self._batches, self._rate = 0, None
        self._norm: Any = None
        """The present step's number of accumulated batches, its rate, and its gradient's norm."""
        self._loss: Any = 0.0
        scheduler, state = trainer.lr_scheduler, {"Trainer": self.record}
        if (
            follows_figures := isinstance(scheduler, ReduceLROnPlateau)
            or type(scheduler).__name__ == "GreedyLR"
        ):
            if not driver.shares_steps:
                raise InputError(
                    f"{type(scheduler).__name__} needs workers that evaluate together; set sync.mode to sync"
                )
            state["scheduler"] = scheduler
        plan.model.train()  # Workers compare their layers' modes, and a joiner has not evaluated.
        driver.join(
            trainer.model,
            [trainer.optimizer],
            [] if follows_figures else [scheduler],
            scaler=trainer.accelerator.scaler,
            clip_norm=max(trainer.args.max_grad_norm or 0, 0) or None,
            state=state,
            export=export or ("trained" if hasattr(trainer.model, "peft_config") else "all"),
            # Accelerate cannot tell that a fused optimiser has skipped a step.
            overflow_holds_schedule=not getattr(trainer.optimizer, "_step_supports_amp_scaling", False),
        )

    def run(self, loads: Sequence[Callable[[], None]], lacks_checkpoint: object) -> None:
        """`loads` restore the optimiser from the Trainer's own checkpoint. A joiner's is overruled later."""
        driver, at = self._driver, self._at
        if loads and not driver.on_workers:
            self._refusal = (
                "resume_from_checkpoint needs workers that run the optimiser, in sync mode; "
                "otherwise go on from a job's own checkpoint, with ps-launch --resume"
            )
            loads, at.epoch, at.batches = (), 0, 0
        elif lacks_checkpoint:
            folder = self._trainer.args.output_dir if lacks_checkpoint is True else lacks_checkpoint
            self._refusal = (
                f"resume_from_checkpoint finds no whole checkpoint in {folder}; correct it, or remove it"
            )
        if self._refusal and driver.is_chief and driver.is_new_run and not driver.has_joined:
            raise InputError(self._refusal)
        try:
            self._open_loop(at.epoch)
            for load in loads:
                load()
            while (epoch := self._run_loop()) != NO_EPOCH:
                self._is_one_loop = False
                self._open_loop(epoch)
        except BaseException:
            driver.close_loop(raised=True)
            raise

    def _open_loop(self, epoch: int) -> None:
        plan, at, state = self._plan, self._at, self._trainer.state
        grouping = Grouping(
            self._accumulate, most_batches=plan.steps_in_epoch, skip=at.batches // self._accumulate
        )
        grouping.steps_to_go = lambda _: self._trainer.state.max_steps - self._trainer.state.global_step
        at.is_cut = at.has_steps = False
        if self._is_stream:
            self._set_epoch(epoch)
            return self._driver.open_loop(self._loader, grouping, steps=state.max_steps)
        if self._is_one_loop:
            grouping.skip += at.epoch * plan.num_update_steps_per_epoch
            grouping.on_epoch = self._set_epoch
            return self._driver.open_loop(self._loader, grouping, steps=state.max_steps)
        grouping.on_epoch = lambda _: self._set_epoch(epoch)
        return self._driver.open_loop(self._loader, grouping)

    def _set_epoch(self, epoch: int) -> None:
        if hasattr(self._plan.train_dataloader, "set_epoch"):
            self._plan.train_dataloader.set_epoch(epoch)

    def _run_loop(self) -> int:
        """Returns the epoch with which another loop must begin, or `NO_EPOCH`."""
        driver, at = self._driver, self._at
        while not at.is_cut and (found := driver.next_pass()):
            if driver.place.is_first:
                self._catch_up()
                if self._is_over():  # A resumed run may have stopped early.
                    break
                at.is_cut = False
                self._begin_step()
            if self.passes.compute(found[0], self._before_update):
                self._end_step()
        driver.close_loop()
        if not driver.job.caught_up:
            self._events.follow_role()
            return driver.decided(NO_EPOCH)
        self._catch_up()
        self._count_to(self._job_step())
        if at.in_epoch:
            self._end_epoch(goes_on=True)
        has_more = at.is_cut or (at.has_steps and not self._is_one_loop)
        return driver.decided(
            at.epoch if has_more and not (self._is_over() or driver.is_at_limit) else NO_EPOCH
        )

    def _is_over(self) -> bool:
        state = self._trainer.state
        is_done = state.global_step >= state.max_steps or self._at.epoch >= state.num_train_epochs
        return is_done or self._at.is_stopped

    def _job_step(self) -> int:
        return self._trainer.state.global_step if self._driver.shares_steps else self._driver.job.steps_done

    def _catch_up(self) -> None:
        """Comes whenever the job may have loaded a state, or made this worker the chief."""
        trainer, driver, at = self._trainer, self._driver, self._at
        if not self._has_begun:
            self._has_begun = True
            if self._refusal and not (
                driver.job.steps_done or (driver.on_workers and self.record.was_loaded)
            ):
                raise InputError(self._refusal)
            if not driver.shares_steps:
                trainer.state.global_step = trainer._globalstep_last_logged = step = driver.job.steps_done
                trainer._initial_global_step = step
                at.epoch, steps = divmod(step, self._plan.num_update_steps_per_epoch)
                at.batches, at.in_epoch = steps * self._accumulate, steps > 0
            self._events.begin()
        if self._events.follow_role() and self.record.lacks_checkpoint:
            trainer._save_checkpoint(self._plan.model, None)

    def _fire(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def _begin_step(self) -> None:
        step = self._trainer.state.global_step
        self.record.begin_step()
        with self._events.repeating(self._attempted == step):
            if not self._at.in_epoch:
                self._fire("on_epoch_begin")
            self._fire("on_step_begin")
        self._attempted, self._has_updated = step, False
        self._batches = len(self._driver.place.parts)
        self._rate, self._norm = self._trainer._get_learning_rate(), None

    def _before_update(self) -> None:
        """Comes when `.grad` is the whole step's; or, if it never is on this worker, after the step."""
        trainer, self._has_updated = self._trainer, True
        for _ in range(self._batches - 1):
            self._fire("on_substep_end")
        if any(
            param.grad is not None for group in trainer.optimizer.param_groups for param in group["params"]
        ):
            norm = (
                trainer._clip_grad_norm(self._plan.model) if (trainer.args.max_grad_norm or 0) > 0 else None
            )
            self._norm = trainer._get_grad_norm(self._plan.model, grad_norm=norm)
        self._fire("on_pre_optimizer_step")

    def _end_step(self) -> None:
        driver, at = self._driver, self._at
        self.record.end_step()
        self._events.follow_role()
        if not self._has_updated:
            self._before_update()
            self._norm = math.nan if driver.on_workers else None  # The gradient was not finite.
        self._fire("on_optimizer_step")
        at.in_epoch, at.learning_rate, at.grad_norm = True, self._rate, self._norm
        self._loss = self._loss if driver.loss is None else driver.loss
        at.has_steps = True
        self.passes.count_step()
        self._count_to(self._job_step() + driver.shares_steps)

    def _count_to(self, last: int) -> None:
        """Outside sync mode, the job may have taken several steps in this worker's one."""
        trainer, at, plan = self._trainer, self._at, self._plan
        state, may_stop = trainer.state, self._driver.shares_steps or self._driver.is_chief
        while state.global_step < last and not at.is_cut:
            if not at.in_epoch:
                self._fire("on_epoch_begin")
            self._add_loss()
            batches = self._batches if self._driver.shares_steps else self._accumulate
            at.batches, at.in_epoch = min(at.batches + batches, plan.steps_in_epoch), True
            state.global_step, state.epoch = (
                state.global_step + 1,
                at.epoch + at.batches / plan.steps_in_epoch,
            )
            self._fire("on_step_end")
            is_whole = at.batches == plan.steps_in_epoch
            if state.global_step == last or is_whole:
                self._log_save_evaluate()
            control = trainer.control
            if control.should_epoch_stop and not (is_whole or self._driver.shares_steps):
                raise InputError("a callback can cut an epoch short only in sync mode; set sync.mode to sync")
            if is_whole or control.should_epoch_stop or (control.should_training_stop and may_stop):
                self._end_epoch(goes_on=is_whole or control.should_epoch_stop)
                at.is_cut = not is_whole or at.is_stopped

    def _add_loss(self) -> None:
        trainer = self._trainer
        loss, total = torch.as_tensor(self._loss), trainer._tr_loss
        if trainer.args.logging_nan_inf_filter:  # The mean so far takes its place.
            mean = total / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
            loss = (
                torch.where(loss.isfinite(), loss, mean)
                if loss.is_cuda
                else loss
                if math.isfinite(loss)
                else mean
            )
        total += loss

    def _end_epoch(self, *, goes_on: bool) -> None:
        """Unless it `goes_on` to the next epoch, a resume with more steps will finish this one."""
        trainer, at, driver = self._trainer, self._at, self._driver
        self._fire("on_epoch_end")
        self._log_save_evaluate()
        at.in_epoch = False
        if goes_on:
            at.epoch, at.batches = at.epoch + 1, 0
        is_early = trainer.state.global_step < trainer.state.max_steps
        at.is_stopped = (
            trainer.control.should_training_stop and is_early and (driver.shares_steps or driver.is_chief)
        )

    def _log_save_evaluate(self) -> None:
        trainer, at, plan = self._trainer, self._at, self._plan
        if not (self._driver.shares_steps or self._driver.is_chief):
            trainer.control.should_evaluate = False
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            at.grad_norm,
            plan.model,
            None,
            at.epoch,
            plan.ignore_keys_for_eval,
            plan.start_time,
            learning_rate=at.learning_rate,
        )
