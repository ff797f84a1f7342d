"""One `for` of the script's over its training loader, and how its batches come from the job's loop."""

import logging
import math
from collections.abc import Sized
from typing import Any

from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset

from pscluster.common.errors import InputError
from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.frameworks.accelerate.losses import WholeLosses
from pscluster.worker.torch.frameworks.accelerate.prepared import JobLoader
from pscluster.worker.torch.frameworks.accelerate.statement import Counters, ForStatement
from pscluster.worker.torch.frameworks.accelerate.steps import Steps
from pscluster.worker.torch.frameworks.driver import Driver

log = logging.getLogger(__name__)


def placed(loader: JobLoader, batch: Any, accelerator: Any) -> Any:
    is_placed = getattr(loader.stock, "device", accelerator.device) is not None
    return send_to_device(batch, accelerator.device, accelerator.non_blocking) if is_placed else batch


class TrainingLoop:
    """In sync mode each of the script's loops is one of the job's. `Run` makes it, and calls it."""

    def __init__(
        self, driver: Driver, steps: Steps, accelerator: Any, loader: JobLoader, statement: ForStatement
    ) -> None:
        self._driver, self._steps, self._accelerator = driver, steps, accelerator
        self.loader, self.statement = loader, statement
        self.counters = Counters(holds=not driver.shares_steps)
        self._state = state = accelerator.gradient_state
        self._window = state.num_steps if state.sync_with_dataloader else 1
        """So many batches make a step. Windows that span epochs are accumulated as if by hand."""
        is_sized = not isinstance(loader.dataset, IterableDataset) and isinstance(loader.sampler, Sized)
        self._length = len(loader.plain) if is_sized else None
        self._first = self._furthest = -1
        self.is_repeated = False
        """Whether the body has already run for the present batch, in a step that is being done again."""
        steps.scale = 1 / state.num_steps
        if loader.skipped % self._window:
            raise InputError(
                f"skip_first_batches leaves out {loader.skipped} batches, which ends within a step; make "
                f"that a multiple of gradient_accumulation_steps, which is {self._window}"
            )
        train = driver.train
        if train.micro_batch or (train.pieces or 0) > self._window:
            raise InputError(
                "the loop's body runs once for each batch, so remove train.micro_batch; keep train.pieces "
                "within gradient_accumulation_steps. For smaller passes, raise that and lower the batch size"
            )

    def open(self) -> None:
        driver, loader = self._driver, self.loader
        size = getattr(loader.plain.batch_sampler, "batch_size", math.inf)
        if size < driver.workers and driver.is_chief and not driver.has_joined:
            log.warning(
                "a batch of %s keeps only as many of the %s workers busy; raise the batch size, and lower "
                "gradient_accumulation_steps by the same factor",
                size,
                driver.workers,
            )
        loader.set_epoch(loader.iteration)
        self._first = driver.job.steps_done
        driver.open_loop(loader.plain, self._grouping())
        if driver.on_workers and driver.has_peers:
            count, length = self._state.num_steps, self._length or 1
            self._steps.losses = WholeLosses(driver, (1, 1 / count, count, 1 / max(length, 1)))
        self._enter()

    def next_batch(self) -> tuple[Any] | None:
        """Returns this worker's part of the next batch in a tuple, or None at the loop's end."""
        self._state.sync_gradients = True
        if (found := self._driver.next_pass()) is None:
            steps = self._driver.job.steps_done - self._first
            left = math.inf if self._length is None else self._length - self.loader.skipped
            self.counters.move_to(int(min(steps * self._window, left)))  # It may count through all epochs.
            self._exit()
            self.loader.iteration += 1
            return None
        place = self._driver.place
        number = (place.piece.batch - self._first) * self._window + place.part
        self.is_repeated, self._furthest = number <= self._furthest, max(number, self._furthest)
        return self._hand_out(found[0], number)

    def leave(self, *, raised: bool) -> None:
        self._exit()
        self._driver.close_loop(raised=raised)

    def _grouping(self) -> Grouping:
        carry = self._steps.carry
        return Grouping(
            self._window,
            self._steps.scale,
            skip=self.loader.skipped // self._window,
            has_pass_per_batch=self._driver.shares_steps,
            has_carry=lambda: not carry.is_empty,
        )

    def _enter(self) -> None:
        self.loader.reset()
        self._state._add_dataloader(self.loader.stock)

    def _exit(self) -> None:
        self._state._remove_dataloader(self.loader.stock)
        self._state.sync_gradients = True

    def _hand_out(self, batch: Any, number: int) -> tuple[Any]:
        place = self._driver.place
        is_short = place.is_last and len(place.parts) < self._window
        self.loader.end_of_dataloader = is_short or number + self.loader.skipped + 1 == self._length
        self.counters.move_to(number)
        self._steps.begin()
        return (placed(self.loader, batch, self._accelerator),)


class DealtLoop(TrainingLoop):
    """Outside sync mode the job has one loop over all epochs, and deals each worker some of its batches."""

    def __init__(self, *arguments: Any, earlier: "DealtLoop | None") -> None:
        super().__init__(*arguments)
        self._epoch: int = earlier._epoch + 1 if earlier else 0
        self._skip: int = earlier._skip if earlier else self.loader.skipped // self._window
        self._ahead: tuple[Any] | None = earlier._ahead if earlier else None
        """A batch that has been dealt, and that belongs to a later epoch."""
        self._is_over: bool = earlier._is_over if earlier else False
        self.is_empty, mode, train = True, self._driver.mode, self._driver.train
        if earlier and earlier.loader.plain is not self.loader.plain:
            raise InputError(f"{mode} mode trains on one loader; prepare it once, or set sync.mode to sync")
        if train.steps is None and train.epochs is None:
            raise InputError(
                f"{mode} mode deals out batches ahead, so it must know how long the script trains; add "
                "--set train.epochs=N with the script's number of epochs, or train.steps with its steps"
            )

    def open(self) -> None:
        if not self._epoch:
            grouping, loader, first = self._grouping(), self.loader, self.loader.iteration
            grouping.on_epoch = lambda number: loader.set_epoch(first + number)
            train = self._driver.train
            steps = None if train.steps is None else train.steps + self._skip
            self._driver.open_loop(loader.plain, grouping, epochs=train.epochs, steps=steps)
        self._enter()

    def next_batch(self) -> tuple[Any] | None:
        self._state.sync_gradients = True
        found, self._ahead = self._ahead or (None if self._is_over else self._driver.next_pass()), None
        if found is None:
            self._is_over = True
            self._exit()
            return None
        place, window = self._driver.place, self._window
        assert self._length is not None, "the job has refused a loader without a length"
        epoch, step = divmod(place.piece.batch + self._skip, -(-self._length // window))
        if epoch > self._epoch and not self.is_empty:  # A joiner's script gets a batch in each past epoch.
            self._ahead = found
            self._exit()
            return None
        self.is_empty = False
        self._accelerator.step = window - 1 if place.is_last else 0
        part = len(place.parts) - 1 if place.is_last else place.part
        return self._hand_out(found[0], step * window + part - self.loader.skipped)

    def leave(self, *, raised: bool) -> None:
        self._exit()
        self._is_over = True
        self._driver.close_loop(raised=raised)
