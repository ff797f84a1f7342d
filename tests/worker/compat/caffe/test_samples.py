"""Caffe's own examples, and the figures that are known of them."""

import gzip
import re
from pathlib import Path

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.worker.compat.open import open_job, open_model
from pscluster.worker.data.formats.write import datum, numbered, write_lmdb
from tests.worker.compat.caffe.rig import Trained, predict, values_of

MNIST, CIFAR = "examples/mnist/", "examples/cifar10/"
MODEL = MNIST + "lenet_iter_10000.caffemodel"
LIGHT = [
    *(f"{MNIST}lenet_{name}.prototxt" for name in ("solver", "solver_adam", "solver_rmsprop")),
    *(f"{MNIST}lenet_{name}_solver.prototxt" for name in ("adadelta", "multistep", "consolidated")),
    *(
        f"{MNIST}mnist_autoencoder_solver{name}.prototxt"
        for name in ("", "_adadelta", "_adagrad", "_nesterov")
    ),
    *(f"{CIFAR}cifar10_quick_solver{name}.prototxt" for name in ("", "_lr1")),
    *(f"{CIFAR}cifar10_full_solver{name}.prototxt" for name in ("", "_lr1", "_lr2")),
]
QUICK = [name for name in LIGHT if name.endswith("solver.prototxt")]
"""These have each net once or more. The others only change the rule or the rate."""
HEAVY = [f"models/{name}/solver.prototxt" for name in ("bvlc_alexnet", "bvlc_reference_caffenet")]
BROKEN = MNIST + "lenet_auto_solver.prototxt"


