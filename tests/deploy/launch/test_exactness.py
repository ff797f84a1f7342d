"""Whole jobs against one PyTorch process."""

import numpy as np
import pytest

from pscluster.common.spec.load import load_job
from pscluster.worker.engine.train.declare import declare
from tests.harness import assert_close, small_job
from tests.oracle import oracle

CONVOLUTIONAL = {
    "layers": [
        {"type": "conv", "name": "conv", "filters": 6, "kernel": 3, "lr_mult": [1, 2], "decay_mult": [1, 0]},
        {"type": "tanh"},
        {"type": "pool", "mode": "avg", "kernel": 2, "stride": 2},
        {"type": "dense", "name": "fc1", "units": 600},
        {"type": "sigmoid"},
        {"type": "dropout", "rate": 0.25},
        {"type": "dense", "name": "fc2", "units": 4, "lr_mult": 0.5},
    ]
}
IMAGES = {"train": {"inputs": "x.npy", "labels": "y.npy", "shape": [2, 6, 8]}}
FULL_SGD = {
    "type": "sgd",
    "lr": 0.02,
    "momentum": 0.9,
    "weight_decay": 0.01,
    "clip_norm": 1.5,
    "schedule": {"type": "cosine", "warmup": 5},
}
LAYOUTS = {
    "alone": {"workers": 1, "servers": 0},
    "1 worker, 1 server": {"workers": 1, "servers": 1},
    "3 workers, 2 servers": {"workers": 3, "servers": 2},
    "3 workers, 2 servers, tcp": {"workers": 3, "servers": 2, "transport": "tcp"},
    "2 copies, encrypted": {"workers": 2, "servers": 3, "replicas": 2, "transport": "tcp", "encrypt": True},
}
QUICK = ("alone", "3 workers, 2 servers", "2 copies, encrypted")


@pytest.mark.parametrize(
    "layout", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in LAYOUTS]
)
def test_every_layout_equals_one_process(tmp_path, launch, layout, job_gpus):
    cluster = {**LAYOUTS[layout], "gpus": job_gpus}
    job = small_job(tmp_path, model=CONVOLUTIONAL, data=IMAGES, optimizer=FULL_SGD, cluster=cluster)
    run = launch(job)
    expected, unclipped = oracle(job), oracle(job, overrides=["optimizer.clip_norm=null"])
    assert_close(run.wait().weights, expected)
    assert abs(expected["fc2.weight"] - unclipped["fc2.weight"]).max() > 1e-3, "clipping never took effect"
    assert len(run.events("view")) == 1


@pytest.mark.parametrize("transport", ["tcp", pytest.param("auto", marks=pytest.mark.slow)])
def test_two_runs_of_one_layout_are_bit_identical(tmp_path, launch, job_gpus, transport):
    cluster = {"workers": 3, "gpus": job_gpus}
    job = small_job(tmp_path, model=CONVOLUTIONAL, data=IMAGES, optimizer=FULL_SGD, cluster=cluster)
    runs = [launch(job), launch(job, cluster__transport=transport)]
    assert len({(run.wait().out / "model.safetensors").read_bytes() for run in runs}) == 1


@pytest.mark.parametrize("samples", [pytest.param(101, marks=pytest.mark.slow), 3])
def test_uneven_data_on_four_workers(tmp_path, launch, samples):
    job = small_job(tmp_path, samples, train={"steps": 30, "batch": 50}, cluster={"workers": 4})
    assert_close(launch(job).wait().weights, oracle(job))


@pytest.mark.slow
def test_a_batch_smaller_than_the_team(tmp_path, launch):
    job = small_job(tmp_path, train={"steps": 30, "batch": 3}, cluster={"workers": 4})
    assert_close(launch(job).wait().weights, oracle(job))


@pytest.mark.slow
def test_micro_batches_with_adam(tmp_path, launch, job_gpus):
    optimizer = {"type": "adamw", "lr": 0.001, "eps": 1e-4}
    train = {"steps": None, "epochs": 10, "micro_batch": 5}
    job = small_job(tmp_path, train=train, optimizer=optimizer, cluster={"gpus": job_gpus})
    run = launch(job).wait()
    assert run.result["steps"] == 40
    assert_close(run.weights, oracle(job))


@pytest.mark.parametrize("servers", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_batch_norm_statistics_bypass_the_optimiser(tmp_path, launch, servers):
    layers = [
        {"type": "dense", "units": 8},
        {"type": "batch_norm", "name": "bn"},
        {"type": "dense", "units": 4},
    ]
    cluster = {"workers": 1, "servers": servers}
    job = small_job(tmp_path, model={"layers": layers}, optimizer=FULL_SGD, cluster=cluster)
    assert_close(launch(job).wait().weights, oracle(job))


def test_the_exported_model_evaluates_as_the_workers_did(tmp_path, launch):
    from tests.worker.engine.twin import Twin

    layers = [{"type": "batch_norm", "name": "bn"}, {"type": "dense", "name": "fc", "units": 4}]
    data = {"test": {"inputs": "x.npy", "labels": "y.npy"}}
    run = launch(small_job(tmp_path, model={"layers": layers}, data=data, cluster={"workers": 3})).wait()
    x, y = np.load(tmp_path / "x.npy"), np.load(tmp_path / "y.npy")
    # Older releases of safetensors do not give the tensors in the file's order.
    order = [tensor.name for tensor in declare(load_job(str(tmp_path / "job.yaml")).spec).graph.tensors]
    twin = Twin({"layers": layers}, (96,), {name: run.weights[name] for name in order}, 0).eval()
    assert run.result["metrics"]["test_loss"] == pytest.approx(twin.loss(x, y, 0).item(), abs=1e-5)
    assert np.corrcoef(run.weights["bn.running_mean"], x.mean(0))[0, 1] > 0.5


@pytest.mark.slow
def test_no_steps_export_the_initial_weights_whatever_the_layout(tmp_path, launch):
    job = small_job(tmp_path, train={"steps": 0}, cluster={"workers": 3})
    assert_close(launch(job).wait().weights, oracle(job), tolerance=0)


def test_ignored_labels_and_wrapped_epochs_do_not_depend_on_the_split(tmp_path, launch, job_gpus):
    torch = pytest.importorskip("torch")
    layers = [
        {"type": "dense", "name": "fc", "units": 4, "init": 0},
        {"type": "softmax_cross_entropy", "ignore_label": 0},
    ]
    sections = {
        "train": {"steps": 20, "shuffle": False, "wrap": True, "micro_batch": 4},
        "data": {"test": {"inputs": "x.npy", "labels": "y.npy"}},
        "cluster": {"workers": 3, "servers": 1, "gpus": job_gpus},
    }
    run = launch(small_job(tmp_path, model={"layers": layers}, **sections))
    x, y = (torch.from_numpy(np.load(tmp_path / name)) for name in ("x.npy", "y.npy"))
    fc, loss = torch.nn.Linear(96, 4), torch.nn.CrossEntropyLoss(ignore_index=0)
    fc.load_state_dict({name: 0 * value for name, value in fc.state_dict().items()})
    optimizer = torch.optim.SGD(fc.parameters(), lr=0.002, momentum=0.9)
    for rows in (torch.arange(20 * 32) % len(x)).split(32):
        optimizer.zero_grad()
        loss(fc(x[rows]), y[rows]).backward()
        optimizer.step()
    assert_close(run.wait().weights, {f"fc.{name}": value.numpy() for name, value in fc.state_dict().items()})
    assert run.result["metrics"]["test_loss"] == pytest.approx(loss(fc(x), y).item(), abs=1e-5)
