"""A net with its parameters and gradients, and the models that several tests use."""

import numpy as np

from pscluster.common.spec.model import ModelSpec
from pscluster.worker.data.samples.form import Input
from pscluster.worker.engine.base.seeds import derive_key, dropout_threshold, random_bits
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.graph.build import build_graph

SEED = 11

LENET = [
    {"type": "conv", "name": "conv1", "filters": 20, "kernel": 5},
    {"type": "pool", "mode": "max", "kernel": 2, "stride": 2},
    {"type": "conv", "name": "conv2", "filters": 50, "kernel": 5},
    {"type": "pool", "mode": "max", "kernel": 2, "stride": 2},
    {"type": "dense", "name": "fc1", "units": 500},
    {"type": "relu"},
    {"type": "dense", "name": "fc2", "units": 10},
]

ALEXNET = [
    {"type": "conv", "filters": 24, "kernel": 11, "stride": 4},
    {"type": "relu"},
    {"type": "lrn", "alpha": 0.5},
    {"type": "pool", "kernel": 3, "stride": 2, "ceil": True},
    {"type": "conv", "filters": 32, "kernel": 5, "padding": 2, "groups": 2},
    {"type": "relu"},
    {"type": "pool", "kernel": 3, "stride": 2, "ceil": True},
    {"type": "dense", "units": 520},
    {"type": "relu"},
    {"type": "dropout"},
    {"type": "dense", "units": 100},
]
"""Its kinds of layers, in small."""

RESIDUAL = [
    {"type": "conv", "filters": 8, "kernel": 3, "padding": 1, "bias": False},
    {"type": "batch_norm"},
    {"type": "relu", "name": "stem"},
    {"type": "conv", "filters": 8, "kernel": 3, "padding": 1, "groups": 2},
    {"type": "lrn", "alpha": 0.5},
    {"type": "dropout", "name": "branch", "rate": 0.2},
    {"type": "add", "name": "block", "inputs": ["stem", "branch"]},
    {"type": "conv", "name": "side", "filters": 4, "kernel": 1, "inputs": "stem"},
    {"type": "concat", "inputs": ["block", "side", "data", "stem"]},
    {"type": "pool", "mode": "avg", "kernel": 3, "stride": 2, "ceil": True},
    {"type": "dense", "units": 16},
    {"type": "tanh"},
    {"type": "dense", "units": 5},
]


class Rig:
    """Tensors are views of flat buffers at unaligned offsets. Gradients start as NaN."""

    def __init__(
        self, device, layers, input_shape, loss=None, precision="fp32", inputs=None, offset=1, **keys
    ):
        self.device, self.offset = device, offset
        self.model = {"layers": layers, "loss": loss, **keys}
        given = {"train": {"data": Input(input_shape), **inputs}} if inputs else input_shape
        self.graph = build_graph(ModelSpec(**self.model), given)
        self.inputs = self.graph.phases["train"].inputs
        self.net = Net(self.graph, device, SEED, precision)
        self.random = np.random.default_rng(5)
        # Zero biases and unit variances would hide mistakes.
        self.initial = {
            tensor.name: value
            + self.random.uniform(0.1, 0.4, value.shape).astype(np.float32) * (value.ndim == 1)
            for tensor, value in zip(self.graph.tensors, self.graph.initial_values(SEED), strict=True)
        }
        self.params = self._views(self.initial.values())
        self.grads = self._views(np.full_like(value, np.nan) for value in self.initial.values())

    def _views(self, arrays):
        flat = self.device.from_host(
            np.concatenate([np.zeros(self.offset, np.float32), *(a.ravel() for a in arrays)])
        )
        ends = np.cumsum([self.offset, *(tensor.size for tensor in self.graph.tensors)]).tolist()
        return [flat[ends[i] : ends[i + 1]].reshape(t.shape) for i, t in enumerate(self.graph.tensors)]

    def batch(self, n):
        """Each input by name. Class numbers and indices are drawn among those that there are."""
        classes = {demand.input: demand.classes for demand in self.graph.phases["train"].demands}
        return {
            name: self.random.integers(classes[name], size=(n, *shape))
            if classes.get(name)
            else self.random.standard_normal((n, *shape), np.float32)
            for name, (shape, _) in self.inputs.items()
        }

    def gradients(self, batch, *, parts=None, step=3, ready=None, counted=None):
        """The mean gradient by name, computed in passes of the given sizes."""
        first, n = 0, len(batch["data"])
        for size in parts or [n]:
            part = {name: array[first : first + size] for name, array in batch.items()}
            position = Position(step, first, 1 / n, counted or {})
            own = self.net.begin(
                self.params, self.grads, part, position, accumulate=first > 0, split=bool(ready)
            )
            own.finish(ready)
            first += size
        return self.by_name(self.grads)

    def by_name(self, arrays):
        return {name: self.device.to_host(array) for name, array in zip(self.initial, arrays, strict=True)}


def assert_close(actual, expected, name="", within=1e-5):
    """Relative to the largest value, so that small gradients are held to account too."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape, name
    assert np.isfinite(expected).all(), name
    tolerance = within * max(np.abs(expected).max(), 1e-2)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def dropout_mask(seed, step, layer, first, shape, rate):
    """Which elements the dropout layer of that name keeps, on either device.

    `shape` is [n, features] or [n, C, H, W], and `first` is the first sample's place in the global batch.
    """
    bits = random_bits(derive_key(seed, layer, step), first, shape[0], int(np.prod(shape[1:])))
    return (bits >= np.uint64(dropout_threshold(rate))).reshape(shape)
