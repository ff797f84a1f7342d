"""Convolutions on the CPU: a few samples' patches at a time, and a matrix product."""

import math
from collections.abc import Iterator
from functools import cached_property
from types import ModuleType

import numpy as np

from pscluster.worker.engine.base.operations import ConvPass, Finish
from pscluster.worker.engine.base.packing import ConvPacking
from pscluster.worker.engine.base.shapes import Array, Shape, Window2d

PATCH_VALUES = 1 << 17
"""A convolution unrolls about this many values at a time, so that its patches stay in the cache."""
PATCH_ROWS = 512
"""It takes at least this many positions, below which BLAS spends its time packing the filters."""


class CpuConvolution:
    """The convolutions of `CpuOperations`. It owns the scratch memory of all operations."""

    def __init__(self) -> None:
        self._blocks: dict[str, Array] = {}

    def _scratch(self, name: str, shape: Shape, dtype: type = np.float32) -> Array:
        """Returns an uninitialised array. Each name keeps one block, of its largest request's size."""
        size = math.prod(shape)
        if name not in self._blocks or self._blocks[name].size < size:
            self._blocks[name] = np.empty(size, dtype)
        return self._blocks[name][:size].reshape(shape)

    @cached_property
    def _kernels(self) -> ModuleType:
        """Imports the kernels late, since a net of dense layers can start without Numba."""
        from pscluster.worker.engine.cpu import kernels

        return kernels

    def pack_filters(self, packing: ConvPacking, weight: Array, filters: Array) -> None:
        np.copyto(filters, weight.transpose(0, 2, 3, 1))

    def unpack_filters(self, packing: ConvPacking, filters: Array, weight: Array) -> None:
        np.copyto(weight, filters.transpose(0, 3, 1, 2))

    def unfold(self, packing: ConvPacking, x: Array, unfolded: Array) -> None:
        raise AssertionError("only a GPU's convolutions are unfolded")

    def fold(self, packing: ConvPacking, unfolded: Array, dx: Array) -> None:
        raise AssertionError("only a GPU's convolutions are unfolded")

    def plan_conv(self, conv: ConvPass) -> None:
        """Does nothing: the CPU has only one way to convolve."""

    def convolve(self, conv: ConvPass) -> None:
        if conv.result == "y":
            self._forward(conv.window, *conv.arrays, conv.finish)
        elif conv.result == "x":
            self._input_gradient(conv.window, *conv.arrays)
        else:
            self._filter_gradient(conv.window, *conv.arrays)

    def _forward(self, window: Window2d, x: Array, filters: Array, y: Array, finish: Finish) -> None:
        matrices = _filter_matrices(filters, x).mT
        for part, patches in self._parts(x, filters, y):
            np.matmul(self._gather(window, x[part], patches), matrices, out=_by_group(y[part], len(patches)))
            if finish.bias is not None or finish.relu:  # While these outputs are in the cache.
                bias = np.zeros(len(filters), np.float32) if finish.bias is None else finish.bias
                self._kernels.finish_rows(y[part], bias, finish.relu)

    def _input_gradient(self, window: Window2d, dx: Array, filters: Array, dy: Array) -> None:
        matrices = _filter_matrices(filters, dx)
        for part, patches in self._parts(dx, filters, dy):
            np.matmul(_by_group(dy[part], len(patches)), matrices, out=_rows(patches))
            dx[part] = 0
            self._kernels.move_patches(tuple(window), dx[part], patches, True)

    def _filter_gradient(self, window: Window2d, x: Array, dfilters: Array, dy: Array) -> None:
        total = _filter_matrices(dfilters, x)
        term = self._scratch("term", total.shape)
        total.fill(0)
        for part, patches in self._parts(x, dfilters, dy):
            rows = self._gather(window, x[part], patches)
            total += np.matmul(_by_group(dy[part], len(patches)).mT, rows, out=term)

    def _gather(self, window: Window2d, x: Array, patches: Array) -> Array:
        """Returns the patches of `x` as `_rows` does.

        One channel's patches have runs too short to copy well, so they are laid out across.
        """
        if x.shape[3] == 1 and window.stride_x == 1:
            self._kernels.gather_taps(tuple(window), x, patches.reshape(*window[:2], *patches.shape[1:4]))
            return patches.reshape(1, patches.shape[4], -1).mT
        self._kernels.move_patches(tuple(window), x, patches, None)
        return _rows(patches)

    def _parts(self, x: Array, filters: Array, y: Array) -> Iterator[tuple[slice, Array]]:
        """Cuts a batch into runs of samples, each with room for its patches."""
        n, height, width, _ = y.shape
        groups, patch = x.shape[3] // filters.shape[3], filters[0].size
        rows = max(PATCH_ROWS, PATCH_VALUES // (groups * patch))
        samples = max(1, rows // (height * width))
        for start in range(0, n, samples):
            shape = (groups, min(samples, n - start), height, width, patch)
            yield slice(start, start + samples), self._scratch("patches", shape)


def _filter_matrices(filters: Array, x: Array) -> Array:
    """Returns a view as [groups, filters of a group, patch]."""
    groups = x.shape[3] // filters.shape[3]
    return filters.reshape(groups, len(filters) // groups, -1)


def _rows(patches: Array) -> Array:
    """Returns a view as [groups, positions, patch]."""
    return patches.reshape(len(patches), -1, patches.shape[-1])


def _by_group(images: Array, groups: int) -> Array:
    """Returns a view as [groups, positions, channels of a group]."""
    return images.reshape(-1, groups, images.shape[3] // groups).transpose(1, 0, 2)
