"""Failures during start-up, during a checkpoint and during a recovery, and an outage of ZooKeeper."""

import os
import signal

import pytest

from tests.faults.audit import (
    assert_nothing_was_lost,
    audited_job,
    check,
    check_checkpoint,
    goes_on_after,
    hit,
    steps_seen_by_workers,
    until_whole,
)
from tests.faults.soak.scene import PRELOAD
from tests.harness import pid_of, wait_until
from tests.testbed.zookeeper import ZooKeeper

TEAM = {"workers": 3, "servers": 3, "replicas": 2}
VICTIMS = ["worker-0", "server-0", "coordinator"]


def until_restarted(run, name, pid):
    def replaced(status):
        members = [status["coordinator"], *status["workers"], *status["servers"]]
        return any(m["id"] == name and m["pid"] != pid and m.get("state") != "starting" for m in members)

    return run.until(replaced, f"a new {name}")


def test_during_start_up(tmp_path, launch, zookeeper):
    (tmp_path / "hold-worker-2").touch()
    run = launch(audited_job(tmp_path, zookeeper=zookeeper.address, **TEAM))
    for name in VICTIMS:
        status = run.until(lambda status: "the script of worker-2 to join" in (status["waiting_for"] or ""))
        until_restarted(run, name, hit(status, name, signal.SIGKILL))
    # A frozen server holds up the first view, and the worker that would send version 0 dies within it.
    status = run.until(lambda status: "the script of worker-2 to join" in (status["waiting_for"] or ""))
    frozen = hit(status, "server-1", signal.SIGSTOP)
    (tmp_path / "hold-worker-2").unlink()
    run.until(lambda status: status["waiting_for"] == "server-1 to enter view 1")
    hit(status, "worker-0", signal.SIGKILL)
    run.until_steps()
    os.kill(frozen, signal.SIGCONT)
    until_whole(run, 3, 3)
    check(run)


def test_during_a_checkpoint(tmp_path, launch, zookeeper):
    run = launch(audited_job(tmp_path, every=2, zookeeper=zookeeper.address, transport="tcp", **TEAM))
    folder, view = run.out / "checkpoints", 0

    def caught_writing(coordinator):
        os.kill(coordinator, signal.SIGSTOP)
        return any(folder.glob(".partial-[0-9]*/model.safetensors")) or os.kill(coordinator, signal.SIGCONT)

    for name in VICTIMS:
        status = until_whole(run, 3, 3, view)
        view, coordinator = status["view"], pid_of(status, "coordinator")
        wait_until(lambda pid=coordinator: caught_writing(pid), "a half-written checkpoint")
        hit(status, name, signal.SIGKILL)
        if name != "coordinator":
            os.kill(coordinator, signal.SIGCONT)
    until_whole(run, 3, 3, view)
    check(run)
    assert_nothing_was_lost(run)
    kept = sorted(folder.iterdir())
    assert len(kept) == 3
    for checkpoint in kept:
        check_checkpoint(checkpoint)


def test_during_a_recovery(tmp_path, launch, zookeeper):
    run = launch(audited_job(tmp_path, zookeeper=zookeeper.address, **TEAM))
    view = 0
    for name in VICTIMS:
        status = until_whole(run, 3, 3, view)
        frozen = hit(status, "server-2", signal.SIGSTOP)
        hit(status, "worker-2", signal.SIGKILL)
        view = run.until(lambda now: "server-2 to enter view" in (now["waiting_for"] or ""))["view"]
        hit(status, name, signal.SIGKILL)
        os.kill(frozen, signal.SIGCONT)
    until_whole(run, 3, 3, view)
    check(run)
    assert_nothing_was_lost(run)


def test_steps_go_on_while_zookeeper_is_down(tmp_path, launch, zookeeper):
    own = ZooKeeper(tmp_path / "zookeeper").start()
    try:
        job = audited_job(tmp_path, sample_seconds=0.005, zookeeper=own.address, session_timeout=2, **TEAM)
        run = launch(job)
        until_whole(run, 3, 3)
        own.stop()
        status = run.until_steps(60)  # At least 2.4 s of sleep: longer than a session.
        hit(status, "worker-1", signal.SIGKILL)
        run.until(lambda now: "registry" in (now["waiting_for"] or ""))
        own.start()
        until_whole(run, 3, 3, status["view"])
        check(run)
        assert_nothing_was_lost(run)
    finally:
        own.stop()


