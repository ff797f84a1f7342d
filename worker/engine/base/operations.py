"""The arithmetic that both devices offer."""

from typing import Literal, NamedTuple, Protocol

from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base.packing import ConvPacking
from pscluster.worker.engine.base.shapes import Array, Normalization, Window2d

ConvResult = Literal["y", "x", "filters"]
"""Which of a convolution's arrays a pass writes: y in forward, or the gradient that has that one's shape."""


class Finish(NamedTuple):
    """What follows a convolution's forward pass."""

    bias: Array | None = None
    relu: bool = False


class ConvPass(NamedTuple):
    """One of a convolution's three passes. It writes the array that `result` names, and reads the others."""

    result: ConvResult
    window: Window2d
    x: Array
    filters: Array
    y: Array
    finish: Finish = Finish()

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.x, self.filters, self.y


class GruArrays(NamedTuple):
    """What a GRU's forward and backward both work on. `weight` is the one that multiplies the state."""

    weight: Array
    gates: Array
    """[n, T, 3H]. It comes to forward with the inputs' products, and leaves with the gates' values."""
    before: Array
    recurrent: Array
    """Both are [n, T, H]: the state before each step, and that state's term within the candidate."""
    work: Array
    """[n, 3H], of which nothing is kept."""


class Labelled(NamedTuple):
    """Rows of scores for the classes, a label for each row, and the label of the rows to leave out."""

    logits: Array
    labels: Array
    ignore: int | None


class Operations(Protocol):
    """The operations that layers are written in.

    Arrays are C-contiguous unless stated. Images are [n, H, W, C], and filters [O, kh, kw, C / groups].
    Activations are float32 or, on a GPU, bfloat16; parameters and their gradients are always float32.
    Every operation overwrites its outputs, and gives the same bits on every run. `key` is a call's.
    """

    def load_input(self, form: Form, table: Array, rows: Array, key: Array, out: Array) -> None: ...

    def convert(self, source: Array, out: Array) -> None:
        """Copies, between any two of float32, bfloat16 and int64."""

    def add(self, source: Array, total: Array) -> None: ...

    def transpose(self, source: Array, out: Array) -> None:
        """Copies from [n, a, b] to [n, b, a]."""

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        """Multiplies two matrices, which may be transposed views."""

    def column_sums(self, matrix: Array, out: Array) -> None: ...

    def bias_relu(self, x: Array, bias: Array | None, relu: bool, y: Array) -> None:
        """Adds a bias along the last axis, and perhaps applies a ReLU. `y` may be `x`."""

    def relu_gradient(self, dy: Array, y: Array, dx: Array, dbias: Array | None) -> None:
        """Writes a ReLU's gradient to `dx`, which may be `dy`, and its column sums to `dbias`."""

    def pack_filters(self, packing: ConvPacking, weight: Array, filters: Array) -> None:
        """Lays out a weight, which is [O, C / groups, kh, kw], as filters."""

    def unpack_filters(self, packing: ConvPacking, filters: Array, weight: Array) -> None: ...

    def unfold(self, packing: ConvPacking, x: Array, unfolded: Array) -> None: ...

    def fold(self, packing: ConvPacking, unfolded: Array, dx: Array) -> None:
        """Does the transpose of `unfold`."""

    def plan_conv(self, conv: ConvPass) -> None:
        """Prepares a pass before it is first run on such shapes. It may wait, and overwrite its arrays."""

    def convolve(self, conv: ConvPass) -> None: ...

    def max_pool(self, window: Window2d, x: Array, y: Array, winners: Array) -> None:
        """Takes each window's maximum, and a NaN wins.

        `winners`, shaped as `y`, notes the first maximum's place in the device's own way.
        """

    def max_pool_gradient(self, window: Window2d, dy: Array, winners: Array, dx: Array) -> None: ...

    def average_pool(self, window: Window2d, count_padding: bool, x: Array, y: Array) -> None:
        """Takes each window's mean. The part of a window that hangs beyond the padding never counts."""

    def average_pool_gradient(self, window: Window2d, count_padding: bool, dy: Array, dx: Array) -> None: ...

    def lrn(self, terms: Normalization, x: Array, y: Array) -> None: ...

    def lrn_gradient(self, terms: Normalization, x: Array, dy: Array, dx: Array) -> None: ...

    def dropout(self, x: Array, y: Array, key: Array, rate: float) -> None:
        """For [n, pixels, C] arrays: zeroes values whose `seeds.random_bits` are low, and scales the rest."""

    def uniform(self, key: Array, out: Array) -> None:
        """Fills [n, count] as `seeds.uniform` does."""

    def take_rows(self, table: Array, indices: Array, out: Array) -> None:
        """An index beyond the table gives NaN."""

    def sum_rows(self, rows: Array, indices: Array, table: Array) -> None:
        """Does the transpose of `take_rows`."""

    def gru(self, gru: GruArrays, input_bias: Array | None, state_bias: Array | None, states: Array) -> None:
        """Runs a GRU's steps, and writes the state after each to `states`, which is [n, T, H]."""

    def gru_gradient(self, gru: GruArrays, dstates: Array, dhidden: Array) -> None:
        """Leaves in `gates` the gradient of the inputs' products, and in `dhidden` that of the states'."""

    def softmax_cross_entropy(
        self, rows: Labelled, count_ignored: bool, factor: Array, gradient: Array | None, scores: Array
    ) -> None:
        """Writes each row's loss and count to `scores`. A label that is no class gives NaN."""

    def accuracy(self, rows: Labelled, top_k: int, scores: Array) -> None: ...

    def tally(self, scores: Array, totals: Array) -> None:
        """Adds pairs of a value and a count to two float64."""
