"""Workers of the layer engine that run the update, and sum their gradients in a pool, through faults."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from pscluster.common.errors import InputError
from pscluster.common.spec.load import load_job
from pscluster.worker.engine.train.declare import declare
from tests.deploy.launch.conftest import job_gpus  # noqa: F401
from tests.harness import ENDLESS, assert_close, pid_of, small_job
from tests.oracle import oracle
from tests.worker.torch.pool_faults import passes, pools, repeated_steps

PLUGIN = Path(__file__).with_name("pool_plugin.py")
ADAM = {"type": "adam", "lr": 1e-4, "eps": 1e-3, "clip_norm": 0.5}
slow = pytest.mark.slow


@pytest.fixture
def start(job_gpus, launch, tmp_path):  # noqa: F811
    """Starts a job of three workers. GPUs form their pool by default, and CPUs have to be told."""

    def run(*words, arguments=(), out=None, cluster=None, **sections):
        own = {"workers": 3, "gpus": job_gpus, "balance": "off"}
        own |= {"update": "workers" if job_gpus == "none" else "auto", **(cluster or {})}
        job = small_job(tmp_path, cluster=own, **{"train": {"steps": 16}, "optimizer": ADAM, **sections})
        return launch(job, *arguments, out=out, env={"FAULTS": " ".join(words)}, model__plugins=f"[{PLUGIN}]")

    return run


@pytest.fixture
def train(start, tmp_path):
    """Runs a job to its end, and checks that every fault has fired and that its model is one process's."""

    def run(*words, **options):
        done = start(*words, **options).wait()
        for fault in (word.partition("=")[0] for word in words if "@" in word):
            assert (tmp_path / f"{fault}.fired").exists()
        assert_close(done.weights, oracle(tmp_path / "job.yaml"))
        return done

    return run


def test_a_death_in_mid_sum_costs_one_step_and_no_memory(train, job_gpus, tmp_path):  # noqa: F811
    """On a GPU this counts the memory of the whole card, so no other test may run beside it."""
    width = 768 if job_gpus == "none" else 2**19
    layers = [{"type": "dense", "units": width}, {"type": "tanh"}, {"type": "dense", "units": 4}]
    optimizer = {"type": "sgd", "lr": 1e-3, "momentum": 0.9, "clip_norm": 0.5}
    run = train("dies_in_sum=worker-1@4", model={"layers": layers}, optimizer=optimizer)
    assert pools(tmp_path) == [(3, 3), (2, 2), (3, 3)]
    assert [step for step in repeated_steps(tmp_path) if step <= 4] == [4]
    assert max(event["redone"] for event in run.events("view")) <= 1
    before, after = passes(tmp_path)[4]["memory"], passes(tmp_path)[-1]["memory"]
    assert before == after == 3 if job_gpus == "none" else after - before < 2 * 100 * width, (before, after)
    status = json.loads((run.out / "status.json").read_text())
    assert [worker["sums_on_gpu"] for worker in status["workers"]] == [True] * 3
    assert sum(server["bytes_held"] for server in status["servers"]) <= 2**22


@slow
def test_a_step_counts_for_a_worker_whose_block_has_gone_before_the_reply_came(train, tmp_path):
    train("misses_reply=worker-0@4", "dies=worker-1@5")
    assert 4 not in repeated_steps(tmp_path) and pools(tmp_path) == [(3, 3), (2, 2), (3, 3)]


@slow
def test_a_worker_that_never_hears_that_the_sum_is_whole_takes_the_step_from_another(train, tmp_path):
    train("misses_word=worker-0@4", "dies=worker-1@5")
    assert 4 not in repeated_steps(tmp_path) and pools(tmp_path) == [(3, 3), (2, 2), (3, 3)]
    assert next(own["how"] for own in passes(tmp_path) if own["step"] == 5) == "fetched"


@slow
def test_a_worker_that_wakes_in_mid_sum_harms_nobody(train, tmp_path):
    train("freezes_in_sum=worker-1@4")
    assert (tmp_path / "woke").exists() and (2, 2) in pools(tmp_path)


