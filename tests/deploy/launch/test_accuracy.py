"""Real models on real data."""

import json

import numpy as np
import pytest
import yaml

from pscluster.common.spec.load import load_job
from pscluster.worker.engine.train.declare import declare
from tests.worker.data.rig import open_data


def test_digits_reaches_96_percent_and_leaves_a_whole_run_folder(launch):
    run = launch("digits").wait()
    assert run.result["state"] == "finished"
    assert run.result["steps"] == 800
    assert run.result["metrics"]["test_accuracy"] >= 0.96
    assert {name: value.shape for name, value in run.weights.items()} == {
        "fc1.weight": (128, 64),
        "fc1.bias": (128,),
        "fc2.weight": (10, 128),
        "fc2.bias": (10,),
    }
    assert [event["step"] for event in run.events("test")] == list(range(100, 801, 100))
    assert load_job(str(run.out / "job.yaml")).spec == load_job("digits").spec
    members = ["coordinator", "server-0", "server-1", "worker-0", "worker-1"]
    assert sorted(path.stem for path in (run.out / "logs").glob("*.log")) == members
    status = json.loads((run.out / "status.json").read_text())
    assert (
        len({member["pid"] for member in (status["coordinator"], *status["workers"], *status["servers"])})
        == 5
    )
    assert all(server["bytes_held"] for server in status["servers"])
    assert status["refused"] == 0


@pytest.mark.slow
def test_a_regression_net_beats_the_mean_on_bodyfat(tmp_path, launch, shared_data):
    table = {"format": "csv", "path": str(shared_data / "bodyfat/bodyfat.csv"), "label": "Bodyfat"}
    job = {
        "model": {
            "layers": [{"type": "dense", "units": 10}, {"type": "tanh"}, {"type": "dense", "units": 1}],
            "loss": "mse",
        },
        "data": {"train": {**table, "ignore": "Density", "standardize": True}, "holdout": 0.2},
        "train": {"steps": 400, "batch": 32},
        "optimizer": {"lr": 0.002, "momentum": 0.5},
        "cluster": {"workers": 2, "servers": 2, "gpus": "none"},
    }
    (tmp_path / "bodyfat.yaml").write_text(yaml.safe_dump(job))
    run = launch("bodyfat.yaml")
    spec = load_job(str(tmp_path / "bodyfat.yaml")).spec
    _, test = open_data(spec.data, declare(spec).data, False)
    error_of_the_mean = test.take(np.arange(len(test)))[1].var()
    assert run.wait().result["metrics"]["test_loss"] < 0.6 * error_of_the_mean


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_lenet_reaches_caffes_accuracy(launch, shared_data, job_gpus):
    run = launch("lenet", data__folder=shared_data / "mnist", cluster__gpus=job_gpus).wait(seconds=1700)
    print(run.output)
    assert run.result["steps"] == 10_000
    assert run.result["metrics"]["test_accuracy"] >= 0.989
