"""Our outputs against OpenCV's Caffe reader, on weights that we export."""

from pathlib import Path

import numpy as np
import pytest

from pscluster.worker.compat.open import open_model
from pscluster.worker.engine.graph.caffe_weights import write_caffemodel
from tests.worker.compat.caffe.nets import NETS, lively_values
from tests.worker.compat.caffe.rig import predict

cv2 = pytest.importorskip("cv2")


def compare(path, batch=2):
    graph, random = open_model(str(path)).graph(), np.random.default_rng(4)
    values = lively_values(graph, random)
    write_caffemodel(Path("out.caffemodel"), graph, values)
    x = random.standard_normal((batch, *graph.phases["test"].inputs["data"].shape), np.float32)
    theirs = cv2.dnn.readNetFromCaffe(str(path), "out.caffemodel")
    theirs.enableWinograd(False)
    theirs.setInput(x)
    # Probabilities alone would hide small differences among a thousand classes.
    last = [node.inputs[0] for node in graph.phases["test"].nodes if node.layer.name == "prob"]
    names = [*graph.outputs, *last]
    ours = predict(graph, values, {"data": x}, names)
    for name, expected in zip(names, theirs.forward(names), strict=True):
        assert np.ptp(expected) > 1e-3, name
        assert ours[name].shape == expected.shape, name
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", NETS)
def test_nets_of_every_kind_of_layer(name):
    Path("net.prototxt").write_text(NETS[name])
    compare("net.prototxt")


@pytest.mark.parametrize(
    "net",
    [
        "examples/mnist/lenet",
        "examples/cifar10/cifar10_quick",
        "examples/cifar10/cifar10_full",
        pytest.param("models/bvlc_alexnet/deploy", marks=pytest.mark.slow),
        pytest.param("models/bvlc_reference_caffenet/deploy", marks=pytest.mark.slow),
    ],
)
def test_the_deploy_nets(bare_samples, net):
    compare(bare_samples / f"{net}.prototxt")
