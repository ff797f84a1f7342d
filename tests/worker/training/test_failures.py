"""Async mode, uneven periods and teams through failures, with a script that counts each sample's uses."""

import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from pscluster.worker.training.sample_order import BatchOrder
from tests.faults.audit import assert_nothing_was_lost, audited_job, check, hit, until_whole
from tests.faults.audited import BATCH, MOMENTUM, RATE, SAMPLES, SEED
from tests.testbed.network import Network


def assert_each_batch_once(run, tolerance):
    steps = run.result["steps"]
    state = load_file(run.out / "checkpoints" / f"step-{steps:08d}" / "optimizer.safetensors")
    uses = BATCH * ((1 - MOMENTUM) * run.weights["used"] / RATE - MOMENTUM * state["used/momentum_buffer"])
    order = BatchOrder(SAMPLES, BATCH, SEED)
    due = np.bincount(np.concatenate([order.indices(step) for step in range(steps)]), minlength=SAMPLES)
    np.testing.assert_allclose(uses, due, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("codec", "size"), [pytest.param("none", 1, marks=pytest.mark.slow), ("bf16", 2)])
def test_async_mode_applies_every_batch_once_through_kills_and_a_resume(codec, size, launch, tmp_path):
    job = audited_job(tmp_path, slow=["worker-3"], workers=4, servers=2, replicas=2)
    sync = {"sync": f"{{mode: async, scale_rate: false, codec: {codec}, group_size: {size}}}"}
    first = launch(job, **sync)
    status = until_whole(first, 4, 2)
    for name in ("worker-1", "server-0"):
        hit(status, name, signal.SIGKILL)
        status = until_whole(first, 4, 2, status["view"])
    first.until_steps(60)
    step, _ = first.interrupt()
    assert_nothing_was_lost(first)
    taken = [len((tmp_path / f"step-worker-{i}").read_text().split()) for i in (0, 3)]
    assert taken[0] > taken[1], "the fast do not wait for the slow"
    run = launch(job, "--resume", out=first.out, train__steps=step + 40, cluster__workers=3, **sync).wait()
    assert_each_batch_once(run, 0.01 if codec == "none" else 0.03)


def test_a_slow_worker_gets_fewer_steps_of_a_period(launch, tmp_path):
    job = audited_job(tmp_path, slow=["worker-2"], workers=3, servers=1, balance="auto")
    run = launch(job, sync="{mode: local, period: 4}")
    run.until_steps()
    run.until(lambda status: 0 < status["workers"][2]["share"] <= 4, "a smaller share")
    since = run.until_steps(8)["step"]
    run.until_steps(40)
    run.interrupt()
    steps = [[int(word) for word in (tmp_path / f"step-worker-{i}").read_text().split()] for i in range(3)]
    taken = [sum(since <= step < since + 40 for step in own) for own in steps]
    assert sum(taken) == 3 * 40
    assert taken[2] <= 20


def test_a_hosts_workers_cross_the_network_once_and_outlive_their_lead(tmp_path, started):
    with Network(tmp_path / "network", hosts=3) as network:
        hosts = network.hosts_file("host1 workers=3", "host2 workers=1 servers=0", "host3 workers=0")
        job = audited_job(tmp_path)
        run = network.launch(job, tmp_path / "run", "--hosts", hosts, cwd=tmp_path, cluster__replicas=2)
        started.append(run)
        until_whole(run, 4, 2)
        before = [host.traffic() for host in network.hosts]
        status = run.until_steps(40)
        sent = [host.traffic()[1] - earlier[1] for host, earlier in zip(network.hosts, before, strict=True)]
        # host1 sends half of a sum, half of the weights and half of a copy. Apart, its workers would add 1.
        assert sent[0] / sent[1] == pytest.approx(1.5, abs=0.2)
        for name in ("worker-0", "worker-2"):
            hit(status, name, signal.SIGKILL)
            status = until_whole(run, 4, 2, status["view"])
        check(run)
        assert_nothing_was_lost(run)


def test_a_long_period_is_no_stall_and_is_given_up_at_a_view_change(launch, tmp_path):
    job = audited_job(tmp_path, workers=2, servers=1, step_timeout=2)
    run = launch(job, sync="{mode: local, period: 5000}")

    def step_of_first(status):
        return status["workers"][0]["step"] if status["workers"] else 0

    status = run.until(lambda status: step_of_first(status) > 300, "more steps than fit the timeout")
    assert not run.events("left")
    hit(status, "worker-1", signal.SIGKILL)
    run.until(lambda now: 0 < step_of_first(now) < 300, "the period to begin again")