@slow
def test_a_failure_of_the_device_falls_back_in_mid_run(train, tmp_path):
    run = train("fails_in_sum=worker-1@4")
    assert pools(tmp_path) == [(3, 3), (0, 3)] and "the bus is on fire" in run.output


@slow
def test_a_pool_beside_another_worker_that_dies_and_comes_back(train, tmp_path):
    train("unable=worker-2", "dies=worker-2@6")
    assert pools(tmp_path) == [(2, 3), (2, 2), (2, 3)]


@slow
def test_a_step_that_is_not_finite_is_skipped_and_a_worker_without_samples_keeps_up(start, tmp_path):
    """The 13th batch of each epoch has one sample."""
    model = {"layers": [{"type": "dense", "units": 1}], "loss": "mse"}
    sections = {"model": model, "train": {"steps": 30, "batch": 8, "shuffle": False, "micro_batch": 2}}
    job = small_job(tmp_path / "data", 97)
    x = np.load(job.with_name("x.npy"))
    x[42] = 1e30
    np.save(job.with_name("x.npy"), x)
    source = {"inputs": "data/x.npy", "labels": "data/y.npy"}
    run = start(data={"train": source}, **sections).wait()
    assert [event["step"] for event in run.events("skipped")] == [5, 18] and pools(tmp_path) == [(3, 3)]
    assert_close(run.weights, oracle(tmp_path / "job.yaml", skip=(5, 18)))


@slow
def test_both_sites_write_the_same_checkpoints_and_go_on_from_each_others(start, tmp_path):
    layers = [{"type": "dense", "units": 48}, {"type": "batch_norm"}, {"type": "dense", "units": 4}]
    data = {"test": {"inputs": "x.npy", "labels": "y.npy"}}

    def run(steps, site, out=None):
        sections = {"model": {"layers": layers}, "data": data, "checkpoint": {"every": 4, "keep": 9}}
        cluster, again = {"workers": 2, **({"update": site} if site else {})}, ["--resume"] if out else []
        done = start(arguments=again, out=out, cluster=cluster, train={"steps": steps}, **sections).wait()
        assert json.loads((done.out / "status.json").read_text())["update"] == (site or "workers")
        return done

    served, mixed = run(12, "servers"), run(4, None)
    for steps, site in ((8, "servers"), (12, None)):
        mixed = run(steps, site, mixed.out)
    for step in (4, 12):
        ours, theirs = (own.out / f"checkpoints/step-{step:08d}" for own in (mixed, served))
        assert sorted(os.listdir(ours)) == sorted(os.listdir(theirs))
        for name in ("model.safetensors", "optimizer.safetensors"):
            assert_close(load_file(ours / name), load_file(theirs / name))
        ours, theirs = (json.loads((own / "manifest.json").read_text()) for own in (ours, theirs))
        assert {key for key in ours | theirs if ours[key] != theirs[key]} <= {"sha256", "manifest_sha256"}
    assert mixed.result["metrics"]["test_loss"] == pytest.approx(served.result["metrics"]["test_loss"], 1e-4)


@slow
def test_a_job_that_stops_for_want_of_a_server_saves_the_workers_model(start, tmp_path):
    sections = {"train": {"steps": ENDLESS}, "optimizer": {"type": "sgd", "lr": 2e-4, "momentum": 0.9}}
    run = start(cluster={"servers": 1, "max_restarts": 0}, **sections)
    status = run.until_steps(20)
    os.kill(pid_of(status, "server-0"), signal.SIGKILL)
    step = run.wait(1).result["steps"]
    assert step >= status["step"]
    saved = load_file(run.out / f"checkpoints/step-{step:08d}/model.safetensors")
    assert_close(saved, oracle(tmp_path / "job.yaml", step))


@pytest.mark.parametrize("sync", [{"codec": "bf16"}, {"mode": "async"}])
def test_the_workers_cannot_be_asked_to_update_in_other_modes(sync, tmp_path):
    spec = load_job(str(small_job(tmp_path, sync=sync, cluster={"update": "workers"}))).spec
    with pytest.raises(InputError, match=r"workers does not go with sync\."):
        declare(spec)
