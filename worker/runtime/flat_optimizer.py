"""The servers' update rules, run by a worker on flat arrays of its own device."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np

from pscluster.common.model.plan import Layout, Segment
from pscluster.common.model.tensors import Floats, Model, aligned_zeros
from pscluster.common.optim.rules import RULES
from pscluster.common.optim.update import Hyper, Updater, Version, clip_factor


class Arithmetic(Protocol):
    """The operations that a `FlatOptimizer` needs from the device on which its arrays lie."""

    def zeros(self, *shape: int) -> Any: ...

    def upload(self, values: Floats, out: Any) -> None: ...

    def download(self, array: Any) -> Floats:
        """Returns the values on the host, which may be the array itself."""

    def squares(self, array: Any) -> float: ...

    def update_kernel(self, rule: str) -> Callable[..., None]: ...


class HostArithmetic:
    """The `Arithmetic` of the CPU, on NumPy arrays."""

    def __init__(self) -> None:
        from pscluster.common.optim import kernels

        self._kernels = kernels

    def zeros(self, *shape: int) -> Floats:
        return aligned_zeros(*shape)

    def upload(self, values: Floats, out: Floats) -> None:
        out[:] = values

    def download(self, array: Floats) -> Floats:
        return array

    def squares(self, array: Floats) -> float:
        return float(self._kernels.squares(array))

    def update_kernel(self, rule: str) -> Callable[..., None]:
        return self._kernels.update_kernel(rule, False)


class FlatOptimizer:
    """Keeps one version, and updates it in place with the model's rule and clipping."""

    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        layout = Layout(model.tensors)
        self._clip_norm, self.arithmetic, self._size = model.clip_norm, arithmetic, layout.size
        self._updater = Updater(model, arithmetic.update_kernel(model.rule))
        places = enumerate(zip(model.tensors, layout.offsets, strict=True))
        self._segments = [Segment(index, start, start + tensor.size, 0) for index, (tensor, start) in places]
        self.trained = self._updater.trained(self._segments)
        state = arithmetic.zeros(len(RULES[model.rule].state), layout.size)
        self.version = Version(arithmetic.zeros(layout.size), state, [0] * len(model.tensors))
        self.factor = 1.0
        """What clipping multiplied the last gradient by."""

    @functools.cached_property
    def gradient(self) -> Any:
        """The flat array that `apply` reads. A worker in a pool has its gradient in its block instead."""
        return self.arithmetic.zeros(self._size)

    def apply(self, hyper: Hyper, absent: Collection[int], beside: float = 0.0) -> bool:
        """Returns False, with nothing changed, if the gradient is not finite.

        `beside` is the sum of squares of the tables' gradient, which counts towards the norm.
        """
        if len(absent) < len(self._segments):
            squares = self.arithmetic.squares(self.gradient)
            if not math.isfinite(squares + beside):
                return False
            if self._clip_norm is not None:
                self._clip(squares, beside, self._clip_norm)
            self._updater.apply(self._segments, self.version, self.gradient, self.version, hyper, absent)
        return True

    def _clip(self, squares: float, beside: float, limit: float) -> None:
        if self.trained != [slice(0, self._size)]:
            squares = sum(self.arithmetic.squares(self.gradient[run]) for run in self.trained)
        factor = self.factor = clip_factor(squares + beside, limit)
        if factor < 1:
            for run in self.trained:
                self.gradient[run] *= float(np.float32(factor))
