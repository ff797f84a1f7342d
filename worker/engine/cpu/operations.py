"""The `Operations` on the CPU."""

import numpy as np

from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base import seeds
from pscluster.worker.engine.base.operations import Labelled
from pscluster.worker.engine.base.shapes import Array, Normalization, Window, logical
from pscluster.worker.engine.cpu.convolution import CpuConvolution
from pscluster.worker.engine.cpu.recurrent import CpuRecurrence

SUM_ROWS = 1024
"""Sums run in float32 over this many rows, and in float64 from there on."""


class CpuOperations(CpuConvolution, CpuRecurrence):
    _ones = np.ones(SUM_ROWS, np.float32)

    def load_input(self, form: Form, table: Array, rows: Array, key: Array, out: Array) -> None:
        draws = seeds.augmentation(form, int(key[0]), int(key[1]), len(rows)) if form.random else None
        logical(out)[...] = form.apply(table[rows], draws).reshape(logical(out).shape)

    def convert(self, source: Array, out: Array) -> None:
        np.copyto(out, source, casting="unsafe")

    def add(self, source: Array, total: Array) -> None:
        total += source

    def transpose(self, source: Array, out: Array) -> None:
        np.copyto(out, source.mT)

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        np.matmul(a, b, out=out)

    def column_sums(self, matrix: Array, out: Array) -> None:
        total = np.zeros(matrix.shape[1])
        for start in range(0, len(matrix), SUM_ROWS):
            rows = matrix[start : start + SUM_ROWS]
            total += self._ones[: len(rows)] @ rows
        out[...] = total.reshape(out.shape)

    def bias_relu(self, x: Array, bias: Array | None, relu: bool, y: Array) -> None:
        if bias is not None:
            x = np.add(x, bias, out=y)
        if relu:
            np.maximum(x, 0, out=y)

    def relu_gradient(self, dy: Array, y: Array, dx: Array, dbias: Array | None) -> None:
        np.multiply(dy, np.greater(y, 0, out=self._scratch("above", y.shape, np.bool_)), out=dx)
        if dbias is not None:
            self.column_sums(dx, dbias)

    def max_pool(self, window: Window, x: Array, y: Array, winners: Array) -> None:
        self._kernels.max_pool(window[:6], x, y, winners)

    def max_pool_gradient(self, window: Window, dy: Array, winners: Array, dx: Array) -> None:
        dx.fill(0)
        self._kernels.max_pool_gradient(dy, winners, dx)

    def average_pool(self, window: Window, count_padding: bool, x: Array, y: Array) -> None:
        y.fill(0)
        self._kernels.average_pool(window[:6], count_padding, x, y, False)

    def average_pool_gradient(self, window: Window, count_padding: bool, dy: Array, dx: Array) -> None:
        dx.fill(0)
        self._kernels.average_pool(window[:6], count_padding, dx, dy, True)

    def lrn(self, terms: Normalization, x: Array, y: Array) -> None:
        for image, out in zip(x, y, strict=True):
            np.power(self._bases(terms, image), np.float32(-terms.beta), out=out)
            out *= image

    def lrn_gradient(self, terms: Normalization, x: Array, dy: Array, dx: Array) -> None:
        for image, given, out in zip(x, dy, dx, strict=True):
            bases = self._bases(terms, image)
            np.power(bases, np.float32(-terms.beta), out=out)
            factor = np.float32(-2 * terms.gain * terms.beta)
            self._kernels.lrn_gradient(terms.before, terms.after, factor, image, given, bases, out)

    def _bases(self, terms: Normalization, image: Array) -> Array:
        bases = self._scratch("bases", image.shape)
        gain, k = np.float32(terms.gain), np.float32(terms.k)
        self._kernels.lrn_bases(terms.before, terms.after, gain, k, image, bases)
        return bases

    def dropout(self, x: Array, y: Array, key: Array, rate: float) -> None:
        threshold, gain = np.uint64(seeds.dropout_threshold(rate)), np.float32(1 / (1 - rate))
        self._kernels.dropout(x, y, key[0], int(key[1]), threshold, gain)

    def uniform(self, key: Array, out: Array) -> None:
        out[...] = seeds.uniform(int(key[0]), int(key[1]), *out.shape)

    def take_rows(self, table: Array, indices: Array, out: Array) -> None:
        np.take(table, indices, axis=0, out=out, mode="clip")
        out[(indices < 0) | (indices >= len(table))] = np.nan

    def sum_rows(self, rows: Array, indices: Array, table: Array) -> None:
        table.fill(0)
        self._kernels.sum_rows(rows, indices, table)

    def softmax_cross_entropy(
        self, rows: Labelled, count_ignored: bool, factor: Array, gradient: Array | None, scores: Array
    ) -> None:
        logits, (wanted, counted, sound) = rows.logits, _picks(*rows)
        work = self._scratch("softmax", logits.shape) if gradient is None else gradient
        shifted = np.subtract(logits, logits.max(axis=1, keepdims=True), out=work)
        margins = shifted[wanted]
        totals = np.exp(shifted, out=work).sum(axis=1)
        totals[~sound] = np.nan
        scores = scores.reshape(-1, 2)
        scores[:, 0], scores[:, 1] = np.where(counted, np.log(totals) - margins, 0), counted | count_ignored
        if gradient is not None:
            gradient *= (factor / totals)[:, None]
            gradient[wanted] -= factor
            gradient[~counted] = 0

    def accuracy(self, rows: Labelled, top_k: int, scores: Array) -> None:
        logits, (wanted, counted, sound) = rows.logits, _picks(*rows)
        not_below = logits.shape[1] - (logits < logits[wanted][:, None]).sum(axis=1)
        scores = scores.reshape(-1, 2)
        scores[:, 0], scores[:, 1] = counted & sound & (not_below <= top_k), counted

    def tally(self, scores: Array, totals: Array) -> None:
        totals += scores.reshape(-1, 2).sum(axis=0, dtype=np.float64)


def _picks(logits: Array, labels: Array, ignore: int | None) -> tuple[tuple[Array, Array], Array, Array]:
    """Returns the index of each label's score, whether the label counts, and whether it is a class."""
    sound = (labels >= 0) & (labels < logits.shape[1])
    counted = np.ones(len(labels), bool) if ignore is None else labels != ignore
    return (np.arange(len(labels)), labels * sound), counted, sound
