"""Makes the torchmetrics objects that training updates count the whole batch, and count it once."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pscluster.common.errors import InputError

SMALL_STATE = 32
"""Of a larger state, only the values that have changed are sent."""

Key = tuple[Any, ...]


def metrics_of(module: Any) -> dict[str, Any]:
    from torchmetrics import Metric  # Lightning has imported it by now.

    return {name: own for name, own in module.named_modules() if isinstance(own, Metric)}


def state_of(metric: Any) -> dict[str, Any]:
    """Returns its state, uncopied."""
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count", "_forward_cache")}


def set_state(metric: Any, state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        setattr(metric, name, value)
    metric._computed = None


def _reduction(metric: Any, state: str) -> str:
    """Returns how the states of two parts of a batch are put together."""
    if isinstance(metric._defaults[state], list):
        return "cat"
    return str(getattr(metric._reductions[state], "__name__", "")).removeprefix("dim_zero_")


class MetricUpdates:
    """A pass updates copies of the metrics' states. What it has added is summed over all workers, and then
    added to the real ones.

    The sums' keys are the metric's name, the state's name, and what the value is of that state.
    """

    def __init__(self, module: Any) -> None:
        self.metrics = metrics_of(module)
        self._before: dict[str, dict[str, Any]] = {}

    def begin_pass(self) -> None:
        for name, metric in self.metrics.items():
            self._before[name] = state_of(metric)
            for state in metric._defaults:
                own = getattr(metric, state)
                setattr(metric, state, own.clone() if isinstance(own, Tensor) else list(own))

    def end_pass(self, position: int) -> list[tuple[Key, Any]]:
        """Puts the real states back, and returns what the pass at this position has added."""
        sums: list[tuple[Key, Any]] = []
        for name, before in self._before.items():
            metric = self.metrics[name]
            now = state_of(metric)
            set_state(metric, before)
            if now["_update_count"] < before["_update_count"]:
                sums.append(((name, "", "reset"), 1))
                before = metric._defaults | {"_update_count": 0, "_forward_cache": None}
            if now["_update_count"] > before["_update_count"]:
                was_called = now["_forward_cache"] is not before["_forward_cache"]
                sums.append(((name, "", "called" if was_called else "updated"), 1))
                for state in metric._defaults:
                    changes = self._changes(name, state, before[state], now[state], position)
                    sums += (((name, state, what), value) for what, value in changes)
        self._before = {}
        return sums

    def apply(self, sums: list[tuple[Key, Any]]) -> None:
        """Updates the metrics by one whole batch."""
        found: dict[str, dict[str, dict[Any, Any]]] = {}
        for (name, state, what), value in sums:
            if value:
                found.setdefault(name, {}).setdefault(state, {})[what] = value
        for name, changes in found.items():
            metric, events = self.metrics[name], changes.get("", {})
            if "reset" in events:
                metric.reset()
            if events.keys() - {"reset"}:
                self._update(metric, changes, was_called="called" in events)

    def _changes(
        self, name: str, state: str, before: Any, now: Any, position: int
    ) -> Iterator[tuple[Any, Any]]:
        metric = self.metrics[name]
        reduction = _reduction(metric, state)
        if reduction == "sum":
            added = (now - before.to(now.device)).flatten()
            is_small = len(added) <= SMALL_STATE
            places = torch.arange(len(added)) if is_small else added.nonzero().flatten()
            if now.shape != metric._defaults[state].shape:  # Some states take their shape from the data.
                yield json.dumps(now.shape), 1
            yield from zip(places.tolist(), (added if is_small else added[places]).tolist(), strict=True)
        elif reduction in ("max", "min") or (reduction == "cat" and isinstance(now, list)):
            tensors = now[len(before) :] if reduction == "cat" else [now]
            yield json.dumps([position, [(str(own.dtype), own.shape, own.tolist()) for own in tensors]]), 1
        else:
            raise InputError(
                f"the workers cannot add up their states of {name}, a {type(metric).__name__}. Update it in "
                "validation_step, or log the value of its function in torchmetrics.functional"
            )

    def _update(self, metric: Any, changes: dict[str, dict[Any, Any]], *, was_called: bool) -> None:
        earlier = state_of(metric)
        batch = {
            state: self._batch_state(metric, state, changes.get(state, {})) for state in metric._defaults
        }
        set_state(metric, batch | {"_update_count": earlier["_update_count"] + 1})
        if was_called:
            metric._forward_cache = metric.compute()
        for state, own in batch.items():
            reduction = _reduction(metric, state)
            join = {"max": torch.maximum, "min": torch.minimum}.get(reduction, lambda old, new: old + new)
            set_state(metric, {state: join(earlier[state], own)})

    def _batch_state(self, metric: Any, state: str, changes: dict[Any, Any]) -> Any:
        default, reduction = metric._defaults[state], _reduction(metric, state)
        texts = [json.loads(what) for what in changes if isinstance(what, str)]
        if reduction == "sum":
            added = torch.zeros(texts[0] if texts else default.shape, dtype=torch.float64)
            places = [what for what in changes if isinstance(what, int)]
            added.view(-1)[places] = torch.tensor([changes[at] for at in places], dtype=torch.float64)
            is_whole = not default.is_floating_point() and torch.allclose(added, added.round(), atol=1e-3)
            kind = default.dtype if is_whole or default.is_floating_point() else torch.float32
            return (added.round() if is_whole else added).to(metric.device, kind)
        tensors = [
            torch.tensor(values, dtype=getattr(torch, kind.removeprefix("torch.")))
            .view(shape)
            .to(metric.device)
            for _, own in sorted(texts, key=lambda text: text[0])
            for kind, shape, values in own
        ]
        return tensors if reduction == "cat" else metric._reductions[state](torch.stack(tensors))
