import json
import subprocess

import numpy as np
import pytest

from pscluster.deploy.placement.devices import look
from tests.harness import ENDLESS, command

GIB = 1 << 30


@pytest.mark.parametrize(
    ("name", "phase", "batch", "data_bytes", "parameters"),
    [
        ("lenet", "train", 64, 5169924, 431_080),
        ("lenet", "test", 100, 8086808, 431_080),
        ("cifar10", "train", 100, 31978804, 145_578),
        ("cifar10", "test", 100, 31987608, 145_578),
        ("alexnet", "train", 256, 2129727492, 60_965_224),
    ],
)
def test_bundled_nets_have_caffes_figures(ps_model, name, phase, batch, data_bytes, parameters):
    found = ps_model("memory", name, "--phase", phase, "--batch", batch, "--json").json
    assert (found["data_bytes"], found["parameters"]) == (data_bytes, parameters)
    assert sum(layer["parameters"] for layer in found["layers"]) == parameters
    assert sum(found["parts"].values()) == found["peak_bytes"]


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["lenet"], marks=pytest.mark.slow),
        ["cifar10", "--phase", "test", "--batch", 30],
        ["lenet", "--set", "train.micro_batch=24"],
    ],
)
def test_the_peak_is_what_real_steps_take_on_a_cpu(ps_model, words):
    found = ps_model("memory", *words, "--device", "cpu", "--measure", "--json").json
    assert found["peak_bytes"] == pytest.approx(found["measured_bytes"], rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["lenet", "alexnet"])
def test_the_peak_is_what_real_steps_take_on_a_gpu(gpu, name, precision):
    """In a process of its own, so that the pools start empty and the context can be told."""
    words = ["memory", name, "--gpu=0", "--measure", "--json", f"--set=train.precision={precision}"]
    found = json.loads(subprocess.run([*command("model"), *words], stdout=subprocess.PIPE, check=True).stdout)
    print(name, precision, {key: value for key, value in found.items() if key != "layers"})
    assert found["peak_bytes"] == pytest.approx(found["measured_bytes"], rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [("lenet", (1, 28, 28)), ("alexnet", (3, 227, 227))])
def test_a_jobs_own_worker_takes_what_was_worked_out(gpu, launch, tmp_path, name, shape):
    """By the driver's count for the whole GPU, so nothing else may use it meanwhile."""
    np.save(tmp_path / "x.npy", np.zeros((1024, *shape), np.uint8))
    np.save(tmp_path / "y.npy", np.arange(1024) % 10)
    files = f"{{inputs: {tmp_path}/x.npy, labels: {tmp_path}/y.npy}}"
    sets = [f"--set=data={{train: {files}, test: {files}}}", "--set=cluster={gpus: [0]}"]
    sets.append(f"--set=train={{steps: {ENDLESS}, batch: 256, test_every: 20}}")
    words = [*command("model"), "memory", name, "--measure", "--json", *sets]
    found = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    free, run = look().gpus[0].free_bytes, launch(name, *sets)
    run.until_steps(50)
    taken = free - look().gpus[0].free_bytes - found["measured_overhead_bytes"]
    print(
        name,
        f"a worker took {taken:,} beyond its context;",
        {k: v for k, v in found.items() if k != "layers"},
    )
    assert found["peak_bytes"] == pytest.approx(taken, rel=0.1, abs=32 << 20)


def test_the_largest_batch_is_the_last_that_fits(ps_model):
    def ask(*words):
        return ps_model("memory", "alexnet", "--device", "cuda", "--limit", "4 GiB", "--json", *words).json

    largest = ask()["largest_batch"]
    fitting, next_one = (ask("--batch", n) for n in (largest, largest + 1))
    assert fitting["peak_bytes"] <= 4 * GIB - fitting["overhead_bytes"] < next_one["peak_bytes"]


def test_the_optimiser_and_the_workers_count(ps_model):
    def parts(*words):
        return ps_model("memory", "lenet", "--device", "cuda", "--json", *words).json["parts"]

    sgd, adam, shared = parts(), parts("--set", "optimizer=adam"), parts("--workers", 4)
    assert (sgd["optimizer"], adam["optimizer"], shared["optimizer"]) == (
        sgd["weights"],
        2 * sgd["weights"],
        0,
    )
    assert shared["inputs"] < sgd["inputs"] and shared["activations"] < sgd["activations"]


def test_the_table_has_units_and_a_row_for_each_layer(ps_model):
    lines = ps_model("memory", "lenet", "--device", "cpu").out.splitlines()
    assert lines[3].split()[:7] == ["conv1", "64x20x24x24", "520", "2.95", "MB", "3,150,080", "B"]
    assert "Memory required for data: 5169924 bytes (5.17 MB)" in lines
