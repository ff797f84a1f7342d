"""A job on three hosts outlives its launcher's machine, with real ssh and a ZooKeeper on three machines."""

import contextlib
import signal
import time
from pathlib import Path

import psutil
import pytest

from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.record import read_record
from tests.deploy.hosts.conftest import network
from tests.deploy.hosts.test_outputs import files_in, project
from tests.faults.audit import (
    assert_nothing_was_lost,
    audited_job,
    check,
    check_checkpoint,
    steps_seen_by_workers,
    until_whole,
)
from tests.faults.soak.job import soak
from tests.harness import ENDLESS, Process, assert_close, command, reported, small_job, wait_until
from tests.oracle import oracle

__all__ = ["network"]

HOSTS = ("host1", "host2", "host3")


@pytest.fixture
def start(network, tmp_path, started):
    """Launches a job, and waits until its deputy stands by."""

    def launch(job, *arguments, lines=HOSTS, **options):
        hosts, out = network.hosts_file(*lines), network.private / "run"
        env = {"TMPDIR": str(network.private / "tmp")}
        run = network.launch(job, out, "--hosts", hosts, *arguments, cwd=tmp_path, env=env, **options)
        started.append(run)
        wait_until(lambda: run.events("standby") or run.process.poll() is not None, lambda: run.output)
        assert run.events("standby"), run.output
        run.copy = copy_of(network, run)
        return run

    return launch


@pytest.fixture
def again(network, tmp_path, started):
    """Runs `ps-launch --attach RUN`, or with another option, on the launcher's machine."""

    def launch(run, option="--attach"):
        started.append(network.attach(run, tmp_path, option))
        return started[-1]

    return launch


def copy_of(network, run):
    """Where the test finds the deputy's copy of the run."""
    event = run.events("standby")[-1]
    host = next(host for host in network.hosts if host.name == event["host"])
    return host.folder / Path(event["place"]).relative_to(network.private)


def has_taken_over(copy):
    return b"coordinator-standby on host3 took over" in (copy / "events.jsonl").read_bytes()


def power_off(network, run):
    network.isolate(network.switch)
    assert run.process.pid in network.switch.kill()
    run.process.wait()


def ours(network):
    """The hosts' processes. An sshd whose client has lost power lingers until TCP gives up."""
    found = []
    for process in (process for host in network.hosts for process in host.processes()):
        with contextlib.suppress(psutil.Error):
            found += [] if process.name().startswith("sshd") else [process.cmdline()]
    return found


def assert_all_is_gone(network, run):
    wait_until(lambda: not ours(network), lambda: f"these to end: {ours(network)}", 30)
    assert not [path for host in network.hosts for path in (host.folder / "tmp").iterdir()]
    assert not run.copy.exists()
    assert not (run.out / ".attach.json").exists() and not (run.out / "ticket.json").exists()


GATED = """
import pathlib, sys, time
import numpy as np
import pscluster

w, client = np.zeros(4, np.float32), pscluster.Client()
client.register({"w": w}, samples=60, batch=6, steps=40, optimizer={"type": "sgd", "lr": 0.1})
while step := client.pull():
    while step.number == 25 and not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.05)
    client.push({"w": w - np.mean(step.indices, dtype=np.float32) / 60})
if client.is_chief:
    pathlib.Path("final.txt").write_text("the end")
    print("the script is done")
"""


def test_the_job_finishes_after_a_power_cut_and_attach_fetches_it(network, start, again, launch, tmp_path):
    script, gate = tmp_path / "job" / "train.py", tmp_path / "gate"
    script.parent.mkdir()
    script.write_text(GATED)
    run = start(script, script_args=[gate], checkpoint__every=10, cluster__gpus="none")
    copy = run.copy
    wait_until((copy / "checkpoints" / "step-00000020").exists, "the newest checkpoint's second copy")

    power_off(network, run)
    gate.touch()
    alone = launch(script, script_args=[gate], cluster__workers=1, cluster__servers=0, cluster__gpus="none")
    wait_until((copy / "result.json").exists, "the job to finish without its launcher")
    wait_until(lambda: not ours(network), lambda: f"these to end: {ours(network)}", 30)
    assert has_taken_over(copy) and not (run.out / "result.json").exists()

    network.heal()
    attached = again(run).wait()
    assert_close(attached.weights, alone.wait().weights)
    assert attached.result["steps"] == 40 and (run.out / "checkpoints" / "step-00000040").exists()
    assert files_in(run.out / "outputs") == {"final.txt": b"the end"}
    assert "the script is done" in attached.output and "took over" in attached.output
    (report,) = reported(run.out / "report.html")
    assert report["status"]["state"] == "finished" and "took over" in str(report["history"]["events"])
    assert_all_is_gone(network, run)


