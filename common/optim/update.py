"""One step of an update rule over a run of tensors. Primaries, backups and lone workers all use it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pscluster.common.model.plan import Segment
from pscluster.common.model.tensors import MEAN, Floats, Model, TensorSpec
from pscluster.common.optim.rules import RULES, Rule

Hyper = tuple[tuple[float, ...], ...]
"""A step's options: for each parameter group, in the order of `Rule.options`."""


@dataclass
class Version:
    """Everything that the next update of some segments depends on, as host or device arrays."""

    weights: Any
    state: Any
    """One row for each of the rule's state arrays."""
    counts: list[int]
    """For each segment, how many updates it has had: a tensor without a gradient misses one."""
    published: Any = None
    """With a codec, the workers' weights, which trail these."""
    pending: tuple[int, ...] = ()
    """In async mode, the batches that later ones have overtaken."""
    packed: Any = None
    """Where servers only average, the packed reply. It takes the place of `weights`, and never changes."""
    residual: Any = None
    """On the primary, what the packed replies up to this one have missed of the means."""


class Updater:
    """Runs a rule's kernel over the tensors of a chunk. It owns only a cache of the step's coefficients."""

    def __init__(self, model: Model, kernel: Callable[..., None]) -> None:
        self.rule = RULES[model.rule]
        self._tensors = model.tensors
        self._groups = 1 + max((tensor.group for tensor in model.tensors), default=0)
        self._kernel = kernel
        self._hyper: Hyper = ()
        self._coefficients: dict[tuple[int, float, float, float, int], Floats] = {}

    def accepts(self, hyper: Hyper) -> bool:
        return len(hyper) >= self._groups and all(len(group) == len(self.rule.options) for group in hyper)

    def apply(
        self,
        segments: Sequence[Segment],
        old: Version,
        gradient: Any,
        new: Version,
        hyper: Hyper,
        absent: Collection[int],
    ) -> None:
        """Writes the version after `old` into `new`, which may be `old` itself.

        Tensors in `absent` had no gradient: they get no decay and no momentum.
        """
        if self.rule.name == MEAN and not absent:  # A chunk may have hundreds of small tensors.
            new.weights[:], new.counts = gradient, old.counts
            return
        if hyper != self._hyper or len(self._coefficients) > 4096:
            self._hyper, self._coefficients = hyper, {}
        counts = list(old.counts)
        for index, segment in enumerate(segments):
            part = slice(segment.start, segment.stop)
            if segment.tensor in absent:
                if new is not old:
                    new.weights[part] = old.weights[part]
                    new.state[:, part] = old.state[:, part]
            elif self._tensors[segment.tensor].kind != "param" or self.rule.name == MEAN:
                new.weights[part] = gradient[part]
                new.state[:, part] = 0
            else:
                counts[index] += 1
                coefficients = self._coefficients_of(segment.tensor, counts[index])
                arrays = (old.weights, gradient, old.state, new.weights, new.state)
                self._kernel(*arrays, coefficients, segment.start, segment.padded_stop)
        new.counts = counts

    def add(self, segments: Sequence[Segment], old: Version, change: Any, new: Version, idle: bool) -> None:
        """Is `apply` for a change that the workers' own optimisers have made. The rule's state stays."""
        new.weights[:] = old.weights if idle else change
        for run in () if idle else self.trained(segments):
            new.weights[run] += old.weights[run]
        new.state[...], new.counts = old.state, old.counts

    def trained(self, segments: Sequence[Segment]) -> list[slice]:
        """Returns the stretches that count towards the gradient's norm, which are those of parameters."""
        runs: list[slice] = []
        for segment in segments:
            if self._tensors[segment.tensor].kind != "param":
                continue
            start = runs.pop().start if runs and runs[-1].stop == segment.start else segment.start
            runs.append(slice(start, segment.padded_stop))
        return runs

    def _coefficients_of(self, index: int, count: int) -> Floats:
        tensor = self._tensors[index]
        key = (tensor.group, tensor.lr_mult, tensor.decay_mult, tensor.gradient_mult, count)
        if key not in self._coefficients:
            self._coefficients[key] = np.array(
                coefficients(self.rule, self._hyper, tensor, count), np.float32
            )
        return self._coefficients[key]


def coefficients(rule: Rule, hyper: Hyper, tensor: TensorSpec, count: int) -> tuple[float, ...]:
    """Returns the last arguments of `rule.step`, for a tensor's update number `count`."""
    options = dict(zip(rule.options, hyper[tensor.group], strict=True))
    if "lr" in options:  # An outer rule has none: the multipliers have applied on the workers.
        options["lr"] *= tensor.lr_mult
        options["weight_decay"] *= tensor.decay_mult
        options["gradient_mult"] = tensor.gradient_mult
    return *rule.coefficients(options, count), *rule.intake.coefficients(options)


def clip_factor(squares: float, limit: float) -> float:
    """Returns what `torch.nn.utils.clip_grad_norm_` multiplies a gradient with this sum of squares by."""
    return min(1.0, limit / (math.sqrt(squares) + 1e-6))
