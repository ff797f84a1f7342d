"""Workers that join through `cluster.listen`, from behind NAT and past firewalls that drop all else."""

import json
import re
import shutil
import signal

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from tests.deploy.node.nodes import Node
from tests.harness import ENDLESS, assert_close, small_job, wait_until
from tests.oracle import oracle
from tests.testbed.network import Network

SCRIPT = """
import pathlib
import numpy as np
import pscluster
from lib.problem import gradient

pathlib.Path("log.txt").write_text("was here")
w, client = np.zeros(30_000, np.float32), pscluster.Client()
rule = {"type": "sgd", "lr": 0.01}
client.register({"w": w}, samples=60, batch=6, steps=10**9, shuffle=False, optimizer=rule)
while step := client.pull():
    client.push({"w": gradient(w, step.indices)})
"""
PROBLEM = """
import numpy as np
targets = np.random.default_rng(0).normal(size=(60, 30_000)).astype(np.float32)
def gradient(w, indices):
    return w - targets[indices].mean(0)
"""


def one_process(steps):
    problem, w = {}, np.zeros(30_000, np.float32)
    exec(PROBLEM, problem)
    for step in range(steps):
        w -= 0.01 * problem["gradient"](w, np.arange(6) + step % 10 * 6)
    return {"w": w}


def project(network, **cluster):
    """Writes a script and its package where only the launcher's machine has them."""
    folder = network.private / "project"
    (folder / "lib").mkdir(parents=True)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "lib" / "problem.py").write_text(PROBLEM)
    (folder / "job.yaml").write_text(
        json.dumps({"script": "train.py", "cluster": {"gpus": "none", **cluster}})
    )
    return folder / "job.yaml"


def join(network, host, run, started, name="guest", tmp=None):
    """Copies the ticket to a host, and starts a worker there."""
    wait_until((run.out / "ticket.json").exists, lambda: run.output)
    shutil.copy(run.out / "ticket.json", host.folder / "home")
    words = ["worker", "--run", network.private / "home" / "ticket.json", "--name", name, "--threads", 1]
    started.append(
        Node(words, network.folder, {"TMPDIR": tmp or str(network.private / "tmp")}, prefix=host.prefix)
    )
    return started[-1]


def until_trains(run, node, name="guest"):
    """Waits until the named worker has a share, and some steps have been taken with it."""

    def seated(status):
        assert node.process.poll() is None, node.output
        return any(w["id"] == name and w["share"] and w["state"] != "lost" for w in status["workers"])

    run.until(seated, f"{name} has a share")
    assert seated(run.until_steps())


def peers(host):
    """The addresses and ports to which a host has connections, apart from loopback."""
    lines = host.shell("ss -Htn state established").splitlines()
    return {line.split()[3] for line in lines if not line.split()[3].startswith("127.")}


def test_a_worker_behind_nat_joins_with_the_ticket_alone(tmp_path, started):
    with Network(tmp_path / "net", hosts=2, sshd=False) as network:
        (router, outsider), gate = network.hosts, f"{network.switch.address}:7000"
        network.behind_nat(outsider, router)
        network.switch.admit_only(7000)
        outsider.admit_only()
        run = network.launch(project(network, listen=gate), network.private / "run", cwd=tmp_path)
        started.append(run)
        guest = join(network, outsider, run, started)
        until_trains(run, guest)
        assert peers(outsider) == {gate}
        step, weights = run.interrupt()
        assert_close(weights, one_process(step))
        left = re.search(r"what the script wrote is in \S*/(tmp/.*)", guest.wait(130).output)[1]
        assert [path.name for path in (outsider.folder / left).rglob("*.*") if path.suffix != ".pyc"] == [
            "log.txt"
        ]