@pytest.mark.slow
def test_a_launcher_that_trains_loses_power_and_takes_the_job_back(network, start, again, tmp_path):
    job = audited_job(tmp_path, sample_seconds=0.003, every=50)
    run = start(job, lines=("localhost", "host2", "host3"))
    status, copy = until_whole(run, 3, 3), run.copy
    own = read_record(RunFolder(run.out)).plan.ensemble.founder
    ask = f"exec 3<>/dev/tcp/{own.address}/{own.client_port}; echo srvr >&3; cat <&3"
    assert "Mode: follower" in network.switch.shell(f"bash -c '{ask}'"), "ZooKeeper leads where members run"
    power_off(network, run)
    goal = steps_seen_by_workers(tmp_path) + 60
    wait_until(lambda: steps_seen_by_workers(tmp_path) > goal, "steps without the launcher's machine")
    assert has_taken_over(copy)

    network.heal()
    hosts = "--hosts", network.hosts_file()
    refused = network.launch(run.out, run.out, "--resume", *hosts, cwd=tmp_path).wait(2)
    assert f"ps-launch --attach {run.out}" in refused.output
    attached = again(run)
    assert until_whole(attached, 3, 3, status["view"])["coordinator"]["host"] == "localhost"

    attached.process.kill()  # The deputy stands in a second time.
    wait_until((copy / "status_url").exists, "the standby to lead again")
    stopped = again(run, "--stop").wait()
    assert stopped.result["state"] == "interrupted"
    check_checkpoint(run.out / "checkpoints" / f"step-{stopped.result['steps']:08d}")
    assert_nothing_was_lost(run)
    assert_all_is_gone(network, run)


@pytest.mark.slow
def test_a_launcher_that_was_only_cut_off_takes_the_job_back(network, start, tmp_path):
    run = start(audited_job(tmp_path, sample_seconds=0.003, every=20))
    status, copy = until_whole(run, 3, 3), run.copy
    network.isolate(network.switch)
    wait_until(lambda: has_taken_over(copy), "the standby to lead")
    goal = steps_seen_by_workers(tmp_path) + 20
    wait_until(lambda: any(int(p.name[5:]) > goal for p in copy.glob("checkpoints/step-*")), "a checkpoint")

    network.heal()
    wait_until(lambda: "the launcher's return" in run.output, lambda: run.output)
    until_whole(run, 3, 3, status["view"])
    check(run)
    assert [event["member"] for event in run.events("coordinator")] == ["coordinator-standby", "coordinator"]
    views = [event["view"] for event in run.events("view")]
    assert views == sorted(set(views))
    assert_nothing_was_lost(run)
    assert_all_is_gone(network, run)


@pytest.mark.slow
def test_a_launcher_that_stays_cut_off_gives_up_and_leaves_the_job_alone(network, start, again, tmp_path):
    run = start(audited_job(tmp_path, sample_seconds=0.003, recovery_timeout=15))
    until_whole(run, 3, 3)
    network.isolate(network.switch)
    wait_until(lambda: run.process.poll() is not None, lambda: run.output)
    assert run.process.returncode == 1 and f"ps-launch --attach {run.out}" in run.output
    assert has_taken_over(run.copy) and not (run.out / "result.json").exists()

    deputy = network.hosts[2]
    place = run.events("standby")[0]["place"]
    stop = Process([*deputy.prefix, *command("launch"), "--stop", place], tmp_path).wait()
    assert "interrupted at step" in stop.output
    network.heal()
    steps = again(run).wait(130).result["steps"]
    check_checkpoint(run.out / "checkpoints" / f"step-{steps:08d}")
    assert [event["state"] for event in run.events("end")] == ["interrupted"]
    assert_all_is_gone(network, run)


