"""Lightning's epochs in async and local mode, where the counters follow the job's steps."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from pscluster.common.errors import InputError
from pscluster.worker.torch.frameworks.lightning.epochs import Epochs
from pscluster.worker.torch.frameworks.lightning.package import package_of, replaced
from pscluster.worker.torch.frameworks.lightning.refusals import training_loader


class Paced:
    """A scheduler that the job steps in every step. It steps the script's own when Lightning would."""

    def __init__(self, trainer: Any, config: Any) -> None:
        self._module, self._config, self.optimizer = (
            trainer.lightning_module,
            config,
            config.scheduler.optimizer,
        )
        self._size, self._batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        self.last_epoch = 0
        """The number of the job's steps, under the name that PyTorch's schedulers have for their count."""

    def step(self) -> None:
        config, (epoch, place) = self._config, divmod(self.last_epoch, math.ceil(self._batches / self._size))
        batches, self.last_epoch = min((place + 1) * self._size, self._batches), self.last_epoch + 1
        is_due = config.interval == "step" or batches == self._batches
        if is_due and (batches if config.interval == "step" else epoch + 1) % config.frequency == 0:
            self._module.lr_scheduler_step(config.scheduler, None)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "scheduler": self._config.scheduler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last_epoch = state["last_epoch"]
        self._config.scheduler.load_state_dict(state["scheduler"])


class FollowingEpochs(Epochs):
    """The whole training is one of the job's loops, and other workers take steps between this one's.

    The chief calls Lightning's hooks for those steps too, so that nothing which is due is left out. It
    alone validates.
    """

    _held: tuple[Any] | None = None
    """A pass that has been handed out, and waits for the counters to reach it."""
    _has_ended = _has_own_step = False
    _validated_at = -1

    def schedulers(self) -> list[Any]:
        if math.isinf(self._fit.max_batches):
            raise InputError("training data without a length needs sync mode; set sync.mode to sync")
        return [Paced(self._trainer, own) for own in self._trainer.lr_scheduler_configs]

    def attach(self, stack: contextlib.ExitStack) -> None:
        super().attach(stack)
        loop = self._epoch.val_loop
        stack.enter_context(replaced(loop, run=functools.partial(self._validate, loop.run)))
        stack.enter_context(replaced(self._epoch, update_lr_schedulers=lambda *_, **__: None))

    @property
    def _per_epoch(self) -> int:
        return math.ceil(int(self._fit.max_batches) / int(self._trainer.accumulate_grad_batches))

    @property
    def _total(self) -> int:
        limits = self._trainer.max_steps, self._trainer.max_epochs * self._per_epoch
        return int(min(own for own in limits if own >= 0))

    @property
    def _next_size(self) -> int:
        left = self._fit.max_batches - self._epoch.batch_progress.current.ready
        return int(min(self._trainer.accumulate_grad_batches, left))

    def _run(self, fetcher: Any) -> None:
        epoch, driver, note = self._epoch, self._driver, self._state.note(self._trainer.lightning_module)
        self._is_past = self._has_own_step = False
        epoch.reset()
        if not driver.has_joined:
            loader, grouping = training_loader(self._trainer), self._grouping()
            set_epoch = package_of(self._trainer).loops.fit_loop._set_sampler_epoch
            grouping.on_epoch = functools.partial(set_epoch, loader)
            driver.open_loop(loader, grouping, steps=self._total)
        while self._follow(fetcher) and not self._has_ended:
            if self._held is None:
                self._held = self._next_pass()
                self._has_ended = self._held is None
                continue
            (samples,), self._held = self._held, None
            if not self._steps.run_pass(samples, self._next_size):
                continue
            self._has_own_step = True
            if driver.job.steps_done > self._trainer.global_step:
                self._steps.end_step()
                epoch.on_advance_end(fetcher)
            else:
                self._steps.discard()
        self._is_past = self._is_past or not self._outputs.is_heard
        if self._is_past:  # The hooks that would have emptied the module's lists are not called.
            note.restore()
            self._trainer._logger_connector.reset_results()

    def _follow(self, fetcher: Any) -> bool:
        """Brings the counters up to the job's step. Returns whether their epoch has steps left."""
        epoch, trainer, progress = self._epoch, self._trainer, self._epoch.batch_progress
        reached, end = self._driver.job.steps_done, (trainer.current_epoch + 1) * self._per_epoch
        is_final = self._has_ended or reached >= self._total
        is_outdated = reached >= end + self._per_epoch or (is_final and reached > end)
        is_empty = reached >= end and not (self._has_own_step or is_final)
        self._is_past = self._is_past or is_outdated or is_empty
        while trainer.global_step < reached and not epoch.done:
            is_heard = self._outputs.is_heard and not self._is_past
            if is_heard and self._steps.has_batch:
                self._steps.follow(self._next_size)
                epoch.on_advance_end(fetcher)
                continue
            size = self._next_size
            progress.increment_by(size, progress.current.ready + size >= self._fit.max_batches)
            self._skip_steps(1)
            if is_heard and is_final and trainer.global_step == reached:
                epoch._batches_that_stepped -= 1
                epoch.on_advance_end(fetcher)
        return not epoch.done

    def _validate(self, stock: Callable[[], Any]) -> Any:
        """Several validations may be due at once. The model would be the same in all."""
        if not self._outputs.is_heard or self._validated_at == self._driver.job.steps_done:
            return []
        self._validated_at = self._driver.job.steps_done
        return stock()

    def _end(self, stock: Callable[[], None]) -> None:
        if self._is_past:
            self._pass_over_epoch()
        else:
            stock()
        if self._fit.done or (self._has_ended and self._trainer.global_step >= self._driver.job.steps_done):
            self._close()
            raise StopIteration
