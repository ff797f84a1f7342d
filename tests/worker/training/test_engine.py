"""Each mode and codec with the layer engine, on real processes."""

import json
import os
import signal

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from pscluster.common.spec.load import load_job
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.training.sample_order import BatchOrder
from tests.harness import ENDLESS, assert_close, pid_of, small_job
from tests.oracle import oracle
from tests.worker.data.rig import open_data
from tests.worker.engine.twin import Twin
from tests.worker.training.outer import train_locally

slow = pytest.mark.slow
TEAM = {"workers": 3, "servers": 2, "replicas": 2, "balance": "off"}
SGD = {"type": "sgd", "lr": 0.002, "momentum": 0.9, "clip_norm": 1.0}


def miss(found, job, steps=None):
    """The distance from the exact result, as a part of the way that training has gone."""
    exact, start = oracle(job, steps), oracle(job, 0)
    return np.linalg.norm(found["fc1.weight"] - exact["fc1.weight"]) / np.linalg.norm(
        exact["fc1.weight"] - start["fc1.weight"]
    )


@pytest.mark.parametrize(
    ("codec", "most", "saving"), [pytest.param("bf16", 0.001, 1.3, marks=slow), ("onebit", 0.2, 5)]
)
def test_a_codec_stays_near_the_exact_result_with_fewer_bytes(
    codec, most, saving, job_gpus, launch, tmp_path
):
    sync, steps = {"codec": codec, "exact_steps": 10}, 200
    cluster = {**TEAM, "gpus": job_gpus, "transport": "tcp"}
    job = small_job(tmp_path, sync=sync, train={"steps": steps}, optimizer=SGD, cluster=cluster)
    run = launch(job, checkpoint__every=10, checkpoint__keep=99).wait()
    assert 0 < miss(run.weights, job) < most
    assert_close(load_file(run.out / "checkpoints/step-00000010/model.safetensors"), oracle(job, 10))
    status = json.loads((run.out / "status.json").read_text())
    exact_bytes = 4 * sum(value.size for value in run.weights.values()) * (3 + 1)
    assert sum(s["bytes_received"] for s in status["servers"]) < exact_bytes * steps / saving


def engine_twins(job, workers):
    """Returns a twin of the net for each worker, the optimiser's maker, the step and the batches."""
    spec = load_job(str(job)).spec
    info, graph, model = declare(spec)
    data, _ = open_data(spec.data, info, True)
    initial = {t.name: v for t, v in zip(graph.tensors, graph.initial_values(spec.train.seed), strict=True)}
    twins = [Twin(spec.model.model_dump(), info.input_shape, initial, 0) for _ in range(workers)]
    order = BatchOrder(len(data), spec.train.batch, spec.train.seed)

    def step(worker, optimizer, number, indices):
        optimizer.param_groups[0]["lr"] = SGD["lr"] * 0.99**number
        optimizer.zero_grad()
        twins[worker].loss(*data.take(indices), number).backward()
        torch.nn.utils.clip_grad_norm_(twins[worker].parameters(), 1.0)
        optimizer.step()

    batches = [order.indices(number) for number in range(model.steps)]
    return twins, lambda net: torch.optim.SGD(net.parameters(), 1, 0.9), step, batches


def local_oracle(job, outer, workers, period):
    twins, *training = engine_twins(job, workers)
    train_locally(outer, twins, *training, period)
    return {name: value.numpy() for name, value in twins[0].state_dict().items()}


def local_job(folder, outer, gpus="none", steps=53, **sync):
    optimizer = {**SGD, "schedule": {"type": "exponential", "gamma": 0.99}}
    sync = {"mode": "local", "outer": outer, "period": 5, **sync}
    return small_job(
        folder, sync=sync, train={"steps": steps}, optimizer=optimizer, cluster={**TEAM, "gpus": gpus}
    )


@pytest.mark.parametrize(
    "outer",
    [pytest.param("block_momentum", marks=slow), "average", pytest.param("diloco", marks=slow), "elastic"],
)
def test_local_mode_equals_its_formula(outer, job_gpus, launch, tmp_path):
    job = local_job(tmp_path, outer, job_gpus)
    run = launch(job, checkpoint__every=12).wait()
    assert_close(run.weights, local_oracle(job, outer, 3, 5))
    assert [event["step"] for event in run.events("checkpoint")] == [15, 25, 40, 50, 53]


def test_block_momentum_is_unchanged_by_a_killed_server_and_a_resume(launch, tmp_path):
    job = local_job(tmp_path, "block_momentum", steps=ENDLESS)
    first = launch(job)
    status = first.until_steps()
    os.kill(pid_of(status, "server-0"), signal.SIGKILL)
    first.until(lambda now: now["view"] > status["view"] and now["state"] == "running")
    step, _ = first.interrupt()
    assert [event["member"] for event in first.events("left")] == ["server-0"]
    job = local_job(tmp_path, "block_momentum", steps=step + 12)
    run = launch(job, "--resume", out=first.out, cluster__servers=3).wait()
    assert_close(run.weights, local_oracle(job, "block_momentum", 3, 5))
    refused = launch(job, "--resume", out=first.out, sync="null").wait(2)
    assert "it was taken in local mode" in refused.output


def test_a_codec_applies_to_the_change(job_gpus, launch, tmp_path):
    job = local_job(tmp_path, "block_momentum", job_gpus, codec="bf16")
    found, exact = launch(job).wait().weights, local_oracle(job, "block_momentum", 3, 5)
    assert 1e-7 < max(np.abs(found[name] - exact[name]).max() for name in exact) < 1e-4


def test_one_async_group_is_one_process(job_gpus, launch, tmp_path):
    sync = {"mode": "async", "group_size": 3}
    job = small_job(tmp_path, sync=sync, optimizer=SGD, cluster={**TEAM, "gpus": job_gpus})
    assert_close(launch(job).wait().weights, oracle(job))


@pytest.mark.parametrize(
    "name",
    ["hogwild", *(pytest.param(name, marks=slow) for name in ("sandblaster", "allreduce", "downpour"))],
)
def test_singas_frameworks_learn_the_digits(name, launch):
    run = launch(name).wait()
    assert run.result["metrics"]["test_accuracy"] > 0.95
    assert len(run.events("test")) >= 6


def test_a_group_larger_than_the_job_is_refused(launch):
    run = launch("downpour", "--dry-run", sync__group_size=5).wait(2)
    assert "sync.group_size: the job has only 4 workers" in run.output
