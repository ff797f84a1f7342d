"""The `Operations` on the CPU."""

import numpy as np

from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base import seeds
from pscluster.worker.engine.base.operations import GruArrays, Labelled
from pscluster.worker.engine.base.shapes import Array, Normalization, Window2d, logical
from pscluster.worker.engine.cpu.convolution import CpuConvolution

SUM_ROWS = 1024
"""Sums run in float32 over this many rows, and in float64 from there on."""


class CpuOperations(CpuConvolution):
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

    def max_pool(self, window: Window2d, x: Array, y: Array, winners: Array) -> None:
        self._kernels.max_pool(window[:6], x, y, winners)

    def max_pool_gradient(self, window: Window2d, dy: Array, winners: Array, dx: Array) -> None:
        dx.fill(0)
        self._kernels.max_pool_gradient(dy, winners, dx)

    def average_pool(self, window: Window2d, count_padding: bool, x: Array, y: Array) -> None:
        y.fill(0)
        self._kernels.average_pool(window[:6], count_padding, x, y, False)

    def average_pool_gradient(self, window: Window2d, count_padding: bool, dy: Array, dx: Array) -> None:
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

    def gru(self, gru: GruArrays, input_bias: Array | None, state_bias: Array | None, states: Array) -> None:
        """NumPy has vector code for exp and tanh, which Numba lacks."""
        weight, gates, before, recurrent, work = gru
        units = weight.shape[1]
        if input_bias is not None:
            gates += input_bias
        before[:, 0] = 0
        for step in range(gates.shape[1]):
            old = before[:, step]
            switches, candidate = gates[:, step, : 2 * units], gates[:, step, 2 * units :]
            np.matmul(old, weight.T, out=work)
            if state_bias is not None:
                work += state_bias
            switches += work[:, : 2 * units]
            np.exp(np.negative(switches, out=switches), out=switches)
            switches += 1
            np.reciprocal(switches, out=switches)
            recurrent[:, step] = term = work[:, 2 * units :]
            term *= switches[:, :units]
            candidate += term
            np.tanh(candidate, out=candidate)
            new = np.subtract(old, candidate, out=states[:, step])
            new *= switches[:, units:]
            new += candidate
            before[:, step + 1 : step + 2] = new[:, None]

    def gru_gradient(self, gru: GruArrays, dstates: Array, dhidden: Array) -> None:
        weight, gates, before, recurrent, work = gru
        units = weight.shape[1]
        carried, through, term = work.reshape(3, -1, units)
        carried.fill(0)
        for step in reversed(range(gates.shape[1])):
            reset, update, candidate = np.split(gates[:, step], 3, axis=1)
            dreset, dupdate, drecurrent = np.split(dhidden[:, step], 3, axis=1)
            carried += dstates[:, step]
            np.multiply(np.subtract(1, update, out=term), carried, out=term)
            np.multiply(np.subtract(before[:, step], candidate, out=dupdate), update, out=dupdate)
            dupdate *= term
            carried *= update
            np.subtract(1, np.square(candidate, out=candidate), out=candidate)
            candidate *= term
            np.multiply(candidate, reset, out=drecurrent)
            np.multiply(np.subtract(1, reset, out=dreset), drecurrent, out=dreset)
            dreset *= recurrent[:, step]
            reset[...], update[...] = dreset, dupdate
            carried += np.matmul(dhidden[:, step], weight, out=through)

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
