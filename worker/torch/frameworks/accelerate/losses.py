"""Gives a script the loss of the whole batch, though a worker computes that of its own part."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.state.figures import MAX_FIGURES


class _Pass(NamedTuple):
    loss: Tensor
    samples: int
    before: dict[str, Any]
    after: dict[str, Any]
    """The script's running numbers, at the two ends of the pass."""


class WholeLosses:
    """Owns the losses of the present step's passes. `Steps` calls it, where the workers run the optimiser.

    The whole batch's loss is known only after the step. It is then written into the loss's tensor, and put in
    place of the part's in each running number to which the script has added that, as in `total += loss`.
    """

    def __init__(self, driver: Driver, factors: Collection[float]) -> None:
        """`factors` are what a script may multiply a loss by as it adds it up."""
        self._driver, self._factors = driver, factors
        self._numbers = driver.training.script.numbers
        self._passes: dict[int, _Pass] = {}
        self._before: dict[str, Any] = {}
        self._divisor = 1.0
        self._seen: dict[str, float] = {}
        """The factor that each running number has had last."""

    def note_loss(self, loss: Tensor) -> None:
        """A script that accumulates by hand may add its loss up first, and only then divide it."""
        node: Any = loss.grad_fn
        if (
            node
            and node.name().startswith("DivBackward")
            and not any(own for own, _ in node.next_functions[1:])
        ):
            divisor = node._saved_other
            self._divisor = self._divisor if getattr(divisor, "is_cuda", False) else float(divisor)

    def begin_pass(self) -> None:
        if self._driver.place.is_first:
            self._passes = {}
        self._before = self._read()

    def end_pass(self, loss: Tensor | None) -> None:
        """Comes after backward, and again for each further optimiser's turn."""
        driver, place, after = self._driver, self._driver.place, self._read()
        if loss is not None and len(place.parts) <= MAX_FIGURES - 2:
            self._passes[place.part] = _Pass(loss, len(place.piece.positions), self._before, after)
            if len(place.parts) > 1:
                share = 1.0 if driver.loss_is_sum else driver.share_of_batch
                driver.add({f"loss {place.part}": loss * share if share else 0.0})
        self._before = after

    def settle(self, scale: float) -> None:
        """Comes after a step, whose loss has been multiplied by `scale`."""
        driver, passes, self._passes = self._driver, self._passes, {}
        if not passes or driver.loss is None:
            return
        is_single = len(driver.place.parts) == 1
        wholes = {n: float(driver.loss / scale if is_single else driver.totals[f"loss {n}"]) for n in passes}
        sums: dict[str, float] = {}
        for number, own in passes.items():
            loss = float(own.loss)
            for key in own.before.keys() & own.after.keys():
                before, after = own.before[key], own.after[key]
                if before is None or not isinstance(after, float | Tensor) or after is before:
                    continue
                if factor := self._factor(key, float(before), float(after), loss, own.samples):
                    sums[key] = sums.get(key, float(before)) + factor * wholes[number]
                elif float(after) != float(before):
                    sums.pop(key, None)
        for number, own in passes.items():
            own.loss.data.fill_(wholes[number])
        now = self._numbers.read() if sums else {}
        self._numbers.write(
            {k: now[k].new_tensor(own) if isinstance(now[k], Tensor) else own for k, own in sums.items()}
        )
        self._before = self._read()

    def _factor(self, key: str, before: float, after: float, loss: float, samples: int) -> float:
        """Returns how many times the loss has been added to a number, or 0 if the change is another."""
        if math.isnan(after):  # A part in which all targets are ignored has no loss.
            return self._seen.get(key, float(math.isnan(loss) and not math.isnan(before)))
        for factor in (*self._factors, self._divisor):
            is_close = abs(after - before - factor * loss) <= 1e-6 * abs(factor * loss) + 2e-7 * abs(after)
            if (
                is_close
                and (factor in (1, self._divisor) or factor != samples)
                and (after != before or key in self._seen)
            ):
                self._seen[key] = factor
                return factor
        return 0.0

    def _read(self) -> dict[str, Any]:
        numbers = self._numbers.read().items()
        return {
            key: own.detach().clone() if isinstance(own, Tensor) else own
            for key, own in numbers
            if not isinstance(own, Tensor) or (own.is_floating_point() and not own.requires_grad)
        }
