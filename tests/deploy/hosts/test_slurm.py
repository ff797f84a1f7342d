"""`ps-launch` inside allocations of real Slurm daemons, on nodes without sshd."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.conftest import ROOT
from tests.harness import ENDLESS, Process, assert_close, command, reported, small_job, wait_until
from tests.oracle import oracle
from tests.testbed import slurm as testbed_slurm
from tests.testbed import zookeeper
from tests.testbed.network import Network

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DAEMONS = "munged|slurmctld|slurmscriptd|slurmd"
EXAMPLE = ROOT / "deploy/slurm/train.sbatch"


@pytest.fixture
def cluster(tmp_path, started):
    """Gives the network, Slurm, and a function that starts a command on the login node."""
    if reason := testbed_slurm.missing() or zookeeper.missing():
        pytest.skip(reason)
    with Network(tmp_path / "net", hosts=2, sshd=False) as network:
        slurm = testbed_slurm.Slurm(network, gpus=2)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {**slurm.env, "PATH": path, "TMPDIR": str(network.private / "tmp")}

        def start(*argv):
            started.append(Process([*network.switch.prefix, *argv], tmp_path, env))
            return started[-1]

        yield network, slurm, start


def assert_only_daemons_are_left(network):
    def left():
        return [item for item in network.leftovers() if not re.search(f"name='({DAEMONS})'", item)]

    wait_until(lambda: not left(), lambda: f"these to go: {left()}", 10)


def inside(way, request, line):
    """Returns a command that runs a shell's line in an allocation, as a user would."""
    if way == "sbatch":
        return ["sbatch", "--wait", *request.split(), "--wrap", line]
    if way == "salloc":
        return ["salloc", *request.split(), "sh", "-c", line]
    # The other tasks' shells read /dev/null, so only the first runs what the user types.
    srun = ["srun", *request.split(), "--pty", "sh", "-c", f"[ ! -t 0 ] || {line}"]
    return ["script", "--quiet", "--return", "--command", shlex.join(srun), os.devnull]


def test_the_sbatch_example_trains_on_all_nodes(cluster, tmp_path):
    network, _, start = cluster
    job = small_job(tmp_path / "job")
    start("sbatch", "--wait", "--ntasks-per-node=2", EXAMPLE, job).wait(0, 300)
    print((tmp_path / "slurm-1.out").read_text())
    out = tmp_path / "runs" / "slurm-1"
    assert_close(load_file(out / "model.safetensors"), oracle(job))
    status = json.loads((out / "status.json").read_text())
    for role in ("workers", "servers"):
        assert sorted(member["host"] for member in status[role]) == ["host1", "host2"]
    assert_only_daemons_are_left(network)


@pytest.mark.parametrize(
    ("way", "request_", "visible"),
    [
        ("salloc", "-N2 --gpus-per-node=2", ["0,1", "0,1"]),
        ("salloc", "-N2 --gres=gpu:1", ["0", "0"]),
        ("salloc", "-N2 --gpus=3 --cpus-per-gpu=1", ["0", "0,1"]),
        ("salloc", "-N2 -n3 --gpus-per-task=1", ["0", "0,1"]),
        ("salloc", "-N2 --ntasks-per-node=2 --gpus-per-node=2 --gpu-bind=single:1", ["0,1", "0,1"]),
        ("salloc", "-N1 --gpus=1 : -N1 -n2 --gpus-per-task=1", ["0", "0,1"]),
        ("sbatch", "-N2 --ntasks-per-node=2 --gpus-per-task=1", ["0,1", "0,1"]),
        ("sbatch", "-N1 --gpus=2 : -N1", ["", "0,1"]),
        ("sbatch", "-N1 --gres=gpu:1 : -N1 --gpus-per-node=2", ["0", "0,1"]),
        ("terminal", "-N2 --gpus=3", ["0", "0,1"]),
        ("terminal", "-N2 --gres=gpu:2", ["0,1", "0,1"]),
        ("terminal", "-N2 --gpus-per-node=1", ["0", "0"]),
        ("terminal", "-N1 -n2 --gpus-per-task=1", ["0,1"]),
    ],
)
def test_each_node_sees_the_gpus_that_it_was_allocated(cluster, tmp_path, way, request_, visible):
    _, _, start = cluster
    line = f"{shlex.join(map(str, command('devices')))} --json > found.json"
    start(*inside(way, request_, line)).wait()
    found = json.loads((tmp_path / "found.json").read_text())
    assert sorted(host["host"] for host in found) == ["host1", "host2"][: len(visible)]
    assert sorted(host["visible"] or "" for host in found) == visible


@pytest.mark.parametrize(("way", "request_"), [("salloc", "-N1 : -N1"), ("terminal", "-N2")])
def test_one_job_trains_on_every_node(cluster, tmp_path, way, request_):
    network, _, start = cluster
    job, out = small_job(tmp_path / "job"), tmp_path / "run"
    start(*inside(way, request_, shlex.join(map(str, [*command("launch"), job, "--out", out])))).wait(0, 300)
    assert_close(load_file(out / "model.safetensors"), oracle(job))
    workers = json.loads((out / "status.json").read_text())["workers"]
    assert sorted(worker["host"] for worker in workers) == ["host1", "host2"]
    assert_only_daemons_are_left(network)


def test_the_time_limits_signal_saves_a_checkpoint_and_leaves_nothing(cluster, tmp_path):
    network, slurm, start = cluster
    job, out = small_job(tmp_path / "job", train={"steps": ENDLESS}), tmp_path / "runs" / "slurm-1"
    batch = start("sbatch", "--wait", EXAMPLE, job)
    metrics = out / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text(), lambda: batch.output, 200)
    slurm.ask("scancel --batch --signal=TERM 1")
    batch.wait(130)
    step = json.loads((out / "result.json").read_text())["steps"]
    assert reported(out / "report.html")[0]["status"]["step"] == step
    assert_close(load_file(out / "checkpoints" / f"step-{step:08d}" / "model.safetensors"), oracle(job, step))
    assert_only_daemons_are_left(network)


@pytest.mark.parametrize("tasks", [["-N2"], ["-N1", "-n2"]])
def test_several_copies_under_srun_are_refused(cluster, tmp_path, tasks):
    _, _, start = cluster
    assert "run it without srun" in start("srun", *tasks, *command("launch"), "digits").wait(2).output
    assert not (tmp_path / "runs").exists()
