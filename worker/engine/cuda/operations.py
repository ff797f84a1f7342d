"""The `Operations` on a GPU: each picks its kernel's constants, and launches it on the current lane."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

import cupy
import numpy as np

from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base.operations import ConvPass, Finish, GruArrays, Labelled
from pscluster.worker.engine.base.packing import ConvPacking
from pscluster.worker.engine.base.seeds import dropout_threshold
from pscluster.worker.engine.base.shapes import Array, Normalization, Window2d, is_reordered
from pscluster.worker.engine.cuda.compiler import BLOCK, WARP, Kernels, kernels, pack_width
from pscluster.worker.engine.cuda.convolution import Convolutions
from pscluster.worker.engine.cuda.lanes import SUM_BLOCKS, CudaLane

ROWS_A_THREAD = 8
"""A sum of columns gets one more band of blocks only if each thread still has this many rows."""
SMALL_PRODUCT, SMALL_DEPTH = 1 << 19, 1024
"""Our kernel is quicker than cuBLAS up to this many multiplications in all, and terms in one sum."""


class CudaOperations(ABC):
    def __init__(self, model: str, lane: CudaLane) -> None:
        self._model, self._lane = model, lane
        self._tuning = False
        self._means: weakref.WeakKeyDictionary[Form, list[Array]] = weakref.WeakKeyDictionary()

    @property
    @abstractmethod
    def _has_side_lanes(self) -> bool: ...

    @abstractmethod
    def aside(self) -> AbstractContextManager[None]: ...

    @contextmanager
    def tuning(self) -> Iterator[None]:
        self._tuning = True
        try:
            yield
        finally:
            self._tuning = False

    @cached_property
    def _convolutions(self) -> Convolutions:
        return Convolutions(self._model, self._finish)

    def _finish(self, y: Array, finish: Finish) -> None:
        if finish.bias is not None or finish.relu:
            self.bias_relu(y, *finish, y)

    def load_input(self, form: Form, table: Array, rows: Array, key: Array, out: Array) -> None:
        if form not in self._means:
            # Not among the temporaries, to whose addresses recorded graphs go on writing.
            with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
                self._means[form] = [
                    None if v is None else cupy.asarray(v.ravel()) for v in (form.mean, form.gain)
                ]
        mean, gain = self._means[form]
        by_channel = any(
            values is not None and 1 < values.size < math.prod(form.stored) for values in (mean, gain)
        )
        if len(form.stored) == 3 and (is_reordered(form.stored) or form.crop or form.mirror or by_channel):
            (channels, height, width), size = form.stored, form.input.shape[1:]
        else:
            channels, height, width, size = 1, 1, math.prod(form.stored), (1, math.prod(form.stored))
        constants = _named("C H W OH OW TOP LEFT", channels, height, width, *size, *form.fixed_corner)
        constants |= {"RANDOM": form.corner == "random", "MIRROR": form.mirror}
        constants |= {"MEANS": 0 if mean is None else mean.size, "GAINS": 0 if gain is None else gain.size}
        own = kernels("input", out, From=table.dtype, To=out.dtype, **constants)
        own.each("load_input", out.size // channels, table, rows, key, mean, gain, out)

    def convert(self, source: Array, out: Array) -> None:
        _pairwise("convert", source, out)

    def add(self, source: Array, total: Array) -> None:
        _pairwise("add", source, total)

    def transpose(self, source: Array, out: Array) -> None:
        own = kernels("transpose", out, T=out.dtype, ROWS=source.shape[1], COLUMNS=source.shape[2])
        own.each("transpose", out.size, source, out)

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        depth = len(b)
        if out.size * depth > SMALL_PRODUCT or depth > SMALL_DEPTH:
            return self._lane.matmul(a, b, out)
        lanes = WARP if depth >= WARP else 1
        own = kernels("product", T=a.dtype, To=out.dtype, LANES=lanes)
        matrices = *_strided(a), *_strided(b), *_strided(out)[:2]
        own.each("product", out.size * lanes, out.shape[1], depth, *matrices)

    def column_sums(self, matrix: Array, out: Array) -> None:
        self._sum_columns(matrix, None, None, out)

    def bias_relu(self, x: Array, bias: Array | None, relu: bool, y: Array) -> None:
        own, width, _ = _activation(x, y)
        own.each("bias_relu", x.size // width, x, bias, int(relu), y)

    def relu_gradient(self, dy: Array, y: Array, dx: Array, dbias: Array | None) -> None:
        if dbias is not None and not self._has_side_lanes:
            return self._sum_columns(dy, y, dx, dbias)
        own, width, _ = _activation(dy, y, dx)
        own.each("relu_gradient", dy.size // width, dy, y, dx)
        if dbias is not None:
            with self.aside():
                self.column_sums(dx, dbias)

    def _sum_columns(self, matrix: Array, y: Array | None, masked: Array | None, out: Array | None) -> None:
        own, width, block = _activation(matrix, y, masked)
        rows, across = matrix.size // matrix.shape[-1], -(-matrix.shape[-1] // (width * block[0]))
        bands = max(1, min(SUM_BLOCKS // across, rows // (block[1] * ROWS_A_THREAD)))
        own.get("column_sums")((across, bands), block, (rows, matrix, y, masked, *self._lane.sums, out))

    def pack_filters(self, packing: ConvPacking, weight: Array, filters: Array) -> None:
        _filters(packing, filters).each("pack_filters", filters.size, weight, filters)

    def unpack_filters(self, packing: ConvPacking, filters: Array, weight: Array) -> None:
        _filters(packing, filters).each("unpack_filters", weight.size, filters, weight)

    def unfold(self, packing: ConvPacking, x: Array, unfolded: Array) -> None:
        _unfolding(packing, x, unfolded).each("unfold", unfolded.nbytes // 16, x, unfolded)

    def fold(self, packing: ConvPacking, unfolded: Array, dx: Array) -> None:
        _unfolding(packing, dx, unfolded).each("fold", dx.size, unfolded, dx)

    def plan_conv(self, conv: ConvPass) -> None:
        self._convolutions.plan(self._lane, conv, tune=self._tuning)

    def convolve(self, conv: ConvPass) -> None:
        self._convolutions.run(self._lane, conv)

    def max_pool(self, window: Window2d, x: Array, y: Array, winners: Array) -> None:
        own, width = _pooling(window, True, x, y, winners.dtype)
        own.each("max_pool", y.size // width, x, y, winners)

    def max_pool_gradient(self, window: Window2d, dy: Array, winners: Array, dx: Array) -> None:
        own, width = _pooling(window, True, dx, dy, winners.dtype)
        own.each("max_pool_gradient", dx.size // width, dy, winners, dx)

    def average_pool(self, window: Window2d, count_padding: bool, x: Array, y: Array) -> None:
        own, width = _pooling(window, count_padding, x, y, np.dtype(np.uint8))
        own.each("average_pool", y.size // width, x, y)

    def average_pool_gradient(self, window: Window2d, count_padding: bool, dy: Array, dx: Array) -> None:
        own, width = _pooling(window, count_padding, dx, dy, np.dtype(np.uint8))
        own.each("average_pool_gradient", dx.size // width, dy, dx)

    def lrn(self, terms: Normalization, x: Array, y: Array) -> None:
        _normalize("lrn", terms, x, y)

    def lrn_gradient(self, terms: Normalization, x: Array, dy: Array, dx: Array) -> None:
        _normalize("lrn_gradient", terms, x, dy, dx)

    def dropout(self, x: Array, y: Array, key: Array, rate: float) -> None:
        threshold, gain = np.uint64(dropout_threshold(rate)), np.float32(1 / (1 - rate))
        own = kernels("random", x, T=x.dtype, PIXELS=x.shape[1], C=x.shape[2])
        own.each("dropout", x.size, key, threshold, gain, x, y)

    def uniform(self, key: Array, out: Array) -> None:
        kernels("random", out, T=out.dtype, PIXELS=1, C=out.shape[1]).each("uniform", out.size, key, out)

    def take_rows(self, table: Array, indices: Array, out: Array) -> None:
        own = kernels("rows", out, ROWS=len(table), UNITS=table.shape[1])
        own.each("take_rows", out.size, table, indices, out)

    def sum_rows(self, rows: Array, indices: Array, table: Array) -> None:
        table.fill(0)
        threads = len(rows) * -(-rows.shape[1] // WARP) * WARP
        own = kernels("rows", rows, ROWS=len(table), UNITS=table.shape[1])
        own.each("sum_rows", threads, len(rows), rows, indices, table)

    def gru(self, gru: GruArrays, input_bias: Array | None, state_bias: Array | None, states: Array) -> None:
        n, steps, units = states.shape
        own = kernels("gru", gru.gates, STEPS=steps, UNITS=units)
        arrays = input_bias, state_bias, gru.work, gru.gates, gru.before, gru.recurrent, states
        for step in range(steps):
            if step:
                self.matmul(gru.before[:, step], gru.weight.T, gru.work)
            own.each("gru_cell", n * units, step, *arrays)

    def gru_gradient(self, gru: GruArrays, dstates: Array, dhidden: Array) -> None:
        n, steps, units = dstates.shape
        own = kernels("gru", gru.gates, STEPS=steps, UNITS=units)
        carried, through, _ = gru.work.reshape(3, n, units)
        arrays = dstates, gru.before, gru.recurrent, gru.gates, carried, through, dhidden
        for step in reversed(range(steps)):
            own.each("gru_cell_gradient", n * units, step, *arrays)
            if step:
                self.matmul(dhidden[:, step], gru.weight, through)

    def softmax_cross_entropy(
        self, rows: Labelled, count_ignored: bool, factor: Array, gradient: Array | None, scores: Array
    ) -> None:
        _score_rows("softmax_cross_entropy", rows, int(count_ignored), factor, gradient, scores)

    def accuracy(self, rows: Labelled, top_k: int, scores: Array) -> None:
        _score_rows("accuracy", rows, top_k, scores)

    def tally(self, scores: Array, totals: Array) -> None:
        kernels("step").get("tally")((1,), (BLOCK,), (scores.size // 2, scores, totals))


def _named(names: str, *values: int) -> dict[str, int]:
    return dict(zip(names.split(), values, strict=True))


def _strided(matrix: Array) -> tuple[Array, ...]:
    return matrix, *(stride // matrix.itemsize for stride in matrix.strides)


def _pairwise(name: str, source: Array, out: Array) -> None:
    width = pack_width(out.size, source, out)
    own = kernels("convert", out, From=source.dtype, To=out.dtype, V=width)
    own.each(name, out.size // width, source, out)


def _activation(matrix: Array, *others: Array | None) -> tuple[Kernels, int, tuple[int, int]]:
    """Returns the kernels, the values a thread, and the shape of a block that sums columns."""
    columns = matrix.shape[-1]
    width = pack_width(columns, matrix, *others)
    lanes = columns // width if columns // width <= 2 * WARP else WARP
    depth = BLOCK // lanes
    own = kernels("activation", matrix, T=matrix.dtype, COLUMNS=columns, V=width, LANES=lanes, DEPTH=depth)
    return own, width, (lanes, depth)


def _filters(packing: ConvPacking, filters: Array) -> Kernels:
    sizes = packing.depth, *packing.window[:2], *packing.block, *filters.shape[1:]
    return kernels("filters", filters, T=filters.dtype, **_named("DEPTH KH KW BH BW PH PW CHANNELS", *sizes))


def _unfolding(packing: ConvPacking, x: Array, unfolded: Array) -> Kernels:
    sizes = *x.shape[1:], *packing.block, *packing.window[2:6], *unfolded.shape[1:], 16 // x.itemsize
    constants = _named("H W C BH BW SY SX PY PX UH UW CHANNELS V", *sizes)
    return kernels("unfold", x, unfolded, T=x.dtype, **constants)


def _pooling(
    window: Window2d, count_padding: bool, x: Array, y: Array, winner: object
) -> tuple[Kernels, int]:
    width = pack_width(x.shape[3], x, y)
    sizes = _named("H W C OH OW KH KW SY SX PY PX", *x.shape[1:], *y.shape[1:3], *window[:6])
    own = kernels("pool", x, y, T=x.dtype, Winner=winner, COUNT_PADDING=count_padding, V=width, **sizes)
    return own, width


def _normalize(name: str, terms: Normalization, x: Array, *others: Array) -> None:
    width = pack_width(x.shape[3], x, *others)
    own = kernels("lrn", x, T=x.dtype, C=x.shape[3], BEFORE=terms.before, AFTER=terms.after, V=width)
    own.each(name, x.size // width, *map(np.float32, terms[2:]), x, *others)


def _score_rows(name: str, rows: Labelled, *arguments: object) -> None:
    logits, labels, ignore = rows
    threads = np.broadcast_to(0, (len(logits), WARP))
    sizes = _named("CLASSES IGNORES IGNORED", logits.shape[1], ignore is not None, ignore or 0)
    kernels("classes", threads, T=logits.dtype, **sizes).each(name, threads.size, logits, labels, *arguments)
