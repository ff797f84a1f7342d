"""Overlapped local steps, on real processes."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from pscluster.common.model.plan import Plan
from pscluster.common.spec.load import load_job
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.runtime.rounds.schedule import fragments_of
from tests.faults.audit import audited_job, hit, until_whole
from tests.faults.audited import MOMENTUM, RATE
from tests.harness import assert_close, pid_of
from tests.worker.training import overlapped
from tests.worker.training.outer import train_overlapped
from tests.worker.training.test_engine import engine_twins, local_job

slow = pytest.mark.slow
SCRIPT = Path(overlapped.__file__)
ON_TIME = {"mode": "local", "overlap": True, "period": 8, "staleness": 0}
AVERAGED = {"mode": "local", "overlap": True, "period": 8, "outer": "average"}


class Both:
    def __init__(self, net):
        self.optimizers = overlapped.make_optimizers(net)


def script_oracle(folder, workers, steps, outer):
    nets = [overlapped.build("cpu", steps)[1] for _ in range(workers)]
    data, fragments = overlapped.build("cpu", steps)[0], load_file(folder / "fragments-worker-0.safetensors")
    fragment_of = np.concatenate([fragments[name].flatten() for name, _ in nets[0].named_parameters()])
    assert fragment_of.max() >= 1

    def step(worker, both, _, indices):
        nets[worker].zero_grad()
        nets[worker].backward(data[indices])
        for optimizer in both.optimizers:
            optimizer.step()

    batches = torch.arange(len(data)).split(overlapped.BATCH)
    train_overlapped(nets, Both, step, batches, 8, torch.from_numpy(fragment_of), outer)
    return {name: value.detach().numpy() for name, value in nets[0].named_parameters()}


def steps_of(folder, worker):
    path = folder / f"steps-worker-{worker}"
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def assert_all_end_with(run, folder, epoch, workers):
    for worker in range(workers):
        own = load_file(folder / f"epoch-{epoch}-worker-{worker}.safetensors")
        assert all(np.array_equal(own[name], value) for name, value in run.weights.items() if value.ndim)


def assert_clocks(weights, steps, tolerance):
    for name in ("clock", "late_clock"):
        np.testing.assert_allclose(-weights[name], steps, rtol=0, atol=tolerance)


@pytest.mark.parametrize("workers", [3, pytest.param(1, marks=slow)])
def test_a_script_equals_the_formula(workers, device, launch, script_job, tmp_path):
    sync = ON_TIME | {"outer_lr": 0.6, "outer_momentum": 0.7}
    job = script_job(SCRIPT, [tmp_path, 1, 37], device, sync=sync, cluster={"workers": workers})
    run = launch(job).wait()
    expected = script_oracle(tmp_path, workers, 37, (0.6, 0.7))
    tolerance = 2e-5 if device == "cpu" else 2e-3
    for name, value in expected.items():
        np.testing.assert_allclose(run.weights[name], value, rtol=tolerance, atol=tolerance)
    assert_all_end_with(run, tmp_path, 0, workers)
    assert run.weights["watch.num_batches_tracked"] == 37 and run.weights["watch.running_mean"].any()


@pytest.mark.parametrize("codec", ["none", pytest.param("int8", marks=slow)])
def test_the_engine_equals_the_formula(codec, job_gpus, launch, tmp_path):
    job = local_job(
        tmp_path,
        "block_momentum",
        job_gpus,
        outer_lr=0.6,
        outer_momentum=0.7,
        overlap=True,
        staleness=0,
        codec=codec,
    )
    run = launch(job, checkpoint__every=12).wait()
    status = json.loads((run.out / "status.json").read_text())
    twins, *training = engine_twins(job, 3)
    plan = Plan(declare(load_job(str(job)).spec)[2].tensors, status["chunk_bytes"] // 4)
    numbers = np.zeros(plan.size)
    for number, chunks in enumerate(fragments_of(plan)):
        numbers[plan.spans(chunks)[0]] = number
    named = {spec.name: own.flatten() for spec, own in zip(plan.tensors, plan.split(numbers), strict=True)}
    fragment_of = np.concatenate([named[name] for name, _ in twins[0].named_parameters()])
    train_overlapped(twins, *training, 5, torch.from_numpy(fragment_of), (0.6, 0.7))
    expected = {name: value.numpy() for name, value in twins[0].state_dict().items()}
    if codec == "none":
        assert_close(run.weights, expected)
    else:
        assert 1e-7 < max(np.abs(run.weights[name] - expected[name]).max() for name in expected) < 1e-3
    saved = [event["step"] for event in run.events("checkpoint")]
    assert all(0 <= step - due <= 5 for step, due in zip(saved, (12, 24, 36, 48, 53), strict=True))


def test_faults_and_a_resume_lose_no_round_and_count_none_twice(launch, script_job, tmp_path):
    sync = AVERAGED | {"staleness": 0, "period": 16, "codec": "int4"}
    job = script_job(SCRIPT, [tmp_path, 1000, 50, "dawdle"], sync=sync, cluster={"workers": 3, "servers": 2})
    first = launch(job, checkpoint__every=30)
    status = until_whole(first, 3, 2, copies=1)
    for name in ("server-0", "worker-0"):
        hit(status, name, signal.SIGKILL)
        status = until_whole(first, 3, 2, status["view"], copies=1)
    first.until_steps(40)
    step, _ = first.interrupt()
    assert [event["member"] for event in first.events("left")] == ["server-0", "worker-0"]
    assert "checkpoint" not in [event["source"] for event in first.events("view")]
    survivor = steps_of(tmp_path, 1)
    assert survivor == list(range(len(survivor))), "it has taken every step, and none twice"
    lines = (json.loads(line) for line in (first.out / "metrics.jsonl").read_text().splitlines())
    assert {line.get("counted") for line in lines} >= set(range(1, step - 40)), "no view has dropped figures"
    saved = load_file(first.out / "checkpoints" / f"step-{step:08d}" / "model.safetensors")
    assert_clocks(saved, step, 3)  # A round that was lost or counted twice would make it 16.

    epochs = step // 50 + 2
    job = script_job(SCRIPT, [tmp_path, epochs, 50], sync=sync, cluster={"workers": 2})
    run = launch(job, "--resume", out=first.out).wait()
    for name in ("clock", "late_clock"):
        np.testing.assert_allclose(saved[name] - run.weights[name], 50 * epochs - step, atol=0.3)
    assert_all_end_with(run, tmp_path, epochs - 1, 2)
    data, net = overlapped.build("cpu", 50)
    net.load_state_dict({name: torch.from_numpy(value) for name, value in run.weights.items()})
    assert net(data) < 0.1


def test_a_frozen_worker_delays_nobody_and_then_catches_up(launch, script_job, tmp_path):
    job = script_job(SCRIPT, [tmp_path, 1, 300, "pause", "dawdle"], sync=AVERAGED | {"staleness": 150})
    run = launch(job, cluster__workers=2)
    status = run.until(lambda _: len(steps_of(tmp_path, 0)) > 120, "the other worker to go on")
    assert steps_of(tmp_path, 1)[-1] == 20
    os.kill(pid_of(status, "worker-1"), signal.SIGCONT)
    run.wait()
    assert not run.events("left") and steps_of(tmp_path, 0) == list(range(300))
    assert "worker-1 has fallen behind" in run.output and len(steps_of(tmp_path, 1)) < 220
    assert_clocks(run.weights, 300, 30)
    assert_all_end_with(run, tmp_path, 0, 2)


@slow
def test_a_break_and_a_gradient_that_is_not_finite(device, launch, script_job, tmp_path):
    sync = AVERAGED | {"staleness": 0}
    job = script_job(SCRIPT, [tmp_path, 1, 100, "nan", "break"], device, sync=sync, cluster={"workers": 2})
    run = launch(job).wait()
    assert run.result["steps"] == 30
    assert [(event["workers"], event["step"]) for event in run.events("skipped")] == [(["worker-1"], 20)]
    assert_clocks(run.weights, 29.5, 0.1)
    assert_all_end_with(run, tmp_path, 0, 2)


@slow
def test_a_loop_that_a_caught_exception_ends_still_gets_its_last_round(launch, script_job, tmp_path):
    job = script_job(SCRIPT, [tmp_path, 1, 100, "raise"], sync=AVERAGED | {"staleness": 0})
    run = launch(job, cluster__workers=2).wait()
    assert run.result["steps"] == 30
    assert_clocks(run.weights, 30, 0.1)


@slow
def test_the_client_outlives_a_server_and_a_worker(launch, tmp_path):
    job = audited_job(tmp_path, workers=3, servers=2, replicas=2)
    sync = "{mode: local, overlap: true, outer: average, staleness: 0, codec: int8}"
    first = launch(job, sync=sync, checkpoint__every=40)
    status = until_whole(first, 3, 2)
    for name in ("server-0", "worker-0"):
        hit(status, name, signal.SIGKILL)
        status = until_whole(first, 3, 2, status["view"])
    first.until_steps(100)
    step, _ = first.interrupt()
    assert "checkpoint" not in [event["source"] for event in first.events("view")]
    assert first.events("checkpoint")
    run = launch(job, "--resume", out=first.out, train__steps=step + 40, cluster__workers=2, sync=sync).wait()
    per_step = RATE / (1 - MOMENTUM)  # The version that was saved has some steps that the resume takes again.
    assert -8 < run.weights["used"].sum() / per_step - (step + 40) < 16 + 8
