"""Whole jobs whose members are started one by one."""

import os
import signal

import numpy as np
import psutil
import pytest

from tests.deploy.launch.test_script_arguments import WORDS, line_for, write_package
from tests.harness import ENDLESS, assert_close, pid_of, reported, small_job, wait_until
from tests.oracle import oracle

SCRIPT = f"""
import os, numpy as np, pscluster
w, client = np.zeros(int(os.environ["SIZE"]), np.float32), pscluster.Client()
client.register(dict(w=w), samples=8, batch=4, steps={ENDLESS}, optimizer=dict(type="sgd", lr=0.1))
while client.pull():
    client.push(dict(w=w - 1), loss=0.0)
"""


def endless_job(folder, **cluster):
    """The rate is so low that rounding stays small however long a test takes."""
    cluster = {"workers": 1, "servers": 1, "session_timeout": 2, "balance": "off", **cluster}
    return small_job(folder, train={"steps": ENDLESS}, optimizer={"lr": 0.0002}, cluster=cluster)


def until_event(run, kind, member):
    wait_until(
        lambda: any(event.get("member") == member for event in run.events(kind)),
        lambda: f"{kind} of {member}:\n{run.output}",
    )
    return run.until_steps()


def test_a_job_of_nodes_equals_one_process_and_its_folder_is_then_safe(nodes, tmp_path):
    job = small_job(tmp_path)
    members = [nodes.worker("w0"), nodes.worker("w1"), nodes.start("server")]
    run = nodes.coordinator(job, "--servers", 1).wait()
    for member in members:
        member.wait()
    assert_close(run.weights, oracle(job))
    assert "finished at step 100" in run.output and f"the report is {run.out / 'report.html'}" in run.output
    assert len(reported(run.out / "report.html")[0]["status"]["workers"]) == 2
    assert nodes.secret_file.stat().st_mode & 0o077 == 0
    secret, files = nodes.secret_file.read_bytes().strip(), [p for p in run.out.rglob("*") if p.is_file()]
    before = [path.read_bytes() for path in files]
    assert not any(secret in data for data in [*before, *(n.output.encode() for n in (run, *members))])

    assert "add --resume" in nodes.coordinator(job, "--servers", 1).wait(2).output
    assert [path.read_bytes() for path in files] == before


def test_members_join_crash_and_leave_and_the_job_resumes(nodes, tmp_path):
    job = endless_job(tmp_path)
    run, first = nodes.coordinator(job), [nodes.worker("w0"), nodes.server("s0")]
    run.until_steps()
    second = [nodes.worker("w1"), nodes.server("s1", "--address", "127.0.0.1", "--bind", "localhost")]
    until_event(run, "joined", "w1")
    status = until_event(run, "joined", "s1")
    os.kill(pid_of(status, "w1"), signal.SIGKILL)
    until_event(run, "restarted", "w1")
    for member in first:
        member.process.terminate()
    for member in first:
        member.wait(0)
    assert any("s0 has handed over" in event["text"] for event in run.events("left"))
    run.until_steps()
    step, weights = run.interrupt()
    for member in second:
        member.wait(130)
    assert_close(weights, oracle(job, step))

    members = [nodes.worker("w0"), nodes.server("s0")]
    run = nodes.coordinator(job, "--resume", "--set", f"train.steps={step + 20}").wait()
    for member in members:
        member.wait()
    assert_close(run.weights, oracle(job, step + 20))


def test_a_standby_takes_over_and_so_does_a_restarted_coordinator(nodes, tmp_path):
    job = endless_job(tmp_path)
    first, second = (nodes.coordinator(job, "--name", name) for name in ("c0", "c1"))
    members = [nodes.worker("w0"), nodes.server("s0")]
    leader, standby = (first, second) if first.until_steps()["coordinator"]["id"] == "c0" else (second, first)
    standby.says("standing by")
    stranger = nodes.coordinator(job, "--set", "train.batch=8", out="other")
    assert "running with another `train`" in stranger.wait(2).output
    assert not stranger.out.exists()

    leader.process.kill()
    leader.wait(-signal.SIGKILL)
    until_event(standby, "coordinator", "c1" if leader is first else "c0")
    standby.process.kill()
    standby.wait(-signal.SIGKILL)

    restarted = nodes.coordinator(job, "--name", "c2")
    until_event(restarted, "coordinator", "c2")
    last = nodes.start("coordinator", job).says("standing by")
    assert str(restarted.out) in last.output
    step, weights = restarted.interrupt()
    for node in (last, *members):
        node.wait(130)
    assert_close(weights, oracle(job, step))
    assert len(restarted.events("start")) == 1


