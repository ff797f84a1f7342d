"""Turns the `.grad` of one or more passes into the gradient of this worker's mean loss."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.worker.torch.state.layout import ModelLayout
from pscluster.worker.torch.state.optimizer import Optimizer

Grads = dict[int, Tensor]
"""Gradients, by the index of their parameter."""


class Gradients:
    """A pass's weight is known only after its backward, so earlier passes are summed apart from `.grad`."""

    def __init__(self, layout: ModelLayout, optimizer: Optimizer, others: Sequence[Tensor]) -> None:
        """`others` are parameters that get a gradient, but that no optimiser steps."""
        sparse = [inner for inner in optimizer.inners if isinstance(inner, torch.optim.SparseAdam)]
        self._sparse = {id(param) for inner in sparse for param in optimizer.params(inner)}
        self._others = others
        self._layout, self._params = layout, layout.params
        self._narrow = [i for i in layout.optimized if layout.specs[i].dtype != "F32"]
        self._held: dict[int, Tensor] = {}
        self.held_weight = 0.0
        self.gain = 1.0
        """What the mean is multiplied by, in a step that adds up several of a loader's batches."""
        self.damping = 1.0
        """What the present pass's loss has been multiplied by, which is undone here."""

    def clear(self) -> None:
        self.damping = 1.0
        for param in itertools.chain(self._params, self._others):
            if param.grad is not None:
                param.grad = None

    def zero(self) -> None:
        for param in self._params:
            if param.grad is not None:
                param.grad.zero_()

    def reset(self) -> None:
        self.clear()
        self._held, self.held_weight = {}, 0.0

    def stays_sparse(self, index: int) -> bool:
        return id(self._params[index]) in self._sparse

    def set_aside(self, weight: float) -> None:
        """Ends a pass that is not the step's last."""
        fresh = self._present(self._layout.optimized) if weight else {}
        self._scale(list(fresh.values()), weight / self.damping)
        self._add_held(fresh)
        self._held |= fresh
        self.held_weight += weight
        self.clear()

    def complete(self, indices: Sequence[int], weight: float, factor: float | None = None) -> Grads:
        """Leaves the passes' mean in `.grad`, times `factor` or else `gain`. Returns those that have one."""
        found, factor = self._present(indices), self.gain if factor is None else factor
        if self.held_weight:
            self._scale(list(found.values()), weight / self.damping)
            self._add_held(found)
            for index in indices:
                if index in self._held:
                    found[index] = self._params[index].grad = self._held.pop(index)
        self._scale(
            list(found.values()), factor / (self.held_weight + weight if self.held_weight else self.damping)
        )
        return found

    def complete_all(self, weight: float) -> Grads:
        """Is `complete` for a worker that steps by itself. A last pass of no weight adds nothing."""
        if not weight:
            self.clear()
        return self.complete(self._layout.optimized, weight)

    def preview(self, grads: Grads, weight: float, factor: float) -> Grads:
        """Returns the very values that `complete` would leave, and changes nothing."""
        if not self.held_weight and factor == self.damping:
            return grads
        with torch.no_grad():
            first = (weight if self.held_weight else factor) / self.damping
            scaled = torch._foreach_mul(list(grads.values()), first)
            means = dict(zip(grads, scaled, strict=True))
            if both := [index for index in means if index in self._held]:
                torch._foreach_add_([means[i] for i in both], [self._held[i] for i in both])
        if self.held_weight:
            self._scale(list(scaled), factor / (self.held_weight + weight))
        return means

    def _present(self, indices: Sequence[int]) -> dict[int, Tensor]:
        found = {}
        for index in indices:
            if (grad := self._params[index].grad) is not None:
                if grad.is_sparse and not self.stays_sparse(index):
                    grad = self._params[index].grad = grad.to_dense()
                found[index] = grad
        for index in self._narrow:
            if index in found:
                name = self._layout.specs[index].name
                raise InputError(
                    f"{name} has begun to train, so it must be float32 from the start, unless "
                    "cluster.update is workers"
                )
        return found

    def _add_held(self, fresh: dict[int, Tensor]) -> None:
        both = [index for index in fresh if index in self._held]
        if both:
            with torch.no_grad():
                torch._foreach_add_([fresh[i] for i in both], [self._held.pop(i) for i in both])

    @staticmethod
    def _scale(grads: list[Tensor], factor: float) -> None:
        if grads and factor != 1:
            with torch.no_grad():
                torch._foreach_mul_(grads, factor)
