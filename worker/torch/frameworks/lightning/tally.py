"""Turns what the passes of a step give to `self.log` into what one process would have logged."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.frameworks.lightning.metrics import Key, MetricUpdates
from pscluster.worker.torch.frameworks.lightning.package import package_of, replaced

OPTIONS = (
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "reduce_fx",
    "enable_graph",
    "sync_dist",
    "add_dataloader_idx",
    "metric_attribute",
    "rank_zero_only",
)


class _Call(NamedTuple):
    """One call of `self.log`. `options` are the values of those in OPTIONS."""

    hook: str
    name: str
    options: tuple[Any, ...]
    value: Any
    size: Any


def log_again(trainer: Any, hook: str, name: str, options: Any, value: Any, size: Any = None) -> None:
    """Does what `self.log` does in that hook. A value of None stands for the options' torchmetrics object."""
    named = dict(zip(OPTIONS, options, strict=True))
    if value is None:
        value = trainer.lightning_module.get_submodule(named["metric_attribute"])
    results = trainer.fit_loop.epoch_loop._results
    results.log(hook, name, value, batch_size=size, sync_dist_fn=trainer.strategy.reduce, **named)


def _rounded(value: float) -> float:
    """A whole number that all passes have logged, such as the step, must not come back slightly smaller."""
    return (
        float(round(value))
        if math.isfinite(value) and abs(value - round(value)) < 1e-6 * abs(value)
        else value
    )


