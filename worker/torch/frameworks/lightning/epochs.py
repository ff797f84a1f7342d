"""Lightning's epochs in sync mode. Each is one of the job's loops, and all workers count every step."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.outputs import Outputs
from pscluster.worker.torch.frameworks.lightning.package import replaced
from pscluster.worker.torch.frameworks.lightning.refusals import training_loader
from pscluster.worker.torch.frameworks.lightning.state import TrainerState
from pscluster.worker.torch.frameworks.lightning.steps import Steps
from pscluster.worker.torch.frameworks.lightning.validation import Validation


class _WantsBatch(Exception):
    pass


class Epochs:
    """Takes the place of the `run` of Lightning's epoch loop.

    A worker that joins or resumes passes through the earlier epochs with only the hooks at their starts,
    since those may unfreeze layers, add groups to the optimiser or change the data.
    """

    def __init__(
        self,
        trainer: Any,
        driver: Driver,
        state: TrainerState,
        steps: Steps,
        outputs: Outputs,
        on_pass: Callable[[], None],
    ) -> None:
        self._trainer, self._driver, self._state, self._steps = trainer, driver, state, steps
        self._outputs, self._on_pass = outputs, on_pass
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._is_past = False
        """Whether the present epoch ends without its hooks."""

    def schedulers(self) -> list[Any]:
        """Returns those that the job must step. Here Lightning steps them all."""
        return []

    def attach(self, stack: contextlib.ExitStack) -> None:
        fit, validation = self._fit, Validation(self._trainer, self._driver, self._state)
        stack.enter_context(replaced(self._epoch, run=self._run))
        stack.enter_context(replaced(self._epoch.val_loop, run=validation.run))
        stack.enter_context(replaced(fit, on_advance_end=functools.partial(self._end, fit.on_advance_end)))

    def _run(self, fetcher: Any) -> None:
        epoch, driver, progress = self._epoch, self._driver, self._epoch.batch_progress
        self._is_past = False
        epoch.reset()
        if epoch.restarting:
            self._finish_restart(fetcher)
        if epoch.done:
            return
        done_before = progress.current.ready
        loader, grouping = training_loader(self._trainer), self._grouping(done_before)
        if driver.has_joined and self._fit._last_train_dl_reload_epoch == self._trainer.current_epoch:
            # Lightning starts a reloaded DataLoader twice, and each start draws a seed before the order.
            seed = torch.empty((), dtype=torch.int64)
            grouping.on_epoch = lambda _: seed.random_(generator=loader.generator)
        driver.open_loop(loader, grouping)
        first_step = driver.job.steps_done
        while (found := self._next_pass()) is not None:
            if driver.place.is_first and (epoch.done or self._validate_ahead(fetcher)):
                return self._close()
            if self._steps.run_pass(found[0], len(driver.place.parts)):
                self._steps.end_step(
                    ends_stream=math.isinf(self._fit.max_batches) and not driver.has_next_step
                )
                epoch.on_advance_end(fetcher)
                if epoch.done and not progress.is_last_batch:
                    return self._close()
        self._state.take_back()
        if not driver.job.caught_up:
            self._is_past = True
            self._skip_steps(driver.job.steps_done - first_step)
        return None

    def _grouping(self, done_before: int = 0) -> Grouping:
        """After a checkpoint from within an epoch, Lightning reads the rest from the loader's start."""
        size, most = self._trainer.accumulate_grad_batches, self._fit.max_batches - done_before
        if math.isinf(most) and isinstance(self._trainer.limit_train_batches, int):
            most = self._trainer.limit_train_batches - done_before
        return Grouping(size, 1 / size, None if math.isinf(most) else most, steps_to_go=self._steps_to_go)

    def _steps_to_go(self, in_epoch: float) -> float:
        trainer, limits = self._trainer, [math.inf]
        if trainer.max_steps >= 0:  # Lightning counts the step of each optimiser.
            limits.append(math.ceil((trainer.max_steps - trainer.global_step) / len(trainer.optimizers)))
        if trainer.max_epochs >= 0 and math.isfinite(batches := self._fit.max_batches):
            later = trainer.max_epochs - trainer.current_epoch - 1
            limits.append(in_epoch + later * math.ceil(batches / trainer.accumulate_grad_batches))
        return min(limits)

    def _next_pass(self) -> tuple[Any] | None:
        found = self._driver.next_pass()
        if self._driver.job.caught_up:
            self._on_pass()
        return found

    def _close(self) -> None:
        self._driver.close_loop()
        self._on_pass()  # This worker may have become the chief in the last step.

    def _finish_restart(self, fetcher: Any) -> None:
        """A checkpoint of Lightning's may lack the validation after its batch. Its own loop knows when."""

        def refuse(_: object) -> None:
            raise _WantsBatch

        probe = type("Probe", (), {"__next__": refuse})()
        with contextlib.suppress(_WantsBatch):
            if not self._epoch.done:
                self._epoch.advance(probe)
                self._epoch.on_advance_end(fetcher)
        self._epoch.on_iteration_done()

    def _validate_ahead(self, fetcher: Any) -> bool:
        """Runs a validation that is due between two of the step's batches. Returns whether training stops.

        The model is the same now as it would be then.
        """
        for part in range(len(self._driver.place.parts) - 1):
            with self._steps.at(part):
                number = self._epoch.total_batch_idx
                if number > self._state.validated_ahead and self._epoch._should_check_val_fx(fetcher):
                    self._state.validated_ahead = number
                    with self._driver.outside_pass():
                        self._epoch.on_advance_end(fetcher)
            if self._epoch.done:
                return True
        return False

    def _skip_steps(self, count: int) -> None:
        """Moves the counters on, without any hook."""
        self._epoch._batches_that_stepped += count
        counter = self._epoch.automatic_optimization.optim_progress.optimizer.step
        counter.total.ready += count
        counter.total.completed += count

    def _pass_over_epoch(self) -> None:
        self._fit.epoch_progress.increment_processed()
        self._fit.epoch_progress.increment_completed()

    def _end(self, stock: Callable[[], None]) -> None:
        if self._is_past:
            return self._pass_over_epoch()
        stock()
        if self._driver.has_joined and self._driver.is_at_limit:
            raise StopIteration
