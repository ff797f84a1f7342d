"""Runs the Trainer's `training_step` on one pass, and makes its figures those of the whole step."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.state.figures import MAX_FIGURES

_DIVISIONS = ("div", "__truediv__", "true_divide")


class _Noted(Tensor):
    """A number that the Trainer gives to the loss, and that tells whether the loss has used it."""

    uses: list[Any]
    """The results of what has been done with it."""
    is_neutral: Callable[[], bool]
    """Whether a division by it is left out of the loss's graph."""
    skipped: list[Tensor]
    """The tensors that were left undivided."""

    @classmethod
    def of(cls, number: Tensor, is_neutral: Callable[[], bool] = lambda: False) -> "_Noted":
        own = number.as_subclass(cls)
        own.uses, own.is_neutral, own.skipped = [], is_neutral, []
        return own

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = next((arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, cls)), None)
        with torch._C.DisableTorchFunctionSubclass():
            if own is not None and func.__name__ in _DIVISIONS and own is args[1] and own.is_neutral():
                own.skipped.append(args[0])
                return args[0]
            result = func(*args, **(kwargs or {}))
        if own is not None and func.__name__ != "__get__" and result is not own:
            own.uses.append(result)
        return result


class Passes:
    """Owns what is known of the script's loss. `Epochs` calls it for each pass.

    In one process, a loss that divides by `num_items_in_batch` is the mean over all of a step's tokens. Any
    other is a mean for each accumulated batch, and the Trainer may or may not divide by their number. Models
    and subclasses differ in both, so this watches what the loss does.
    """

    def __init__(self, trainer: Any, driver: Driver, model: Any) -> None:
        self._trainer, self._driver, self._model = trainer, driver, model
        self._counts_items: bool | None = None
        self._batches = _Noted.of(torch.tensor(1))
        self.is_in_loss = False
        """Whether the script's `compute_loss` is running."""
        self._items: Any = None
        self._count, self._is_weighed = 0.0, False
        self._targets = 0.0
        """What TRL's figures of the present pass are the means over."""
        self._is_trl = hasattr(trainer, "_metrics") and isinstance(trainer._metrics.get("train"), dict)
        trainer.accelerator.backward = self._backward

    def compute(self, inputs: Any, before_update: Callable[[], None]) -> bool:
        """Returns whether the model has moved on by this pass."""
        trainer, driver = self._trainer, self._driver
        (inputs,), items = trainer.get_batch_samples(iter([inputs]), 1, torch.device("cpu"))
        self._count = float(len(driver.place.piece.positions) if items is None else items)
        self._targets = self._count
        if items is not None and self._is_trl and "shift_labels" not in inputs:
            self._targets = float(inputs["labels"][..., 1:].ne(-100).sum())  # Older Trainers count one more.
        if items is not None:
            items = torch.as_tensor(items).clamp(min=1).to(trainer.args.device, non_blocking=True)
        self._items = _Noted.of(items) if items is not None and self._counts_items is None else items
        self._batches = _Noted.of(torch.tensor(len(driver.place.parts)), self._leaves_out_division)
        trainer.current_gradient_accumulation_steps, self._is_weighed = self._batches, False
        trainer.accelerator.gradient_state._set_sync_gradients(driver.place.is_last)
        inputs = send_to_device(inputs, trainer.args.device, non_blocking=trainer.accelerator.non_blocking)
        with self._figures_of(inputs):
            loss = trainer.training_step(self._model, inputs, self._items)
        self._weigh(loss)
        trainer.current_gradient_accumulation_steps = len(driver.place.parts)
        return driver.step(loss, before_update=before_update)

    def count_step(self) -> None:
        """Adds the last step's figures to the Trainer's."""
        trainer, totals = self._trainer, self._driver.totals
        trainer.current_flos += totals.get("flos", 0.0)
        trainer.state.num_input_tokens_seen += round(totals.get("tokens", 0))
        if not self._is_trl:
            return
        figures = trainer._metrics["train"]
        for key, total in totals.items():
            part, _, name = key.partition(":")
            if name and totals[f"{part}:"]:
                figures[name].append(total / totals[f"{part}:"])
        if hasattr(trainer, "_total_train_tokens"):
            trainer._total_train_tokens += round(totals.get("all tokens", 0))
            figures["num_tokens"] = [trainer._total_train_tokens]

    def _leaves_out_division(self) -> bool:
        """The job must see what a loss is the mean over, so it makes the Trainer's own division afterwards.

        A term that a loss over the step's tokens divides by the number of batches is a mean over those, and
        the job takes that mean itself. Any other division in `compute_loss` stays.
        """
        counts_items = self._counts_items or (isinstance(self._items, _Noted) and self._items.uses)
        return bool(counts_items or not self.is_in_loss)

    def _backward(self, loss: Tensor, **options: Any) -> None:
        self._weigh(loss)
        scaler = self._trainer.accelerator.scaler
        (scaler.scale(loss) if scaler else loss).backward(**options)

    def _weigh(self, loss: Tensor) -> None:
        if self._is_weighed:
            return
        self._is_weighed = True
        if isinstance(self._items, _Noted):
            self._counts_items = bool(self._items.uses)
        is_divided = any(result is loss for result in self._batches.skipped)
        self._driver.scale(1 / len(self._driver.place.parts) if is_divided else 1.0)
        if self._counts_items and self._items is not None:
            self._driver.job.weigh(self._count)

    @contextlib.contextmanager
    def _figures_of(self, inputs: Any) -> Iterator[None]:
        """Takes what the pass adds to the Trainer's counts, which must wait until the step has counted."""
        trainer, state, sums = self._trainer, self._trainer.state, dict[str, float]()
        seen, tokens = state.num_input_tokens_seen, getattr(trainer, "_total_train_tokens", 0)
        own: dict[str, list[float]] = defaultdict(list)
        if self._is_trl:
            earlier, trainer._metrics["train"] = trainer._metrics["train"], own
        try:
            yield
        finally:
            if self._is_trl:
                trainer._metrics["train"] = earlier
            if hasattr(trainer, "_total_train_tokens"):
                sums["all tokens"], trainer._total_train_tokens = trainer._total_train_tokens - tokens, tokens
        trainer._track_num_input_tokens(inputs)
        sums["tokens"], state.num_input_tokens_seen = state.num_input_tokens_seen - seen, seen
        sums["flos"], place = float(trainer.floating_point_ops(inputs)), self._driver.place
        means = {name: values[-1] for name, values in own.items() if values and name != "num_tokens"}
        room = max((MAX_FIGURES - 8) // (len(means) + 1), 1)  # Beyond that, some batches share their means.
        for part in range(min(len(place.parts), room)) if means else ():
            count = self._targets * (part == place.part % room)
            sums |= {f"{part}:{name}": value * count if count else 0.0 for name, value in means.items()}
            sums[f"{part}:"] = count
        self._driver.add(sums)