@pytest.mark.slow
def test_joiners_of_a_job_on_hosts_talk_directly_where_they_can_and_outlive_a_killed_gate(
    network, launch_on, started, tmp_path
):
    (member, neighbour, outsider), gate = network.hosts, f"{network.switch.address}:7000"
    network.behind_nat(outsider, neighbour)
    network.switch.admit_only(7000, "7100-7109")
    outsider.shell("nft -f -", "table inet out { chain out { type filter hook output priority 0; "
                   "oif eth0 tcp dport != 7000 drop; }; }")  # fmt: skip
    start = network.private / "start.safetensors"
    save_file({"fc1.weight": np.full((768, 96), 0.01, np.float32)}, start)
    cluster = {"listen": "switch:7000", "ports": "7100-7109"}
    job = small_job(
        tmp_path / "job", train={"steps": ENDLESS}, model={"weights": str(start)}, cluster=cluster
    )
    run = launch_on([member], job)
    near, far = join(network, neighbour, run, started, "near"), join(network, outsider, run, started, "far")
    until_trains(run, near, "near")
    until_trains(run, far, "far")
    assert f"{member.address}:7100" in peers(neighbour) and peers(outsider) == {gate}

    log = run.out / "logs" / "gate.log"
    psutil.Process(int(re.search(r"as process (\d+)", log.read_text())[1])).kill()
    wait_until(lambda: log.read_text().count("the gate is open") == 2, log.read_text)
    run.until_steps(50)
    until_trains(run, far, "far")

    outsider.signal(signal.SIGSTOP)
    run.until(
        lambda s: any(w["id"] == "far" and w["state"] == "lost" for w in s["workers"]), "far is left out"
    )
    run.until_steps()
    outsider.signal(signal.SIGCONT)
    until_trains(run, far, "far")

    step, weights = run.interrupt()
    assert_close(weights, oracle(job, step))
    near.wait(130), far.wait(130)
    network.assert_clean()


TORCH_MODEL = """
import torch
torch.manual_seed(0)
inputs, targets = torch.randn(60, 96), torch.randn(60, 200)
model = torch.nn.Linear(96, 200)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
"""
TORCH_LOOP = """
import time
import pscluster.torch as ps
job = ps.join(model, optimizer)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), 6, num_workers=1)
for _ in range(10**6):
    for x, y in job.batches(loader):
        time.sleep(0.1)
        torch.nn.functional.mse_loss(model(x), y).backward()
        job.step()
        optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_pytorch_joiner_gets_the_optimisers_state_through_the_gate(tmp_path, started):
    torch = pytest.importorskip("torch")
    with Network(tmp_path / "net", hosts=1, sshd=False) as network:
        network.switch.admit_only(7000)
        job = project(network, listen=f"{network.switch.address}:7000", update="workers")
        job.with_name("train.py").write_text(TORCH_MODEL + TORCH_LOOP)
        started.append(run := network.launch(job, network.private / "run", cwd=tmp_path))
        run.until_steps()
        # A DataLoader's sockets need a short path.
        until_trains(run, join(network, network.hosts[0], run, started, tmp="/dev/shm"))
        run.until_steps(12)
        steps, weights = run.interrupt()
    exec(TORCH_MODEL, plain := {})
    for step in range(steps):
        x, y = (plain[name][step % 10 * 6 :][:6] for name in ("inputs", "targets"))
        torch.nn.functional.mse_loss(plain["model"](x), y).backward()
        plain["optimizer"].step()
        plain["optimizer"].zero_grad()
    assert_close(weights, {name: value.numpy() for name, value in plain["model"].state_dict().items()})


@pytest.mark.slow
def test_a_worker_that_cannot_pass_is_told_why(tmp_path, started):
    with Network(tmp_path / "net", hosts=1, sshd=False) as network:
        job = project(network, listen=f"{network.switch.address}:7000")
        started.append(run := network.launch(job, network.private / "run", cwd=tmp_path))
        run.until_steps()
        assert "cannot listen on" in network.launch(job, network.private / "b", cwd=tmp_path).wait(2).output
        ticket = json.loads((run.out / "ticket.json").read_text())
        for change, words in [
            ({"secret": "x" * 64}, "does not accept this job's ticket"),
            ({"gate": "switch:7001"}, "cannot connect to the job's gate at switch:7001 (connection refused)"),
            ({"gate": ""}, "start the job with cluster.listen"),
        ]:
            (tmp_path / "ticket.json").write_text(json.dumps(ticket | change))
            argv = ["worker", "--run", "ticket.json", "--start-timeout", 3]
            started.append(Node(argv, tmp_path, prefix=network.hosts[0].prefix))
            assert words in started[-1].wait(2).output
        assert not run.events("joined")[2:]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cluster__listen": "7000"}, "such as node1:7000"),
        ({"cluster__listen": "0.0.0.0:7000"}, "that joiners dial"),
        ({"cluster__listen": "localhost:0"}, "such as node1:7000"),
        ({"cluster__listen": "localhost:7000", "cluster__encrypt": "false"}, "always encrypted"),
        ({"cluster__listen": "localhost:7000", "cluster__servers": 0}, "without servers"),
    ],
)
def test_a_port_that_cannot_work_is_refused(check, settings, words):
    assert words in check("digits", **settings).output
