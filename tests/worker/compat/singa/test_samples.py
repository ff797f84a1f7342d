"""SINGA's own examples, unmodified."""

import gzip
import math
import re
from pathlib import Path

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.worker.compat.open import open_job, open_model
from pscluster.worker.proto.singa import checkpoint_parts, read_checkpoint
from tests.worker.compat.singa.rig import Training, random_records, write_records

CIFAR = [f"cifar10/{name}" for name in ("job", "cudnn", "hybrid", "cudnn_hybrid")]
ALEXNET = ["alexnet/job", "alexnet/cudnn"]
CHAIN = ["rbm1", "rbm2", "rbm3", "rbm4", "autoencoder"]
ALONE = ["mnist/job", "mnist/conv", *CIFAR, "cifar10/cudnn_bm", "char-rnn/job"]
BROKEN = {"mnist/rbm_job": r":9: a `model` block is of an older SINGA", "char-rnn/sample": "ps-model predict"}
FIGURES = {
    "mnist/job": (11_972_510, []),
    "mnist/conv": (431_080, [12, 4]),
    **dict.fromkeys(CIFAR, (85_098, [15, 7, 3])),
    **dict.fromkeys(ALEXNET, (62_378_344, [27, 13, 6])),
    "rbm/autoencoder": (1_420_814, []),
}


def generate(name):
    """Small data where the conf looks for it. Returns overrides for the paths that are absolute."""
    folder = Path("examples", name.replace("rbm", "mnist")).parent
    folder.mkdir(parents=True, exist_ok=True)
    if "char-rnn" in name:
        (folder / "vocab.txt").write_bytes(bytes(range(32, 127)))
        (folder / "linux_input.txt").write_bytes(bytes(32 + index**2 % 7 for index in range(8000)))
        return []
    shape = {"mnist": (28, 28), "cifar10": (3, 32, 32), "alexnet": (3, 256, 256)}[folder.name]
    for part in ("train", "test"):
        random_records(folder / f"{part}_data.bin", 8 if "alexnet" in name else 100, shape, 10)
    write_records(folder / "image_mean.bin", [np.full(shape, 127, np.float32)])
    files = {"path": "{}_data.bin", "mean": "image_mean.bin"} if "alexnet" in name else {}
    return [
        f"data.{p}.{key}={folder / file.format(p)}" for key, file in files.items() for p in ("train", "test")
    ]


def write_mnist(shared_data):
    for part, stem in (("train", "train"), ("test", "t10k")):
        images, labels = (
            np.frombuffer(
                gzip.decompress((shared_data / "mnist" / f"{stem}-{kind}-ubyte.gz").read_bytes()), np.uint8
            )
            for kind in ("images-idx3", "labels-idx1")
        )
        write_records(f"examples/mnist/{part}_data.bin", images[16:].reshape(-1, 28, 28), labels[8:])


def test_every_sample_is_covered(examples):
    found = {str(path.relative_to(examples).with_suffix("")) for path in examples.glob("*/*.conf")}
    assert found == {*ALONE, *ALEXNET, *BROKEN, *(f"rbm/{name}" for name in CHAIN)}


@pytest.mark.parametrize("name", FIGURES)
def test_parameters_and_pool_outputs_without_data(examples, name):
    graph = open_model(str(examples / f"{name}.conf")).graph()
    pools = [node.layer for node in graph.phases["train"].nodes if node.layer.options.type == "pool"]
    assert (sum(t.size for t in graph.tensors), [pool.output_shape[1] for pool in pools]) == FIGURES[name]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_sample_gets_its_reason(examples, name):
    with pytest.raises(InputError, match=BROKEN[name]):
        open_job(str(examples / f"{name}.conf"))


@pytest.mark.parametrize("name", ALONE)
def test_a_sample_trains(examples, name):
    training = Training(examples / f"{name}.conf", *generate(name), "train.batch=4")
    before, losses = training.weights, training.run(2)
    untrained = 50 * math.log(101) if "char-rnn" in name else math.log(10)
    assert losses[0] == pytest.approx(untrained, rel=0.3)
    assert all((values != before[key]).any() for key, values in training.weights.items())
    assert "test" not in training.sets or "accuracy" in training.test(4)


def test_each_rbm_starts_from_those_before(examples):
    generate("rbm/rbm1")
    known = {}
    for name in CHAIN:
        training = Training(examples / "rbm" / f"{name}.conf", "train.batch=8")
        before = training.weights
        training.run(2)
        moved = {key for key, values in training.weights.items() if (values != before[key]).any()}
        assert moved == (before.keys() if name == "autoencoder" else before.keys() - known.keys())
        assert all((before[key] == known[key]).all() for key in before.keys() & known.keys())
        known |= training.weights
        Path(f"examples/rbm/{name}/checkpoint").mkdir(parents=True)
        parts = checkpoint_parts(training.weights.items(), 6000)
        Path(f"examples/rbm/{name}/checkpoint/step6000-worker0").write_bytes(b"".join(parts))
    assert len(before) == 12


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ALONE, *ALEXNET])
def test_a_sample_launches(examples, launch, name):
    small = ["train.batch=4", "data.test.samples=4", "data.test.batch=2"] if name in ALEXNET else []
    tested = (
        ["data.test.samples=100"]
        if name not in ("char-rnn/job", "cifar10/cudnn_hybrid", "cifar10/hybrid")
        else []
    )
    sets = [word for text in (*generate(name), *tested, *small) for word in ("--set", text)]
    run = launch(examples / f"{name}.conf", *sets, train__steps=3, checkpoint__export__copy_to="kept").wait()
    assert (run.result["state"], run.result["steps"]) == ("finished", 3)
    assert read_checkpoint("kept/step3-worker0").keys() == run.weights.keys()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_rbm_chain_on_mnist(examples, shared_data, launch):
    write_mnist(shared_data)
    for name in CHAIN:
        run = launch(examples / "rbm" / f"{name}.conf").wait(seconds=1800)
        losses = [float(loss) for loss in re.findall(r"Test @ step \d+  .*?= ([\d.]+)", run.output)]
        print(name, losses[0], losses[-1])
        assert losses[-1] < losses[0] / 2
    assert losses[-1] < 6


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_convolutional_net_on_mnist(examples, shared_data, launch):
    write_mnist(shared_data)
    result = launch(examples / "mnist" / "conv.conf").wait(seconds=1800).result
    print(result)
    assert result["metrics"]["test_accuracy"] >= 0.985
