"""Local mode: a worker steps on weights of its own for a period, and then pushes how far they have moved."""

import math
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from pscluster.common.model.tensors import Model
from pscluster.common.optim.rules import choose_rule
from pscluster.common.optim.update import Hyper
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.common.spec.sync import SyncSpec
from pscluster.worker.runtime.flat_optimizer import Arithmetic, FlatOptimizer
from pscluster.worker.runtime.session import Turn


class Periods:
    """Knows the options and the starting point of each period, whatever a worker computes with."""

    def __init__(self, model: Model, sync: SyncSpec, *, plain_sgd: bool) -> None:
        self._model, self._sync = model, sync
        self._groups = 1 + max((tensor.group for tensor in model.tensors), default=0)
        by_default = plain_sgd and sync.outer in (None, "block_momentum")
        self.resets = by_default if sync.reset_momentum is None else sync.reset_momentum
        """Whether each period starts with a new inner optimiser."""
        self.elastic = sync.outer == "elastic"
        self.hyper: Hyper = ()
        """The options of the servers' outer step for this period."""
        self.pull: float | None = None
        """In elastic averaging, how far a worker moves towards the centre at the period's end."""
        self._reached: int | None = None

    def begin(self, turn: Turn) -> bool:
        """Returns whether the worker keeps its own weights, as elastic averaging does while all goes well.

        A period that comes again starts from the centre: its first attempt may have read freed memory.
        """
        sound = self._reached is not None and self._model.after(turn.step) > self._reached
        self._reached = None if turn.skipped else self._model.after(turn.step)
        last = self._model.after(turn.step) == self._model.steps
        _, options, self.pull = self._sync.outer_step(len(turn.view.workers), last=last)
        self.hyper = (options,) * self._groups
        return self.elastic and sound

    def weight_of_change(self, weight: float) -> float:
        """Returns the weight of this worker's change in the mean. Elastic averaging pulls equally on all."""
        return float(weight > 0) if self.elastic else weight


class FlatPeriods(Periods):
    """Runs the periods on flat arrays, for the layer engine and the client."""

    def __init__(self, model: Model, sync: SyncSpec, inner: OptimizerSpec, arithmetic: Arithmetic) -> None:
        super().__init__(model, sync, plain_sgd=inner.type == "sgd")
        rule = choose_rule(inner.type, inner.options()).name
        self._optimizer = FlatOptimizer(replace(model, rule=rule, clip_norm=inner.clip_norm), arithmetic)
        self.weights, self.gradient = self._optimizer.version.weights, self._optimizer.gradient
        self._base: Any = None
        self._finite = True
        self._untouched: set[int] = set()

    def start(self, turn: Turn, base: Any) -> None:
        """`base` is the turn's version on the device, and must stay so until `end`."""
        self._base, self._finite, version = base[: len(self.weights)], True, self._optimizer.version
        self._untouched = set(range(len(self._model.tensors)))
        edges = [0, *(edge for run in self._optimizer.trained for edge in (run.start, run.stop)), None]
        buffers = [slice(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]
        from_centre = buffers if self.begin(turn) else [slice(None)]
        for run in from_centre:
            self.weights[run] = self._base[run]
        if self.resets:
            version.state[...], version.counts = 0, [0] * len(version.counts)

    def step(self, hyper: Hyper, absent: Collection[int] = ()) -> None:
        self._untouched.intersection_update(absent)
        self._finite &= self._optimizer.apply(hyper, absent)

    def end(self, out: Any) -> list[int]:
        """Writes the change of each parameter, and each buffer's value. Returns the untouched tensors."""
        out[: len(self.weights)] = self.weights
        for run in self._optimizer.trained:
            out[run] *= -1
            out[run] += self._base[run]
            if self.pull:
                self.weights[run] += self.pull * out[run]
        if not self._finite:  # The servers skip the period, and name this worker.
            out[: len(self.weights)] = math.nan
        return [] if self.elastic else sorted(self._untouched)