def mnist(shared_data, part):
    images, labels = (
        np.frombuffer(
            gzip.decompress((shared_data / "mnist" / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8
        )
        for name in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 1, 28, 28), labels[8:]


def test_the_lists_here_have_every_solver(bare_samples):
    found = {str(path.relative_to(bare_samples)) for path in bare_samples.rglob("*solver*.prototxt")}
    assert found == {*LIGHT, *HEAVY, BROKEN}


@pytest.mark.parametrize(
    "solver",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in LIGHT + HEAVY],
)
def test_a_sample_trains_and_converts_to_the_same_job(samples, solver, monkeypatch, tmp_path):
    monkeypatch.chdir(samples)
    job = open_job(solver, ["train.steps=2", "train.batch=4"])
    trained = Trained(job)
    assert np.isfinite(trained.losses).all()
    assert all(
        (trained.weights[name] != start).any() for name, start in trained.initial.items() if "weight" in name
    )
    assert all(np.isfinite(trained.test(phase, 2)["loss"]) for phase in trained.sets if phase != "train")
    assert not any("no effect" in notice or "taken from" in notice for notice in job.notices)
    (tmp_path / "job.yaml").write_text(job.dump())
    monkeypatch.chdir(tmp_path)
    assert open_job("job.yaml").spec == job.spec


def test_the_solver_whose_nets_do_not_exist_names_both(bare_samples):
    with pytest.raises(
        InputError, match=r"(?s):2: train_net: there is no file mnist/.*:3: test_net: there is no"
    ):
        open_job(str(bare_samples / BROKEN))


def test_lenets_solver_as_a_job(samples):
    job = open_job(str(samples / MNIST / "lenet_solver.prototxt"))
    train, test = job.spec.train, job.spec.data.test
    assert f"paths that the working folder lacks are taken from {samples}" in job.notices
    assert (train.steps, train.batch, train.test_every, train.test_at_start) == (10000, 64, 500, True)
    assert (train.shuffle, train.wrap, test.samples, test.batch, test.scale) == (
        False,
        True,
        10000,
        100,
        1 / 256,
    )
    assert (job.spec.checkpoint.every, job.spec.checkpoint.export.prefix) == (5000, "lenet")
    assert [layer.get("phase") for layer in job.spec.model.layers] == [None] * 7 + ["test", None]
    older = open_job(str(samples / MNIST / "lenet_consolidated_solver.prototxt")).spec
    assert [layer | {"phase": 0} for layer in older.model.layers] == [
        x | {"phase": 0} for x in job.spec.model.layers
    ]
    assert (older.train.seed, older.data.tests["test_on_train_set"].samples) == (1701, 60000)


def test_the_test_set_proper_is_the_one_that_is_not_the_training_set(samples):
    spec = open_job(str(samples / MNIST / "mnist_autoencoder_solver.prototxt")).spec
    assert spec.data.test.path.endswith("mnist_test_lmdb")
    assert spec.train.display.tests == ["test_on_train", "test"]


@pytest.mark.parametrize("root", ["bare_samples", "samples"])
@pytest.mark.parametrize(
    ("net", "deploy", "expected"),
    [
        (MNIST + "lenet_train_test", MNIST + "lenet", (5169924, 8086808, 5172224, 431080)),
        (MNIST + "mnist_autoencoder", None, (5948008, 5948008, None, 2837314)),
        (CIFAR + "cifar10_quick_train_test", CIFAR + "cifar10_quick", (31978804, 31987608, 319824, 145578)),
        (CIFAR + "cifar10_full_train_test", CIFAR + "cifar10_full", (36049204, 36058008, 360528, 89578)),
        (
            "models/bvlc_alexnet/train_val",
            "models/bvlc_alexnet/deploy",
            (2129727492, 416362808, 83232440, 60965224),
        ),
        (
            "models/bvlc_reference_caffenet/train_val",
            "models/bvlc_reference_caffenet/deploy",
            (1757220868, 343607608, 68681400, 60965224),
        ),
    ],
)
def test_memory_required_for_data(request, root, net, deploy, expected):
    root = request.getfixturevalue(root)
    model = open_model(f"{root / net}.prototxt", stages=["test-on-test"])
    deployed = deploy and open_model(f"{root / deploy}.prototxt").tops("test", None)[-1].total
    totals = [model.tops(phase, None)[-1].total for phase in ("train", "test")]
    assert (*totals, deployed, sum(tensor.size for tensor in model.graph().tensors)) == expected


def test_lenets_running_totals(bare_samples):
    tops = open_model(str(bare_samples / MNIST / "lenet_train_test.prototxt")).tops
    train = [200960, 3150080, 3887360, 4706560, 4911360, 5039360, 5167360, 5169920, 5169924]
    assert [row.total for row in tops("train", None)] == train
    assert {row.layer: row.total for row in tops("test", None)} == {
        "mnist": 314000,
        "label_mnist_1_split": 314800,
        "conv1": 4922800,
        "pool1": 6074800,
        "conv2": 7354800,
        "pool2": 7674800,
        "ip1": 7874800,
        "relu1": 8074800,
        "ip2": 8078800,
        "ip2_ip2_0_split": 8086800,
        "accuracy": 8086804,
        "loss": 8086808,
    }
    assert tops("train", 2)[0].shapes == [(2, 1, 28, 28), (2,)]


@pytest.mark.parametrize(
    ("count", "right", "loss"),
    [(500, 495, 0.024221), pytest.param(10000, 9914, 0.027269, marks=pytest.mark.slow)],
)
def test_the_sample_model_has_its_check_values_and_accuracy(bare_samples, shared_data, count, right, loss):
    graph = open_model(
        str(bare_samples / MNIST / "lenet.prototxt"), [f"model.weights={bare_samples / MODEL}"]
    ).graph()
    values = values_of(graph)
    for name, expected in {
        "conv1": (0.048347, 1.532513, -0.093262),
        "conv2": (0.034611, -96.883841, -2.436563),
        "ip1": (0.022733, -29.472509, 0.169352),
        "ip2": (0.043038, -0.197706, -0.000010),
    }.items():
        weight, bias = (values[f"{name}.{role}"].astype(np.float64) for role in ("weight", "bias"))
        assert (weight.flat[0], weight.sum(), bias.sum()) == pytest.approx(expected, abs=2e-5)
    images, labels = (part[:count] for part in mnist(shared_data, "t10k"))
    chances = np.concatenate(
        [predict(graph, values, {"data": part / 256})["prob"] for part in np.split(images, count // 500)]
    )
    assert (chances.argmax(axis=1) == labels).sum() == right
    assert -np.log(chances[np.arange(count), labels]).mean() == pytest.approx(loss, abs=2e-6)


def test_a_snapshot_is_a_net_with_its_own_weights(bare_samples):
    model = open_model(str(bare_samples / MODEL))
    assert model.tops("train", None)[-1].total == 5169924
    assert values_of(model.graph())["ip2.weight"].flat[0] == pytest.approx(0.043038, abs=1e-6)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_unmodified_lenet_solver_reaches_98_9_on_two_workers(bare_samples, shared_data, launch):
    for part, name in (("train", "train"), ("t10k", "test")):
        write_lmdb(Path(f"{MNIST}mnist_{name}_lmdb"), numbered(map(datum, *mnist(shared_data, part))))
    run = launch(bare_samples / MNIST / "lenet_solver.prototxt", cluster__workers=2).wait(seconds=1700)
    print(run.result)
    assert run.result["metrics"]["test_accuracy"] >= 0.989
    assert len(re.findall(r"Iteration \d+, Testing net \(#0\)", run.output)) == 21
    names = {f"lenet_iter_{step}.{kind}" for step in (5000, 10000) for kind in ("caffemodel", "solverstate")}
    assert {path.name for path in (run.out / "snapshots").iterdir()} == names
