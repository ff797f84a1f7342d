"""Who is left out and who is not: members that are stopped, and workers that hold the GIL."""

import json
import os
import signal
import time

import numpy as np
import pytest

from tests.deploy.gate.test_joining import join, until_trains
from tests.faults.audit import assert_nothing_was_lost, audited_job, check, goes_on_after, hit, until_whole
from tests.harness import assert_close, wait_until
from tests.testbed.network import Network

SCRIPT = """
import ctypes, pathlib, sys, time
import numpy as np
import pscluster
from pscluster.worker.script.participant import participant

order = pathlib.Path(sys.argv[1], f"hold-{participant().session.me.name}")
w, client = np.zeros(int(sys.argv[2]), np.float32), pscluster.Client()
client.register({"w": w}, samples=60, batch=6, steps=10**9, optimizer={"type": "sgd", "lr": 0.001})
while step := client.pull():
    time.sleep(0.02)
    if order.exists():
        ctypes.PyDLL(None).sleep(int(order.replace(order.with_name("held")).read_text()))
    client.push({"w": w - 1})
"""
HURRIED = {"session_timeout": 2, "stall_timeout": 2}
"""A hold of 6 s outlasts a session, a link's timeout, a stall and the longest silence that these allow."""
HOLDS = [pytest.param(6, HURRIED, id="6 s"), pytest.param(60, {}, id="60 s", marks=pytest.mark.slow)]
VALUES = 100_000


def holding_job(folder, **cluster):
    (folder / "job").mkdir()
    (folder / "job/train.py").write_text(SCRIPT)
    job = {"script": "train.py", "args": [str(folder), VALUES], "cluster": {"gpus": "none", **cluster}}
    (folder / "job/job.yaml").write_text(json.dumps(job))
    return folder / "job/job.yaml"


def begin_hold(run, folder, name, seconds):
    (folder / "order").write_text(str(seconds))
    (folder / "order").replace(folder / f"hold-{name}")
    reason = f"{name} to return from a call that holds Python's GIL"
    return run.until(lambda now: now["waiting_for"] == reason, "the status to name the hold")


def assert_nothing_changes(run, folder, name, seconds):
    run.until_steps(10)
    before = begin_hold(run, folder, name, seconds)
    after = run.until(lambda now: now["step"] > before["step"] + 10, "steps after the hold", seconds + 60)
    assert (after["view"], run.events("left")) == (before["view"], [])
    assert_exact(run)


def assert_exact(run):
    step, weights = run.interrupt()
    assert_close(weights, {"w": np.full(VALUES, 1 - 0.999**step, np.float32)})


@pytest.mark.parametrize(("seconds", "timeouts"), HOLDS)
@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_worker_that_holds_the_gil_stays(launch, tmp_path, workers, seconds, timeouts):
    run = launch(holding_job(tmp_path, workers=workers, balance="off", **timeouts))
    assert_nothing_changes(run, tmp_path, f"worker-{workers - 1}", seconds)


@pytest.mark.parametrize(("seconds", "timeouts"), HOLDS)
def test_so_does_one_beyond_the_gate_of_a_job_with_zookeeper(tmp_path, started, seconds, timeouts):
    with Network(tmp_path / "network", hosts=1, sshd=False) as network:
        cluster = {"listen": f"{network.switch.address}:7000", "zookeeper": network.zookeeper().address}
        job = holding_job(tmp_path, workers=1, servers=1, balance="off", **cluster, **timeouts)
        network.switch.admit_only(7000)
        started.append(run := network.launch(job, tmp_path / "run", cwd=tmp_path))
        guest = join(network, network.hosts[0], run, started)
        until_trains(run, guest)
        assert_nothing_changes(run, tmp_path, "guest", seconds)
        guest.wait(130)
        network.assert_clean()


@pytest.mark.slow
def test_so_does_the_lead_of_a_team_on_another_host(tmp_path, started):
    with Network(tmp_path / "network", hosts=2) as network:
        hosts = network.hosts_file("host1 workers=2 servers=0", "host2 workers=1 servers=1")
        job = holding_job(tmp_path, balance="off")
        started.append(run := network.launch(job, tmp_path / "run", "--hosts", hosts, cwd=tmp_path))
        assert_nothing_changes(run, tmp_path, "worker-0", 60)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_hold_that_never_ends_has_the_deadline_of_a_step(launch, tmp_path, workers):
    run = launch(holding_job(tmp_path, workers=workers, balance="off", step_timeout=4))
    run.until_steps(10)
    stuck = begin_hold(run, tmp_path, "worker-0", 10_000)
    wait_until(lambda: run.events("restarted"), lambda: run.output)
    assert "cluster.step_timeout" in run.events("restarted")[0]["text"]
    goes_on_after(run, stuck)
    assert_exact(run)


def test_stopped_members_are_left_out_before_their_sessions_end_and_come_back(launch, tmp_path):
    run = launch(audited_job(tmp_path, workers=2, servers=2, replicas=2, sample_seconds=0.003))
    status = until_whole(run, 2, 2)
    for name in ("worker-1", "server-0"):
        run.until_steps(20)
        stopped = hit(status, name, signal.SIGSTOP)
        status = goes_on_after(run, status)
        os.kill(stopped, signal.SIGCONT)
        status = until_whole(run, 2, 2, status["view"])
    left = [(event["member"], event["why"]) for event in run.events("left")]
    assert left == [("worker-1", "it froze or was cut off"), ("server-0", "it froze or was cut off")]
    check(run)
    assert_nothing_was_lost(run)


@pytest.mark.slow
def test_a_host_that_is_back_just_before_its_links_break_is_not_blamed_for_them(tmp_path, started):
    with Network(tmp_path / "network", hosts=3) as network:
        job, hosts = audited_job(tmp_path, sample_seconds=0.003), network.hosts_file()
        zookeeper = "--zookeeper", network.zookeeper().address
        started.append(
            run := network.launch(job, tmp_path / "run", "--hosts", hosts, *zookeeper, cwd=tmp_path)
        )
        status = until_whole(run, 3, 3)
        for seconds in (5, 4.5, 5):
            network.isolate(network.hosts[1])
            time.sleep(seconds)
            network.heal()
            status = until_whole(run, 3, 3, status["view"])
        assert [view["text"] for view in run.events("view") if "link" in view["text"]] == []
        assert len(run.events("left")) >= 6
        check(run)
        assert_nothing_was_lost(run)