@pytest.mark.slow
def test_the_deputys_host_is_lost_and_the_job_is_stopped_and_resumed(network, start, tmp_path, started):
    job = small_job(tmp_path / "job", train={"steps": ENDLESS}, optimizer={"lr": 0.0002})
    run = start(job, cluster__balance="off")
    status, lost = until_whole(run, 3, 3), network.hosts[2]
    network.isolate(lost)
    lost.stop_sshd()
    assert "java" in [process.name() for process in lost.processes()] and lost.kill()
    until_whole(run, 2, 2, status["view"])
    step, weights = run.interrupt()
    assert_close(weights, oracle(job, step))
    assert_nothing_was_lost(run)
    assert "a copy of the run may stay there" in run.output

    hosts = "--hosts", network.hosts_file("host1")
    started.append(network.launch(job, run.out, "--resume", *hosts, cwd=tmp_path, train__steps=step + 5))
    assert_close(started[-1].wait().weights, oracle(job, step + 5))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_deputys_host_goes_for_good_and_then_the_launchers(network, start, again, tmp_path):
    run = start(audited_job(tmp_path, sample_seconds=0.01, samples=2400, every=20, recovery_timeout=40))
    lost = network.hosts[2]
    until_whole(run, 3, 3)
    network.isolate(lost)
    lost.stop_sshd()
    assert lost.kill()
    wait_until(lambda: len(run.events("standby")) == 2, lambda: run.output)
    assert [event["host"] for event in run.events("standby")] == ["host3", "host2"]

    copy = copy_of(network, run)
    power_off(network, run)
    goal = steps_seen_by_workers(tmp_path) + 20
    wait_until(lambda: any(int(p.name[5:]) > goal for p in copy.glob("checkpoints/step-*")), "a checkpoint")
    network.heal()
    steps = again(run, "--stop").wait().result["steps"]
    assert steps > goal and "coordinator-standby-2" in [e["member"] for e in run.events("coordinator")]
    check_checkpoint(run.out / "checkpoints" / f"step-{steps:08d}")
    assert_nothing_was_lost(run)
    wait_until(lambda: not ours(network), lambda: f"these to end: {ours(network)}", 30)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_tunnelled_host_is_left_out_with_the_launcher_and_taken_back(tmp_path):
    kinds = "the launcher's machine loses power", "kill -9 the launcher"
    assert soak(tmp_path, "training launcher", "servers", seed=0, faults=2, kinds=kinds)[0].total() == 2


@pytest.mark.slow
def test_hosts_that_cannot_keep_a_copy_are_each_tried_once(network, tmp_path, started):
    cluster = {"env": ["XDG_STATE_HOME"], "recovery_timeout": 8, "workers": None, "servers": None}
    job = small_job(tmp_path, train={"steps": ENDLESS}, cluster=cluster)
    hosts, env = network.hosts_file(*HOSTS), {"XDG_STATE_HOME": "/dev/null/state"}
    started.append(run := network.launch(job, tmp_path / "run", "--hosts", hosts, cwd=tmp_path, env=env))
    wait_until(lambda: run.events("host"), lambda: run.output)
    time.sleep(30)
    run.interrupt()
    assert len(run.events("host")) <= 2 and not run.events("standby"), run.output
    assert "cannot keep a copy of the run" in run.output


@pytest.mark.slow
def test_a_job_that_cannot_go_on_leaves_no_process_and_attach_revives_it(network, start, again):
    run = start(project(network, ENDLESS), checkpoint__every=20, cluster__recovery_timeout=20)
    copy = run.copy
    wait_until(lambda: list(copy.glob("checkpoints/step-*")), "a checkpoint's second copy")
    frozen = next(p for p in network.hosts[0].processes() if p.name() == "ps-worker")
    power_off(network, run)
    network.isolate(network.hosts[1])  # ZooKeeper has now lost two of its three servers.
    frozen.send_signal(signal.SIGSTOP)
    wait_until(lambda: not ours(network), lambda: f"these to end: {ours(network)}")
    assert list(copy.glob("checkpoints/step-*"))

    network.heal()
    attached = again(run)
    attached.until_steps()
    attached.interrupt()
    assert run.events("view")[-1]["step"] >= 20 and "checkpoint" in [e["source"] for e in run.events("view")]
    assert_all_is_gone(network, run)


@pytest.mark.slow
def test_hosts_without_zookeeper_get_a_notice_and_end_with_the_launcher(network, again, tmp_path, started):
    for host in network.hosts[:2]:
        host.hide("/usr/share/java")
    job, hosts = small_job(tmp_path / "job", train={"steps": ENDLESS}), network.hosts_file()
    started.append(run := network.launch(job, tmp_path / "run", "--hosts", hosts, cwd=tmp_path))
    run.until_steps()
    assert "the job ends if this machine goes; to outlive it, install ZooKeeper" in run.output
    run.process.kill()
    network.assert_clean(30)
    assert "go on with --resume" in again(run).wait(2).output
