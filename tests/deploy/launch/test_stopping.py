"""However a job on one host ends, it says why and leaves nothing behind."""

import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.harness import ENDLESS, assert_close, marked_processes, pid_of, small_job, wait_until
from tests.oracle import oracle

CLIENT = """
import os, time
import numpy as np
import pscluster
from pscluster.worker.script.participant import participant

name = participant().session.me.name
{before}
w = np.zeros(40_000, np.float32)
client = pscluster.Client()
client.register({{"w": w}}, samples=12, batch=12, steps=20, optimizer={{"lr": 1.0}})
while step := client.pull():
    gradient = -np.ones_like(w)
    {within}
    client.push({{"w": gradient}})
"""


def script(tmp_path, before="", within=""):
    (tmp_path / "train.py").write_text(CLIENT.format(before=before, within=within))
    return tmp_path / "train.py"


def shared_memory_of(processes):
    maps = [Path(f"/proc/{process.pid}/maps").read_text() for process in processes]
    names = {line.split(None, 5)[5] for text in maps for line in text.splitlines() if " rw-s " in line}
    return names - {"/dev/zero (deleted)"}  # Anonymous: where members note their step for their supervisor.


@pytest.mark.parametrize(
    ("number", "has_memfd_create"),
    [
        (signal.SIGINT, True),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, True, marks=pytest.mark.slow),
        (signal.SIGKILL, False),
    ],
)
def test_a_signal_to_the_launcher_leaves_nothing(tmp_path, launch, number, has_memfd_create):
    """A Python that was built without `os.memfd_create` shares memory too."""
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    env = {} if has_memfd_create else {"PYTHONPATH": str(tmp_path)}
    run = launch(small_job(tmp_path / "job", train={"steps": ENDLESS}), env=env)
    run.until_steps()
    segments = shared_memory_of(marked_processes(run.mark))
    assert len(segments) == 4
    assert all(name.startswith("/memfd:") for name in segments), "a named segment could outlive the job"
    os.killpg(run.process.pid, number)
    if number == signal.SIGKILL:
        run.wait(-signal.SIGKILL)
    else:
        assert run.wait(130).result["state"] == "interrupted"
        assert (run.out / "checkpoints" / f"step-{run.result['steps']:08d}").is_dir()


def test_a_pause_of_the_launcher_is_no_fault_and_an_echoed_signal_still_saves(tmp_path, launch):
    job = small_job(tmp_path, train={"steps": ENDLESS}, cluster={"workers": 1, "servers": 0})
    run = launch(job, cluster__session_timeout=1.5)
    run.until_steps()
    for number, seconds in [(signal.SIGSTOP, 3.5), (signal.SIGCONT, 0.5), *[(signal.SIGTERM, 0.01)] * 2]:
        run.process.send_signal(number)
        time.sleep(seconds)
    assert "a checkpoint holds" in run.wait(130).result["reason"]
    assert not (run.out / "logs" / "coordinator-1.log").exists()


def test_ctrl_c_ends_a_job_whose_members_are_frozen(tmp_path, launch):
    run = launch(small_job(tmp_path, train={"steps": ENDLESS}))
    status = run.until_steps()
    for name in ("coordinator", "server-0"):
        os.kill(pid_of(status, name), signal.SIGSTOP)
    run.process.send_signal(signal.SIGINT)
    assert run.wait(130).result["state"] == "interrupted"


def test_two_jobs_keep_apart_and_listen_on_loopback_only(tmp_path, launch):
    job = small_job(tmp_path, train={"steps": ENDLESS})
    first, second = launch(job), launch(job, cluster__transport="tcp")
    first.until_steps()
    second.until_steps()
    sockets = [c for process in marked_processes(first.mark) for c in process.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert not shared_memory_of(marked_processes(second.mark))
    assert "another job" in launch(job, "--resume", out=first.out).wait(2).output
    first.interrupt()
    second.until_steps(20)
    step, weights = second.interrupt()
    assert_close(weights, oracle(job, step))


@pytest.mark.slow
def test_a_member_that_never_starts_is_named(tmp_path, launch):
    job = script(tmp_path, before="name == 'worker-1' and time.sleep(600)")
    run = launch(job, cluster__workers=2, cluster__gpus="none", cluster__start_timeout=15)
    run.until(lambda status: "the script of worker-1 to join" in (status["waiting_for"] or ""))
    run.wait(1)
    assert re.search(r"waiting for .*worker-1 to join", run.output)  # Others may have been late too.
    assert "(cluster.start_timeout) for the script of worker-1 to join" in run.result["reason"]


def test_a_worker_whose_machine_always_fails_it_fails_the_job(tmp_path, launch):
    job = script(tmp_path, within="step.number >= 2 and name == 'worker-1' and os.read(999, 1)")
    run = launch(job, train__steps=ENDLESS, cluster__workers=2, cluster__gpus="none", cluster__max_restarts=2)
    run.wait(1)
    assert run.output.count("Traceback") == 1
    assert "worker-1" in run.result["reason"]
    assert "OSError" in run.result["reason"]
    assert len(run.events("restarted")) == 2


def test_a_hung_worker_is_restarted_at_the_step_deadline(tmp_path, launch):
    hang = "if step.number == 5 and name == 'worker-1': time.sleep(600)"
    run = launch(
        script(tmp_path, within=hang), cluster__workers=2, cluster__gpus="none", cluster__step_timeout=3
    )
    run.until(lambda status: status["waiting_for"] == "worker-1 to finish computing")
    np.testing.assert_allclose(run.wait().weights["w"], 20, rtol=1e-6)
    assert run.events("left")[0]["member"] == "worker-1"


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_one_workers_nan_reaches_no_shard(tmp_path, launch, workers):
    job = script(tmp_path, within="if step.number == 7 and name == 'worker-0': gradient[-1] = np.nan")
    run = launch(job, cluster__workers=workers, cluster__gpus="none").wait()
    np.testing.assert_allclose(run.weights["w"], 19, rtol=1e-6)
    assert [(event["step"], event["workers"]) for event in run.events("skipped")] == [(7, ["worker-0"])]


@pytest.mark.slow
def test_a_diverging_job_fails_with_advice(tmp_path, launch):
    job = script(tmp_path, within="if step.number >= 3: gradient[0] = np.inf")
    run = launch(job, cluster__workers=2, cluster__gpus="none").wait(1)
    assert "not finite" in run.result["reason"]
    assert len(run.events("skipped")) == 5


def test_a_killed_supervisor_takes_its_members_and_is_started_again(tmp_path, launch):
    job = small_job(tmp_path, train={"steps": ENDLESS}, checkpoint={"every": 20})
    run = launch(job)
    status = run.until(lambda status: status["checkpoint_step"])
    members = psutil.Process(pid_of(status, "worker-0")).parent().children()
    members[0].parent().kill()
    wait_until(lambda: not set(members) & set(marked_processes(run.mark)), "the members to die")
    run.until(lambda now: now["view"] > status["view"] and now["state"] == "running")
    after = [event for event in run.events("view") if event["view"] > status["view"]]
    assert after[0]["source"] == "checkpoint"  # A worker that is back later makes a further view.
    run.until_steps()
    step, weights = run.interrupt()
    assert_close(weights, oracle(job, step))
