"""One Accelerator's part in the job: which loops train, and where the calls within them go."""

import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import accelerate
import torch
from torch import Tensor
from torch.optim import Optimizer

from pscluster.common.errors import InputError
from pscluster.worker.torch.checks import catching_up
from pscluster.worker.torch.frameworks.accelerate import joining
from pscluster.worker.torch.frameworks.accelerate.loop import DealtLoop, TrainingLoop, placed
from pscluster.worker.torch.frameworks.accelerate.prepared import JobLoader
from pscluster.worker.torch.frameworks.accelerate.rehearsal import Rehearsal
from pscluster.worker.torch.frameworks.accelerate.statement import ForStatement
from pscluster.worker.torch.frameworks.accelerate.steps import Steps
from pscluster.worker.torch.frameworks.accelerate.wording import CURES
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.loop.batches import is_breaking

_NOT_TRAINING = (
    "{} comes outside a training loop. That is a `for` statement over a loader from accelerator.prepare(), "
    "not a call of next(). Prepare the model and the optimiser and call model.train() before it, and leave "
    "out batches with accelerator.skip_first_batches"
)


class Run:
    """Owns the `Driver`, and the script's open training loop if there is one."""

    def __init__(self, accelerator: Any, export: str | None) -> None:
        self._accelerator, self._export, self.driver = accelerator, export, Driver(accelerate, cures=CURES)
        self.notes = joining.Notes(accelerator)
        self._steps: Steps | None = None
        self._optimizers: list[Optimizer] = []
        self._loop: TrainingLoop | None = None
        self._dealt: DealtLoop | None = None
        self._in_body = self._is_rehearsing = self._has_mixed_in = self._has_lost_gradient = False
        self._trained: set[tuple[object, ...]] = set()
        """The loaders that have trained, each with its statement."""
        self._passed: set[tuple[object, ...]] = set()
        """The same for all that were taken for training, also in an epoch that lay in the past."""
        self._limit: float | None = None
        self._scheduled: set[int] = set()
        self.must_restart = ""
        """Why this worker may not train on with the state that it has."""

    @property
    def is_void(self) -> bool:
        """Whether the present run of the loop's body will not count."""
        return self._is_rehearsing or bool(self._in_body and self._steps and self._steps.is_void)

    @property
    def is_echo(self) -> bool:
        """Whether what the script says now has been said already, or will be said again."""
        if self._in_body and self._loop and self._steps:
            return self._steps.is_void or (self._loop.is_repeated and not self._steps.has_stepped)
        return self._is_rehearsing

    @property
    def in_loop(self) -> bool:
        self.notice_break()
        return self._loop is not None

    @property
    def has_whole_gradient(self) -> bool:
        """Whether the script may unscale and clip at once, as in one process."""
        steps, driver = self._steps if self._in_body else None, self.driver
        is_open = steps and not (steps.is_void or steps.has_stepped)
        return bool(is_open and driver.sees_gradient and driver.has_whole_gradient)

    def batches(self, loader: JobLoader) -> Iterator[Any]:
        """A pass that is not for training gives every worker all batches, whole."""
        statement = ForStatement.asking()
        self.notice_break(statement)
        if self._loop or not (statement and self._is_for_training(loader, statement)):
            for batch in loader.stock:
                self._has_mixed_in = self._in_body and torch.is_grad_enabled() and self._is_in_train_mode()
                yield batch
            return
        key = id(loader.plain), statement.code, statement.lines
        is_first, loop = self._steps is None, self._make_loop(loader, statement)
        try:
            if not any(own[1:] == key[1:] for own in self._passed):
                loop.counters.check()
            self._passed.add(key)
            if is_first and not self.driver.sees_gradient:
                yield from self._rehearse(loop, keeps_numbers=False)
                self.driver.training.state.clip_norm = self._limit
            loop.open()
            joining.check_schedulers(self.driver)
            while found := self._next_batch(loop):
                yield found[0]
                if self._loop is not loop:
                    raise InputError("the script goes on with a training loop that it had left")
                self._end_body(loop, key)
            if self._dealt and self._dealt.is_empty:  # The lines after the loop may need what its body sets.
                yield from self._rehearse(loop, keeps_numbers=True)
        except GeneratorExit:
            if self._loop is loop and (frame := statement.frame()):
                self._leave(frame, raised=not is_breaking(frame))
            raise
        except BaseException:
            self._in_body, self._loop = False, None
            raise
        self._loop = None

    def notice_break(self, asking: ForStatement | None = None) -> None:
        """A script that holds its iterator, as in `bar = tqdm(enumerate(loader))`, breaks off unseen."""
        if self._loop and (self._loop.statement == asking or not self._loop.statement.frame()):
            self._leave(None, raised=False)

    # The calls in a loop's body.

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self._is_rehearsing:
            return loss.backward(**options)
        if self._has_mixed_in:
            raise InputError(
                "the training loop takes batches from a second prepared loader, which would lose its place "
                "when a step is done again; put both kinds of sample into one dataset. If it is for an "
                "evaluation, read it under torch.no_grad()"
            )
        return self._open_steps("accelerator.backward()").backward(loss, **options)

    def clip(self, params: list[Tensor], clip: Callable[[], object], limit: float | None) -> None:
        """`limit` is that of the gradient's Euclidean norm, if that is how `clip` clips."""
        driver = self.driver
        if self._is_rehearsing:
            self._limit = limit
        else:
            self._open_steps("clipping").clip(params, clip)
        if driver.sees_gradient:
            return
        trained = {id(param) for param in driver.training.state.optimizer.params() if param.requires_grad}
        if limit is None or limit != self._limit or not trained <= set(map(id, params)):
            raise InputError(
                "servers that run the optimiser clip only the Euclidean norm of all trained parameters, to "
                "one limit; do that in every step, or use sync mode with cluster.update: workers"
            )

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> bool:
        """Returns whether an overflow has made the scaler skip the update."""
        if closure:
            raise InputError("a closure would compute on one worker's part of a batch; step without one")
        if not self._is_rehearsing:
            self._open_steps("optimizer.step()").step(optimizer)
        if self.is_void:
            self._accelerator.sync_gradients = False
        return self.driver.was_skipped

    def zero_grad(self, params: Collection[Tensor]) -> None:
        if self._steps and self._in_body:
            self._steps.zero_grad(params)
        elif self._steps:
            self._has_lost_gradient &= self._steps.scale != 1  # Then Accelerate is still accumulating.
            self._steps.carry.zero(params)
            self._steps.carry.settle()

    def note_schedule(self, scheduler: Any) -> None:
        """Comes in place of the script's `scheduler.step()`, where the job steps the scheduler."""
        self._scheduled.add(id(scheduler))

    # A loop's beginning and its end.

    def _is_in_train_mode(self) -> bool:
        models, networks = self._accelerator._models, joining.networks_of(self._accelerator).values()
        trained = [models[number] for own in networks for number in own if number >= 0] or models
        return any(module.training for model in trained for module in model.modules())

    def _is_for_training(self, loader: JobLoader, statement: ForStatement) -> bool:
        """It must be decided before the body has run. A wrong guess is refused within the first batch."""
        names = statement.names
        if not (self._accelerator._optimizers and torch.is_grad_enabled()):
            return False
        if (id(loader.plain), statement.code, statement.lines) in self._passed:
            return self._is_in_train_mode() or not names & {"no_grad", "set_grad_enabled"} or "train" in names
        if "backward" in names:
            may_evaluate = "set_grad_enabled" in names or (self._steps and "train" not in names)
            return self._is_in_train_mode() or not may_evaluate
        return self._is_in_train_mode() and not names & {"no_grad", "inference_mode"}

    def _make_loop(self, loader: JobLoader, statement: ForStatement) -> TrainingLoop:
        driver, optimizers = self.driver, joining.present_optimizers(self._accelerator)
        catching_up.release()
        if self.must_restart:
            driver.restart(self.must_restart)
        if self._has_lost_gradient:
            raise InputError(
                "the script has left its last training loop between backward() and optimizer.step(), so a "
                "gradient would be missing now; break under `if accelerator.sync_gradients:`, after the step"
            )
        if self._steps is None or optimizers != self._optimizers:
            self._optimizers = optimizers
            self._steps = joining.join(driver, self._accelerator, self.notes, self._export)
        arguments = driver, self._steps, self._accelerator, loader, statement
        self._dealt = None if driver.shares_steps else DealtLoop(*arguments, earlier=self._dealt)
        self._loop = self._dealt or TrainingLoop(*arguments)
        return self._loop

    def _rehearse(self, loop: TrainingLoop, *, keeps_numbers: bool) -> Iterator[Any]:
        accelerator = self._accelerator
        rehearsal = Rehearsal(self.driver, loop.loader.plain, keeps_numbers=keeps_numbers)
        before, window = accelerator.step, accelerator.gradient_accumulation_steps
        accelerator.step, self._is_rehearsing = window - 1, True
        loop.counters.move_to(window - 1)
        yield placed(loop.loader, rehearsal.batch(), accelerator)
        rehearsal.take_back()
        accelerator.step, accelerator.sync_gradients, self._is_rehearsing = before, True, False

    def _next_batch(self, loop: TrainingLoop) -> tuple[Any] | None:
        found = loop.next_batch()
        self._in_body, self._has_mixed_in = found is not None, False
        return found

    def _end_body(self, loop: TrainingLoop, key: tuple[object, ...]) -> None:
        steps, names = self._open_steps(""), loop.statement.names
        if steps.had_backward or steps.has_stepped:
            self._trained.add(key)
        elif key not in self._trained and not ("backward" in names and self._is_in_train_mode()):
            raise InputError(
                f"the loop in line {loop.statement.lines[0]} of {loop.statement.code.co_filename} was taken "
                "for a training loop, and has had no accelerator.backward(); if it only reads or evaluates, "
                "put it under `with torch.no_grad():`"
            )
        if self._dealt and steps.has_stepped and {*map(id, self._accelerator._schedulers)} - self._scheduled:
            raise InputError(
                f"in {self.driver.mode} mode the job steps a scheduler after every step; step it after every "
                "optimizer.step() too, or set sync.mode to sync"
            )
        steps.end()
        self._in_body = False

    def _open_steps(self, call: str) -> Steps:
        if call:
            self.notice_break()
        if not (self._in_body and self._steps):
            raise InputError(_NOT_TRAINING.format(call))
        return self._steps

    def _leave(self, frame: FrameType | None, *, raised: bool) -> None:
        """A script that breaks off after a void step has counted that step, and so must start again."""
        assert self._loop and self._steps
        self._is_rehearsing = False
        loop, is_early = self._loop, self.is_void and not raised
        self._has_lost_gradient = self._steps.has_loose_gradient
        self._in_body, self._loop = False, None
        loop.leave(raised=raised or is_early)

        def restart(*_: object) -> None:
            self.driver.restart("its script left the loop after a step that must be done again")

        if is_early and frame:  # An exception from a generator that is being dropped would be ignored.
            frame.f_trace = restart
            sys.settrace(lambda *_: None)
        elif is_early:
            restart()