@pytest.mark.parametrize("every", [10, pytest.param(0, marks=pytest.mark.slow)])
def test_when_every_copy_is_lost_the_job_goes_back(tmp_path, launch, every):
    run = launch(audited_job(tmp_path, every=every, workers=2, servers=2))
    status = run.until_steps(25)
    hit(status, "server-0", signal.SIGKILL)
    goes_on_after(run, status)
    fallback = run.events("view")[1]
    assert fallback["source"] == ("checkpoint" if every else "start")
    assert fallback["step"] >= 10 if every else fallback["step"] == 0
    check(run)


def test_members_leave_cleanly_on_sigterm_even_with_one_copy(tmp_path, launch):
    run = launch(audited_job(tmp_path, every=0, workers=2, servers=3))
    for name in ("server-0", "worker-1", "server-2"):
        status = run.until_steps()
        hit(status, name, signal.SIGTERM)
        goes_on_after(run, status)
    assert not run.events("restarted")
    check(run)
    assert_nothing_was_lost(run)


def test_a_job_with_a_dead_coordinator_reaches_its_end(tmp_path, launch):
    run = launch(audited_job(tmp_path, steps=300, workers=2, servers=2, session_timeout=30))
    frozen = hit(run.until_steps(), "coordinator", signal.SIGSTOP)
    wait_until(lambda: steps_seen_by_workers(tmp_path) == 299, "the last step")
    os.kill(frozen, signal.SIGKILL)
    assert run.wait().result["steps"] == 300
    assert run.events("coordinator")
    check_checkpoint(run.out / "checkpoints/step-00000300")


def test_shares_follow_speed_and_the_result_stays(tmp_path, launch):
    job = audited_job(tmp_path, sample_seconds=0.003, slow=["worker-3"], workers=4, servers=1, balance="auto")
    run = launch(job)
    run.until_steps()
    run.until(
        lambda status: [w["share"] for w in status["workers"]][3:] in ([0], [1], [2], [3]), "a smaller share"
    )
    run.until_steps()
    check(run)
    assert "speeds differ" in run.events("view")[1]["text"]


FREEZES = """
import os, signal
from pscluster.worker.torch.update.mean import MeanPusher

def load(self, turn, own=MeanPusher.load):
    if name == "worker-1" and turn.step == 5 and not (folder / "frozen").exists():
        (folder / "frozen").touch()
        os.kill(os.getpid(), signal.SIGSTOP)
    own(self, turn)

MeanPusher.load = load
"""


def test_a_worker_freezes_before_it_reads_a_mean_that_is_then_overwritten(tmp_path, launch, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("PYTHONPATH", str(PRELOAD), prepend=os.pathsep)
    job = audited_job(tmp_path, sample_seconds=0.003, samples=2400, update="workers", workers=2, servers=1)
    script = job.with_name("audited_torch.py")
    script.write_text(FREEZES + script.read_text())
    run = launch(job)
    status = run.until(lambda status: status["step"] > 10, "steps without the frozen worker")
    frozen = next(worker["pid"] for worker in status["workers"] if worker["id"] == "worker-1")
    os.kill(frozen, signal.SIGCONT)
    until_restarted(run, "worker-1", frozen)
    until_whole(run, 2, 1, copies=1)
    check(run)
    assert "it woke up in a step that the job had taken without it" in run.output
    assert_nothing_was_lost(run, sources=("servers", "workers"))


def test_a_coordinator_that_has_lost_its_lead_has_not_crashed(tmp_path, launch):
    run = launch(audited_job(tmp_path, samples=2400, workers=2, servers=1, max_restarts=0, session_timeout=2))
    frozen, log = hit(until_whole(run, 2, 1, copies=1), "coordinator", signal.SIGSTOP), run.out / "logs"
    run.until(lambda status: status["coordinator"]["pid"] != frozen, "another coordinator")
    os.kill(frozen, signal.SIGCONT)
    run.until(lambda _: "standing by" in (log / "coordinator.log").read_text(), "the first one to stand by")
    run.until_steps()
    check(run)