class Tally:
    """Owns the figures of the open step. Lightning sees none of them until the step has been taken.

    Workers exchange them as sums, whose names say what they are of. So a worker can log a figure that only
    others have computed. A batch that is one pass of a worker without peers needs no sums.
    """

    def __init__(self, trainer: Any, driver: Driver) -> None:
        self._trainer, self._driver, self._pl = trainer, driver, package_of(trainer)
        self._results = trainer.fit_loop.epoch_loop._results
        self._updates = MetricUpdates(trainer.lightning_module)
        self._is_shared = driver.has_peers and driver.shares_steps
        self.begin_step()

    def begin_step(self) -> None:
        self._calls: list[_Call] = []
        self._whole: dict[int, tuple[list[_Call], Tensor | None]] = {}
        self._sums: dict[str, Any] = {}
        self._totals: dict[int, list[tuple[Key, Any]]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds the script's code for a pass."""
        with (
            replaced(self._results, log=self._record),
            replaced(self._trainer._logger_connector, _first_loop_iter=False),
        ):
            yield

    def begin_pass(self) -> None:
        self._calls = []
        if not self._is_whole:
            self._updates.begin_pass()

    def drop_pass(self) -> None:
        self._updates.end_pass(0)

    def end_pass(self, samples: Any, loss: Tensor | None) -> None:
        """Comes after backward."""
        place, (calls, self._calls) = self._driver.place, (self._calls, [])
        if self._is_whole:
            self._whole[place.part] = calls, loss
            return
        sums: list[tuple[Key, Any]] = [
            (("metric", *key), value) for key, value in self._updates.end_pass(place.piece.positions.start)
        ]
        sums += self._sums_of(calls, samples, loss)
        for key, value in sums:
            name = f"{place.part} {json.dumps(key)}"
            self._sums[name] = self._sums.get(name, 0.0) + (value if place.piece.counts else 0.0)

    def send(self) -> None:
        """Lets the sums travel with the gradient. Other workers have passes in the step's other batches."""
        if self._is_shared:
            keys = {name.partition(" ")[2] for name in self._sums}
            names = (f"{part} {key}" for part in range(len(self._driver.place.parts)) for key in keys)
            self._sums = dict.fromkeys(names, 0.0) | self._sums
            self._driver.offer(self._sums)

    def receive(self) -> None:
        """Comes once the step is certain."""
        totals = self._driver.sum_up(self._sums)
        for name, value in sorted(totals.items()):
            part, _, key = name.partition(" ")
            self._totals.setdefault(int(part), []).append((json.loads(key), float(value)))

    def replay(self, part: int) -> Tensor | None:
        """Logs the figures of one of the step's batches, and returns its loss."""
        if part in self._whole:
            calls, loss = self._whole.pop(part)
            for call in calls:
                log_again(self._trainer, *call)
            return loss
        sums, loss = self._totals.pop(part, []), None
        self._updates.apply([(tuple(key[1:]), value) for key, value in sums if key[0] == "metric"])
        figures: dict[str, dict[str, float]] = {}
        for key, value in sums:
            if key[0] == "log":
                figures.setdefault(key[1], {})[key[2]] = value
        for text, own in figures.items():
            if own["size"]:
                hook, name, options, _ = json.loads(text)
                value = self._value_of(own, options)
                if hook:
                    log_again(self._trainer, hook, name, options, value, _rounded(own["size"]))
                else:
                    loss = value
        return loss

    @property
    def _is_whole(self) -> bool:
        place = self._driver.place
        return not self._is_shared and place.piece.positions == place.batch

    def _record(self, hook: str, name: str, value: Any, **options: Any) -> None:
        reduction = options["reduce_fx"]
        reduction = reduction.lower() if isinstance(reduction, str) else reduction.__name__
        options["reduce_fx"] = "mean" if reduction == "avg" else reduction
        value, size = value.detach() if isinstance(value, Tensor) else None, options["batch_size"]
        self._calls.append(_Call(hook, name, tuple(options[key] for key in OPTIONS), value, size))

    def _sums_of(self, calls: list[_Call], samples: Any, loss: Tensor | None) -> Iterator[tuple[Key, Any]]:
        """A figure is taken for a mean over the samples, or over its `batch_size`; but the loss as it is."""
        driver, seen = self._driver, Counter[Any]()
        positions, count = driver.place.piece.positions, driver.count_of_loss
        fraction = len(positions) / len(driver.place.batch)
        nominal = self._trainer.train_dataloader.batch_size
        own_loss = [] if loss is None else [_Call("", "loss", (None,) * len(OPTIONS), loss, None)]
        for call in (*calls, *own_loss):
            seen[call[:2]] += 1
            text, named = (
                json.dumps([*call[:3], seen[call[:2]]]),
                dict(zip(OPTIONS, call.options, strict=True)),
            )
            if call.size is None:
                is_needed = call.value is not None and named["on_epoch"] and named["reduce_fx"] == "mean"
                size = self._pl.utilities.data.extract_batch_size(samples) if is_needed else len(positions)
            else:  # The script may name the size that the whole batch has.
                size = float(call.size)
                size *= fraction if size in (1, nominal) and size != len(positions) else 1
            yield ("log", text, "size"), size
            if call.value is None:
                continue
            value = call.value.float()
            if named["reduce_fx"] in ("max", "min"):
                yield ("log", text, f"at {positions.start}"), value
                yield ("log", text, f"has {positions.start}"), 1
                continue
            is_summed = named["reduce_fx"] == "sum"
            matters = loss is not None and (count != size or driver.loss_is_sum or is_summed)
            is_loss = matters and bool(value.isclose(own_loss[0].value.float(), 0, 0, equal_nan=True))
            if driver.loss_is_sum if is_loss else is_summed:
                yield ("log", text, "sum"), value
                yield ("log", text, "weight"), 0.0
            else:
                weight = count if is_loss else size
                yield ("log", text, "sum"), value * weight if weight else 0.0
                yield ("log", text, "weight"), weight

    def _value_of(self, sums: Mapping[str, float], options: Any) -> Tensor | None:
        extremes = [sums[f"at {name[4:]}"] for name, own in sums.items() if name.startswith("has ") and own]
        if extremes:
            value = max(extremes) if options[OPTIONS.index("reduce_fx")] == "max" else min(extremes)
        elif "sum" in sums:
            value = _rounded(sums["sum"] / (sums["weight"] or 1))
        else:
            return None
        return torch.full((), value, device=self._trainer.strategy.root_device)
