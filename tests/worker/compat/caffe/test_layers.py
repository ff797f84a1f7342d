"""The forms of layers that OpenCV cannot vouch for, and imported nets on a GPU."""

from pathlib import Path

import numpy as np
import pytest

from pscluster.worker.compat.open import open_model
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.execute.net import Net
from tests.harness import assert_close
from tests.worker.compat.caffe.nets import NETS, lively_values
from tests.worker.compat.caffe.rig import conv, dense, inputs, layer, predict
from tests.worker.engine.conftest import gpu  # noqa: F401

COMPOSED = (
    inputs(data=(3, 2, 3, 4), label=(3,))
    + layer("exp", "Exp", "data", "exp_param { base: 2 scale: 0.5 shift: -1 }")
    + layer("log", "Log", "data", "log_param { base: 10 scale: 3 shift: 2 }")
    + layer(
        "fill", "DummyData", "", "dummy_data_param { shape { dim: [3, 1, 3, 4] } data_filler { value: 2 } }"
    )
    + layer("padded", "Concat", "data fill")
    + layer("chance", "MultinomialLogisticLoss", "data label", "loss_weight: 0")
    + layer("bnll", "BNLL", "data")
    + layer("swish", "Swish", "data", "swish_param { beta: 2 }")
    + layer("clip", "Clip", "data", "clip_param { min: 0.2 max: 0.7 }")
    + layer("above", "Threshold", "data", "threshold_param { threshold: 0.5 }")
    + layer("mvn", "MVN", "data")
    + layer("pixels", "ArgMax", "data", "argmax_param { axis: 1 }")
    + layer("best", "ArgMax", "data")
    + layer("squares", "Reduction", "data", "reduction_param { operation: SUMSQ axis: 2 coeff: 0.5 }")
    + layer("l1", "Reduction", "data", "reduction_param { operation: ASUM coeff: 2 } loss_weight: 0.1")
    + layer("svm", "HingeLoss", "data label", "hinge_loss_param { norm: L2 }")
)


def opened(net):
    Path("net.prototxt").write_text(net)
    graph, random = open_model("net.prototxt").graph(), np.random.default_rng(3)
    given = {
        name: random.random((3, *own.shape), np.float32) for name, own in graph.phases["test"].inputs.items()
    }
    return graph, lively_values(graph, random), given


def test_forms_that_opencv_lacks():
    graph, w, given = opened(
        layer(
            "in", "DummyData", "", "dummy_data_param { num: 3 channels: 2 height: 2 width: 2 }", "data other"
        )
        + layer("bias", "Bias", "data", "bias_param { axis: 2 num_axes: -1 }")
        + layer("added", "Bias", "data other", "bias_param { axis: 0 }")
        + layer("gain", "Scale", "data", "scale_param { axis: 0 num_axes: 0 }")
        + layer("one", "Concat", "data")
        + layer("tiled", "Tile", "one", "tile_param { axis: 2 tiles: 3 }")
        + layer("pick", "Pooling", "data", "pooling_param { pool: STOCHASTIC kernel_size: 2 }")
        + dense("turned", "data", 5, inner="transpose: true")
        + conv("both", "data other", 1, "kernel_size: 1 bias_term: false", tops="p q")
    )
    x, other = given["data"], given["other"]
    expected = {
        "bias": x + w["bias.bias"],
        "added": x + other,
        "gain": x * w["gain.weight"],
        "tiled": np.tile(x, (1, 1, 3, 1)),
        "pick": (x * x).sum((2, 3), keepdims=True) / x.sum((2, 3), keepdims=True),
        "turned": x.reshape(3, -1) @ w["turned.weight"] + w["turned.bias"],
        "both": (x * w["both.weight"]).sum(1, keepdims=True),
        "both_": (other * w["both.weight"]).sum(1, keepdims=True),
    }
    assert_close(predict(graph, w, given), expected)


def test_the_rarer_forms_of_losses():
    last_axis = "softmax_param { axis: 2 } loss_param { normalization: BATCH_SIZE }"
    graph, _, given = opened(
        inputs(data=(3, 4, 5), label=(3, 4), a=(3, 2), b=(3, 2), same=(3,))
        + layer("steps", "SoftmaxWithLoss", "data label", f"{last_axis} loss_weight: [1, 0]", "steps prob")
        + layer("pairs", "ContrastiveLoss", "a b same", "contrastive_loss_param { legacy_version: true }")
        + layer("bits", "SigmoidCrossEntropyLoss", "a b", "loss_param { normalize: true }")
    )
    given |= {"label": np.ones((3, 4), np.float32), "same": np.array([[1], [0], [0]])}
    chances = np.exp(given["data"]) / np.exp(given["data"]).sum(2, keepdims=True)
    assert_close(predict(graph, {}, given), {"prob": chances})
    net, a, b = Net(graph, open_device("cpu", 1), 0), given["a"], given["b"]
    net.evaluate([], given)
    squares, totals = ((a - b) ** 2).sum(1), net.take_totals("test")
    assert [totals[name] / 3 for name in ("steps", "pairs", "bits")] == pytest.approx(
        [
            -np.log(chances[..., 1]).mean(),
            (squares[0] + np.maximum(1 - squares[1:], 0).sum()) / 6,
            (np.log1p(np.exp(a)) - a * b).mean(),
        ],
        rel=1e-5,
    )


def test_the_layers_that_are_composed_of_several():
    graph, _, given = opened(COMPOSED)
    x = given["data"]
    centred = x - x.mean((2, 3), keepdims=True)
    expected = {
        "exp": 2 ** (0.5 * x - 1),
        "log": np.log10(3 * x + 2),
        "padded": np.concatenate([x, np.full((3, 1, 3, 4), 2)], 1),
        "bnll": np.log1p(np.exp(x)),
        "swish": x / (1 + np.exp(-2 * x)),
        "clip": x.clip(0.2, 0.7),
        "above": (x > 0.5).astype(np.float32),
        "mvn": centred / centred.std((2, 3), keepdims=True),
        "pixels": x.argmax(1, keepdims=True),
        "best": x.reshape(3, -1).argmax(1).reshape(3, 1, 1, 1),
        "squares": 0.5 * (x * x).sum((2, 3)),
    }
    assert_close(predict(graph, {}, given), expected)
    net, flat = Net(graph, open_device("cpu", 1), 0), x.reshape(3, -1)
    net.evaluate([], given | {"label": np.zeros((3, 1), np.int64)})
    hinge = ((1 - flat[:, 0]) ** 2).sum() + ((1 + flat[:, 1:]) ** 2).sum()
    totals = net.take_totals("test")
    assert [totals[name] / 3 for name in ("chance", "l1", "svm", "loss")] == pytest.approx(
        [-np.log(flat[:, 0]).mean(), 2 * x.sum(), hinge / 3, 0.2 * x.sum() + hinge / 3], rel=1e-5
    )


def test_memory_data_gives_shapes():
    block = "memory_data_param { batch_size: 7 channels: 2 height: 3 width: 4 }"
    opened(layer("in", "MemoryData", "", block, "x y") + layer("t", "TanH", "x"))
    assert open_model("net.prototxt").tops("test", None)[0].shapes == [(7, 2, 3, 4), (7,)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*NETS, "composed"])
def test_a_gpu_gives_what_the_cpu_gives(gpu, name):  # noqa: F811
    graph, values, given = opened(NETS.get(name, COMPOSED))
    assert_close(predict(graph, values, given, device=gpu), predict(graph, values, given), 1e-4)
