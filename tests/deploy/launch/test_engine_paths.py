"""The paths that only a GPU takes: bursts, streamed input, and an early forward."""

import numpy as np
import pytest

from pscluster.worker.engine.train.loader import RESIDENT_BYTES
from tests.harness import ENDLESS, assert_close, small_job
from tests.oracle import oracle

ALONE = {"workers": 1, "servers": 0}
gpu_only = pytest.mark.parametrize("job_gpus", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@gpu_only
def test_a_burst_skips_the_steps_that_are_not_finite(tmp_path, launch, job_gpus):
    model = {"layers": [{"type": "dense", "units": 1}], "loss": "mse"}
    train = {"steps": 60, "batch": 8, "shuffle": False}
    job = small_job(tmp_path, 200, model=model, train=train, cluster={**ALONE, "gpus": job_gpus})
    x = np.load(tmp_path / "x.npy")
    x[100] = 1e30
    np.save(tmp_path / "x.npy", x)
    run = launch(job).wait()
    assert_close(run.weights, oracle(job, skip=(12, 37)))
    assert len(run.events("view")) == 3


@gpu_only
def test_bursts_stop_for_checkpoints_and_resume_with_micro_batches(tmp_path, launch, job_gpus):
    sections = {
        "train": {"steps": ENDLESS, "micro_batch": 12},
        "optimizer": {"type": "adam", "lr": 1e-6, "eps": 1e-3},
        "checkpoint": {"every": 37, "keep": 1000},
    }
    job = small_job(tmp_path, cluster={**ALONE, "gpus": job_gpus}, **sections)
    run = launch(job)
    run.until_steps(80)
    step, weights = run.interrupt()
    assert (run.out / "checkpoints/step-00000037").is_dir()
    assert_close(weights, oracle(job, step))
    resumed = launch(job, "--resume", out=run.out, train__steps=step + 50).wait()
    assert_close(resumed.weights, oracle(job, step + 50))


@gpu_only
def test_a_set_too_large_to_stay_on_the_gpu_is_streamed(tmp_path, launch, job_gpus):
    model = {"layers": [{"type": "dense", "units": 4}]}
    samples = RESIDENT_BYTES // (4 * 4096) + 1
    job = small_job(tmp_path, samples, model=model, cluster={**ALONE, "gpus": job_gpus})
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((samples, 4096), np.float32) - 0.5)
    assert_close(launch(job).wait().weights, oracle(job))


@gpu_only
def test_forward_begins_while_later_tensors_are_on_their_way(tmp_path, launch, job_gpus):
    wide = [{"type": "dense", "units": 1200}, {"type": "tanh"}]
    model = {"layers": [*wide, *wide, *wide, {"type": "dense", "units": 4}]}
    data = {"test": {"inputs": "x.npy", "labels": "y.npy"}}
    train = {"steps": 40, "test_every": 15}
    job = small_job(
        tmp_path, model=model, data=data, train=train, cluster={"gpus": job_gpus, "update": "servers"}
    )
    assert_close(launch(job).wait().weights, oracle(job))


@gpu_only
def test_replayed_steps_leave_the_test_sets_preparation_alone(tmp_path, launch, job_gpus):
    """The loss allocates as it runs, and the test set's scale reaches the GPU only after that."""
    model = {"layers": [{"type": "dense", "name": "fc", "units": 1}], "loss": "mse"}
    source = {"inputs": "x.npy", "labels": "y.npy", "scale": 1 / 256}
    sections = {"data": {"train": source, "test": source}, "train": {"test_every": 20}}
    job = small_job(tmp_path, model=model, cluster={**ALONE, "gpus": job_gpus}, **sections)
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).integers(256, size=(101, 96), dtype=np.uint8))
    run = launch(job).wait()
    errors = x / 256 @ run.weights["fc.weight"][0] + run.weights["fc.bias"] - np.load(tmp_path / "y.npy")
    assert run.result["metrics"]["test_loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)
