"""The tools on Caffe's and SINGA's own files."""

import gzip

import numpy as np
import pytest
from safetensors.numpy import load_file

from pscluster.worker.compat.open import open_model

MNIST = "caffe/examples/mnist"


@pytest.mark.parametrize(
    ("file", "words", "data_bytes", "parameters"),
    [
        (f"{MNIST}/lenet_solver.prototxt", "--shape 1,28,28", 5169924, 431_080),
        (f"{MNIST}/lenet_train_test.prototxt", "--shape 1,28,28 --phase test", 8086808, 431_080),
        (f"{MNIST}/lenet.prototxt", "", 5172224, 431_080),
        (f"{MNIST}/mnist_autoencoder.prototxt", "--shape 1,28,28", 5948008, 2_837_314),
        ("caffe/models/bvlc_alexnet/train_val.prototxt", "", 2129727492, 60_965_224),
        ("caffe/models/bvlc_alexnet/solver.prototxt", "-phase TEST", 416362808, 60_965_224),
        ("caffe/models/bvlc_alexnet/deploy.prototxt", "--phase train", 83232440, 60_965_224),
    ],
)
def test_memory_has_caffes_figures_with_no_data(ps_model, samples, file, words, data_bytes, parameters):
    found = ps_model("memory", samples / file, *words.split(), "--json").json
    assert (found["data_bytes"], found["parameters"]) == (data_bytes, parameters)


def test_time_has_caffes_layers(ps_model, samples):
    words = ["-model", samples / MNIST / "lenet_train_test.prototxt", "-phase", "TEST", "-iterations", 1]
    layers = ps_model("time", *words, "--shape", "1,28,28", "--batch", 2, "--json").json["layers"]
    names = "mnist label_mnist_1_split conv1 pool1 conv2 pool2 ip1 relu1 ip2 ip2_ip2_0_split accuracy loss"
    assert [layer["name"] for layer in layers] == names.split()
    assert layers[0]["forward_ms"] > 0


def test_the_sample_caffemodel_gets_9914_digits_right(ps_model, samples, shared_data):
    digits = shared_data / "mnist/t10k-images-idx3-ubyte.gz"
    labels = np.frombuffer(
        gzip.decompress(digits.with_name("t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8
    )[8:]
    words = [samples / MNIST / "lenet.prototxt", "--weights", samples / MNIST / "lenet_iter_10000.caffemodel"]
    ps_model("predict", *words, "--input", digits, "--scale", 1 / 256, "--output", "y.npy")
    assert (np.load("y.npy").argmax(1) == labels).sum() == 9914


def test_weights_survive_every_format(ps_model, samples):
    net, weights = samples / MNIST / "lenet.prototxt", samples / MNIST / "lenet_iter_10000.caffemodel"
    for output in ("first.safetensors", "w.caffemodel", "w.caffemodel.h5", "last.safetensors"):
        assert (
            ps_model("convert", net, "--weights", weights, "--output", output, "--json").json["values"]
            == 431_080
        )
        weights = output
    first, last = load_file("first.safetensors"), load_file("last.safetensors")
    assert first["conv2.weight"].sum(dtype=np.float64) == pytest.approx(-96.883841, abs=1e-4)
    np.testing.assert_equal(last, first)


@pytest.mark.parametrize(
    "file", [f"{MNIST}/lenet_solver.prototxt", f"{MNIST}/lenet.prototxt", "singa/examples/mnist/conv.conf"]
)
def test_a_converted_job_is_the_same_job(ps_model, samples, tmp_path, file):
    ps_model("convert", samples / file, "--output", "job.yaml")
    assert (tmp_path / "job.yaml").read_text() == ps_model("convert", samples / file).out
    written, original = open_model("job.yaml").spec, open_model(str(samples / file)).spec
    assert written == original if original.data else written.model == original.model
    ps_model("convert", "digits", "--output", "job.yaml", "--force")
    assert open_model("job.yaml").spec.name == "digits"
