"""What passes do to a model's buffers, such as batch norm's running statistics, and how to take it back."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.worker.torch.state.layout import ModelLayout, copy_all

_STATISTICS = {"_NormBase", "ObserverBase", "FakeQuantizeBase"}
"""The classes of PyTorch whose buffers are statistics of the batch. They become the workers' mean."""


def _class_names(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def has_observers(model: nn.Module) -> bool:
    """Whether it trains with quantisation. Those ranges are of the whole batch, and shape the same pass."""
    return any("FakeQuantizeBase" in _class_names(own) for own in model.modules())


class Buffers:
    """Owns a copy of the buffers as they were before the step's first pass. The learner calls it."""

    def __init__(self, layout: ModelLayout, averaged: Collection[str], *, in_pieces: bool) -> None:
        """`averaged` are the names of further buffers whose mean over the workers is right."""
        self._layout, self._in_pieces = layout, in_pieces
        self._indices = range(layout.buffers.start, layout.exact.stop)
        self._strict = {
            index
            for index in self._indices
            if not in_pieces
            and layout.specs[index].name not in averaged
            and not _STATISTICS & _class_names(layout.tensors[index].module)
        }
        """The buffers on which all workers must agree."""
        self._old: list[Tensor] = []
        self._is_kept = False
        self._change: list[Tensor] = []
        self._weight = 0.0

    def keep(self) -> None:
        if self._indices:
            self._old = self._old or [torch.empty_like(tensor) for tensor in self._live()]
            self._copy(self._old, self._layout.live(self._indices))
            self._is_kept, self._change, self._weight = True, [], 0.0

    def take_over(self, earlier: "Buffers") -> None:
        """The layout has gained parameters, and its buffers are the same."""
        self._old, self._is_kept = earlier._old, earlier._is_kept

    def forget(self) -> None:
        self._is_kept = False

    def restore(self) -> None:
        if self._is_kept:
            self._copy(self._live(), self._old)

    def before_passes(self) -> dict[str, Tensor]:
        """Returns the copy by name, if it is of the present step."""
        pairs = zip(self._layout.tensors[self._indices.start :], self._old, strict=False)
        return {name: old for own, old in pairs for name in (own.name, *own.aliases) if self._is_kept}

    def end_piece(self, weight: float, *, last: bool) -> None:
        """Every piece starts from the step's buffers, and the step ends with their mean, on any worker."""
        count = len(self._layout.buffers)
        new, old = self._live()[:count], self._old[:count]
        if weight and count:
            change = list(torch._foreach_sub(new, old))
            torch._foreach_mul_(change, weight)
            self._change = list(torch._foreach_add(self._change, change)) if self._change else change
            self._weight += weight
        if not last:
            self.restore()
        elif self._change:
            copy_all(new, torch._foreach_add(old, self._change, alpha=1 / self._weight))

    def changed(self) -> Tensor | None:
        """Returns, on the device, a number for each float buffer that is 0 only if it has not changed."""
        count = len(self._layout.buffers)
        if not count:
            return None
        return torch.stack(
            torch._foreach_norm(torch._foreach_sub(self._live()[:count], self._old[:count]), 1)
        )

    def check_agree(self, mine: Floats, theirs: Floats, *, floats: bool) -> None:
        """Compares this worker's push with the job's version.

        Raises InputError where a mean would be wrong.
        """
        layout = self._layout
        for index in sorted(self._strict):
            spec, start = layout.specs[index], layout.flat.offsets[index]
            own, other = mine[start : start + spec.size], theirs[start : start + spec.size]
            if np.array_equal(own, other):
                continue
            if spec.kind == "bytes":
                raise InputError(
                    f"the workers disagree on the buffer {spec.name} ({spec.dtype}), which cannot be "
                    "averaged; pass job.batches(..., pieces=1), which gives each batch to one worker whole, "
                    "or register it with persistent=False"
                )
            tolerance = 1e-4 if spec.dtype == "F32" else 2e-2
            if floats and np.abs(own - other).max() > tolerance * np.abs(other).max():
                raise InputError(
                    f"the buffer {spec.name} follows the samples of a pass, so each worker has other "
                    f"values. If it is a mean over the samples, pass join(..., averaged=[{spec.name!r}]). "
                    "If not, pass job.batches(..., pieces=1), which gives each batch to one worker whole"
                )

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """PyTorch copies a list with one kernel only if it has one type, so the floats go by themselves."""
        count = len(self._layout.buffers)
        copy_all(targets[:count], sources[:count])
        copy_all(targets[count:], sources[count:])

    def _live(self) -> list[Tensor]:
        """Writing through `.data` keeps a graph valid that a later backward of the same batch needs."""
        return [tensor.data for tensor in self._layout.live(self._indices)]