def test_strangers_are_refused_and_training_goes_on(nodes, tmp_path):
    job = endless_job(tmp_path)
    run, members = nodes.coordinator(job), [nodes.worker("w0"), nodes.server("s0")]
    run.until_steps()
    secret = {"PSCLUSTER_SECRET": "not the secret of this job"}
    for node in nodes.server("s1", env=secret), nodes.coordinator(job, out="other", env=secret):
        assert "copy its coordinator's secret file" in node.wait(2).output
        assert secret["PSCLUSTER_SECRET"] not in node.output

    np.save(tmp_path / "new.npy", np.load(tmp_path / "x.npy") + 1)
    (tmp_path / "new.npy").replace(tmp_path / "x.npy")  # The first worker keeps the file that it has open.
    joiner = nodes.worker("w1", env={"PSCLUSTER_SECRET": nodes.secret_file.read_text()}).wait(2)
    assert "is not the file that the job was started with" in joiner.output
    assert "Traceback" not in joiner.output
    run.until_steps()
    run.interrupt()
    for member in members:
        member.wait(130)


@pytest.mark.slow
def test_a_script_with_another_model_is_refused(nodes, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    run = nodes.coordinator(script)
    members = [nodes.worker("w0", env={"SIZE": "3"}), nodes.server("s0")]
    run.until_steps()
    assert "does not train this job's model" in nodes.worker("w1", env={"SIZE": "4"}).wait(2).output
    run.until_steps()
    run.interrupt()
    for member in members:
        member.wait(130)


@pytest.mark.parametrize("registry", ["embedded", pytest.param("zookeeper", marks=pytest.mark.slow)])
def test_a_ticket_lets_a_worker_join_a_launched_job(nodes, launch, tmp_path, registry):
    job = endless_job(tmp_path, zookeeper=nodes.zookeeper if registry == "zookeeper" else None)
    run = launch(job)
    run.until_steps()
    ticket, copy = run.out / "ticket.json", tmp_path / "copy"
    assert ticket.stat().st_mode & 0o777 == 0o600
    copy.write_bytes(ticket.read_bytes())
    place = run.out if registry == "embedded" else copy
    joiner = nodes.bare("worker", "--run", place, "--name", "guest", "--threads", 1)
    until_event(run, "joined", "guest")
    step, weights = run.interrupt()
    joiner.wait(130)
    assert_close(weights, oracle(job, step))
    assert not ticket.exists()
    assert "is not running" in nodes.bare("server", "--run", copy, "--start-timeout", 0.2).wait(2).output


def test_restarts_are_bounded_and_a_dead_runs_name_can_be_used_again(nodes, tmp_path):
    job = endless_job(tmp_path, max_restarts=1, session_timeout=1)
    run = nodes.coordinator(job, "--name", "c")
    pid = None
    for _ in range(2):
        pid = run.until(lambda status, last=pid: status["coordinator"]["pid"] != last)["coordinator"]["pid"]
        assert psutil.Process(pid).ppid() == run.process.pid
        os.kill(pid, signal.SIGKILL)
    assert "c has failed: SIGKILL" in run.wait(1).output

    again = nodes.coordinator(job, "--set", "train.steps=7", out="again")
    assert again.until(lambda status: status["waiting_for"])["step"] == 0
    assert len(again.events("start")) == 1
    again.process.send_signal(signal.SIGINT)
    again.wait(130)


@pytest.mark.slow
def test_a_coordinator_hands_out_a_module_and_its_arguments(nodes, tmp_path):
    write_package(tmp_path)
    own = ["--module=pkg.deep.train", "--servers", 0, "--out", "run", "--", *WORDS]
    coordinator, worker = nodes.start("coordinator", *own), nodes.worker("w")
    coordinator.wait()
    assert line_for(WORDS) in worker.wait().output
