"""A worker's own copy of the model, as the rounds see it, and the copy that is made of flat arrays."""

from collections.abc import Collection
from typing import Any, Protocol

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.update import Hyper
from pscluster.worker.runtime.flat_optimizer import Arithmetic, FlatOptimizer


class Replica(Protocol):
    """Each `flat` is a whole vector on the host, of which only the `run` is read or written.

    The computing thread calls these between two steps. None may return while a device still uses `flat`.
    """

    weights: Any
    gradient: Any
    """The flat arrays that a turn computes on, or None if the model has tensors of its own."""

    def step(self, hyper: Hyper, absent: Collection[int]) -> bool:
        """Applies the step's gradient. Returns False, with nothing changed, if that is not finite."""

    def read(self, run: slice, flat: Floats) -> None: ...

    def write(self, run: slice, flat: Floats) -> None: ...

    def add(self, run: slice, flat: Floats) -> None: ...

    def coarsen(self, flat: Floats) -> None:
        """Rounds the values to the types that the model's tensors have."""


class FlatReplica:
    """The layer engine's and the client's copy. It runs the servers' rule and clipping on its own device."""

    def __init__(self, model: Model, arithmetic: Arithmetic) -> None:
        self._optimizer, self._arithmetic = FlatOptimizer(model, arithmetic), arithmetic
        self.weights, self.gradient = self._optimizer.version.weights, self._optimizer.gradient

    def step(self, hyper: Hyper, absent: Collection[int]) -> bool:
        return self._optimizer.apply(hyper, absent)

    def read(self, run: slice, flat: Floats) -> None:
        flat[run] = self._arithmetic.download(self.weights[run])

    def write(self, run: slice, flat: Floats) -> None:
        self._arithmetic.upload(flat[run], self.weights[run])

    def add(self, run: slice, flat: Floats) -> None:
        """The gradient's room is free between two steps, so the values cross to the device through that."""
        self._arithmetic.upload(flat[run], self.gradient[run])
        self.weights[run] += self.gradient[run]
        self.gradient[run] = 0

    def coarsen(self, flat: Floats) -> None:
        """Does nothing, since all values are float32."""
