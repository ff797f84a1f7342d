"""Jobs over real ssh, on hosts that share no job folder, with a real ZooKeeper."""

import contextlib
import json
import re
import signal
import subprocess

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from pscluster.common.spec.load import load_job
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.training.sample_order import BatchOrder
from tests.deploy.hosts.conftest import copy_data
from tests.harness import ENDLESS, Process, assert_close, command, reported, small_job, wait_until
from tests.oracle import oracle
from tests.testbed import nvml


def listening(host):
    """The addresses on which a host's members listen, but for the workers' own on loopback."""
    sockets = [line.split()[3].rpartition(":") for line in host.shell("ss -Hltn").splitlines()]
    return {address for address, _, port in sockets if port != "22"} - {"127.0.0.1"}


def test_three_hosts_give_the_weights_of_a_local_run(network, launch_on, launch):
    one, two, three = network.hosts
    job = small_job(network.private / "job", model={"weights": "start.safetensors"})
    save_file({"fc1.weight": np.full((768, 96), 0.01, np.float32)}, job.with_name("start.safetensors"))
    expected = launch(job, cluster__workers=1, cluster__servers=0).wait().weights
    for folder in (one.folder / "job", two.folder / "job", three.folder / "home" / "my data"):
        copy_data(job, folder)
    for path in job.parent.glob("*.npy"):
        path.unlink()  # The launcher's machine needs no data.
    two.shell("echo 'printf welcome' > " + str(network.private / "home" / ".bashrc"))

    run = launch_on(["host1", f"root@{two.address}:2", "host3 data='~/my data'"], job).wait()

    assert_close(run.weights, expected)
    status = json.loads((run.out / "status.json").read_text())
    assert sorted(worker["host"] for worker in status["workers"]) == [two.address] * 2 + ["host1", "host3"]
    assert len(status["servers"]) == 3
    assert "decides how many workers and servers there are" in run.output
    assert "starts on host3" in (run.out / "logs" / "worker-3.log").read_text()
    assert min(min(host.traffic()) for host in network.hosts) > 100 * 100_000
    network.assert_clean(0)


def test_two_jobs_share_hosts_and_zookeeper_and_keep_their_secrets(network, launch_on, tmp_path):
    one, two, _ = network.hosts
    # A second card, on which the default route lies, and which the others cannot reach.
    one.shell("ip link add wrong type veth peer name far; ip address add 10.88.0.1/24 dev wrong")
    one.shell("ip link set far up; ip link set wrong up; ip route add default via 10.88.0.2")
    two.shell("ip address add 10.77.0.102/24 dev eth0")
    zookeeper, job = network.zookeeper(), small_job(tmp_path / "job", train={"steps": ENDLESS})
    lines = ["host1", "host2 addr=10.77.0.102 workers=0"]
    detached = launch_on(lines, job, "--zookeeper", zookeeper.address, "--detach")
    other = launch_on(lines, job, "--zookeeper", zookeeper.address)
    assert detached.process.wait(90) == 0, detached.output
    assert f"ps-launch --stop {detached.out}" in detached.output
    wait_until(lambda: (detached.status() or {}).get("step"), "the detached job's first step")
    other.until_steps()

    assert listening(one) == {one.address} and listening(two) == {"10.77.0.102"}
    secrets = [json.loads((run.out / "ticket.json").read_text())["secret"] for run in (detached, other)]
    shown = [f"{p.cmdline()} {p.environ()}" for machine in network.machines for p in machine.processes()]
    shown += [network.switch.fetch(other.url + route).decode() for route in ("/status", "/metrics")]

    stop = Process([*network.switch.prefix, *command("launch"), "--stop", detached.out], tmp_path).wait()
    assert "interrupted at step" in stop.output and list((detached.out / "checkpoints").iterdir())
    other.until_steps()
    assert len(other.events("view")) == 1
    step, weights = other.interrupt()
    assert_close(weights, oracle(job, step))
    assert re.search(r"to go on: ps-launch \S+ --resume --hosts", other.output)
    network.assert_clean()
    files = [path for run in (detached, other) for path in run.out.rglob("*") if path.is_file()]
    shown += [detached.output, other.output, *(path.read_text("latin-1") for path in files)]
    assert not [text[:200] for text in shown for secret in secrets if secret in text]


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, marks=pytest.mark.slow),
        signal.SIGKILL,
    ],
)
def test_a_signal_to_the_launcher_leaves_nothing_on_any_host(network, launch_on, tmp_path, number):
    temporary = network.private / "tmp"
    job = small_job(tmp_path / "job", train={"steps": ENDLESS})
    run = launch_on(["host2", "host1:1 servers=0"], job, env={"TMPDIR": str(temporary)}, cluster__workers=1)
    run.until_steps()
    assert any("host1/tmp/pscluster-work" in item for item in network.leftovers())
    assert any(temporary.glob("pscluster-zookeeper-*"))
    run.process.send_signal(number)
    run.wait(-number if number == signal.SIGKILL else 130)
    network.assert_clean()
    assert not list(temporary.iterdir())
    assert not any(host.shell("ls /dev/shm") for host in network.machines)


@pytest.mark.slow
def test_a_member_that_never_starts_is_named_and_fails_the_job(network, launch_on, tmp_path):
    ssh = tmp_path / "stalls"
    ssh.write_text(
        f"#!/bin/sh\nonce() {{ mkdir {tmp_path}/$1 2>/dev/null; }}\n"
        'if [ "$1" = host2 ] && ! once asked && ! once links-tried; then exec sleep 600; fi\n'
        f'exec {network.ssh} "$@"\n'
    )
    ssh.chmod(0o755)
    run = launch_on(["localhost", "host2 servers=0"], "digits", "--ssh", ssh, cluster__start_timeout=10)
    run.until(lambda status: "worker-1" in (status["waiting_for"] or ""), "it is named")
    run.wait(1)
    assert reported(run.out / "report.html")[0]["status"]["reason"] == run.result["reason"]
    assert re.search("waiting for .*worker-1", run.output) and "worker-1" in run.result["reason"]
    network.assert_clean()


SCRIPT = """
import json, os, pathlib
from library import greeting
seen = {name: os.environ.get(name) for name in ("ODD", "UNLISTED", "CUDA_VISIBLE_DEVICES")}
print("SEEN", json.dumps([greeting.TEXT, seen, os.getcwd(), sorted(map(str, pathlib.Path().rglob("*.*")))]))
raise RuntimeError("that is all")
"""


def test_a_script_gets_its_code_its_gpu_and_only_the_listed_variables(network, launch_on):
    home = network.hosts[0].folder / "home"
    nvml.install_in(home, [nvml.Card(f"GPU-{number}") for number in range(3)])
    (home / ".bashrc").write_text("export PYTHONPATH=$HOME CUDA_VISIBLE_DEVICES=0,2\n")
    folder = network.private / "my job"
    for name, text in {
        "job.yaml": "script: train.py\ncluster: {env: [ODD, UNSET], max_restarts: 0, gpus: only}",
        "train.py": SCRIPT,
        "library/greeting.py": "TEXT = 'hello'",
        "large.bin": "not a source",
        ".git/config.json": "{}",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    odd = f"a  b 'c' \"d\" $HOME `id` $(touch {network.folder}/ran) \\n \\\n\n;é\udcff*\n"
    env = {"ODD": odd, "UNLISTED": "1"}
    run = launch_on(["host2", "host1 gpus=1"], folder / "job.yaml", env=env).wait(1)
    log = (run.out / "logs" / "worker-0.log").read_text()
    text, seen, cwd, files = json.loads(re.search("SEEN (.*)", log)[1])
    assert (text, seen) == ("hello", {"ODD": odd, "UNLISTED": None, "CUDA_VISIBLE_DEVICES": "2"})
    assert "there is no worker on host2" in run.output
    assert cwd.startswith(str(network.private / "tmp"))
    assert [name for name in files if not name.endswith(".pyc")] == [
        "job.yaml",
        "library/greeting.py",
        "train.py",
    ]
    assert "[worker-0]" in run.output and "UNSET, which is not set" in run.output
    assert not (network.folder / "ran").exists()
    network.assert_clean()


def test_hosts_with_their_own_data_are_weighted_by_its_size(network, launch_on, tmp_path):
    torch = pytest.importorskip("torch")
    from tests.worker.engine.twin import Twin

    job = small_job(network.private / "job", data={"local": True}, train={"steps": 40})
    spec = load_job(str(job)).spec
    info, graph, _ = declare(spec)
    random, parts = np.random.default_rng(1), []
    # Sizes of 3 to 1 split the batch of 32 into 24 and 8; each host's last batch of an epoch is short.
    for host, samples, batch in zip(network.hosts, (75, 25), (24, 8), strict=False):
        x, y = random.normal(size=(samples, 96)).astype(np.float32), random.integers(0, 4, samples)
        (host.folder / "job").mkdir()
        np.save(host.folder / "job" / "x.npy", x)
        np.save(host.folder / "job" / "y.npy", y)
        parts.append((x, y, BatchOrder(samples, batch, spec.train.seed)))
    run = launch_on(["host1:2", "host2"], job)

    tensors = [tensor.name for tensor in graph.tensors]
    initial = dict(zip(tensors, graph.initial_values(spec.train.seed), strict=True))
    twin = Twin(spec.model.model_dump(), info.input_shape, initial, spec.train.seed)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.002, momentum=0.9)
    for step in range(40):
        optimizer.zero_grad()
        for x, y, order in parts:
            (twin.loss(x[order.indices(step)], y[order.indices(step)], step) * len(x) / 100).backward()
        optimizer.step()
    assert_close(run.wait().weights, {name: twin.state_dict()[name].numpy() for name in tensors})


def names(host):
    found = {}
    for process in host.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process.pid] = process.name()
    return found


def members(host):
    return [pid for pid, name in names(host).items() if name.startswith("ps-")]


@pytest.mark.slow
def test_a_lost_host_rejoins_and_one_cut_off_for_good_ends_its_own_processes(network, launch_on, tmp_path):
    _, two, _ = network.hosts
    job = small_job(tmp_path / "job", train={"steps": ENDLESS}, optimizer={"lr": 0.0002})
    run = launch_on(["host1", "host2"], job, cluster__session_timeout=2, cluster__recovery_timeout=15)

    def working(count):
        def enough(status):
            lists = status["workers"], status["servers"]
            present = [[m for m in role if m["state"] not in ("lost", "left", "joining")] for role in lists]
            return status["state"] == "running" and [len(role) for role in present] == [count] * 2

        run.until(enough, f"{count} hosts work")
        run.until_steps()

    def told(text):
        return sum(text in event["text"] for event in run.events("host"))

    working(2)
    supervisor = psutil.Process(min(members(two))).parent()
    network.isolate(two)
    working(1)
    network.heal()
    working(2)
    assert supervisor.is_running() and not told("is gone")

    supervisor.kill()
    wait_until(lambda: told("host2 is back") == 1, lambda: run.output)
    wait_until(lambda: len(members(two)) == 2, "the new members")
    working(2)
    assert len(list((two.folder / "tmp").iterdir())) == 1

    network.isolate(two)
    wait_until(lambda: set(names(two).values()) <= {"sshd"}, "the host to end its processes")
    assert not list((two.folder / "tmp").iterdir())
    wait_until(lambda: told("host2 is gone") == 2, lambda: run.output)
    network.heal()
    wait_until(lambda: told("host2 is back") == 2, lambda: run.output)
    working(2)
    step, weights = run.interrupt()
    assert_close(weights, oracle(job, step))


def test_ps_devices_lists_the_hosts_that_answer(network):
    network.hosts[1].stop_sshd()
    arguments = ["--hosts", network.hosts_file(), "--ssh", network.ssh, "--json"]
    done = subprocess.run(
        [*network.switch.prefix, *command("devices"), *arguments], capture_output=True, text=True
    )
    assert [(host["host"], host["cores"] > 0) for host in json.loads(done.stdout)] == [
        ("host1", True),
        ("host3", True),
    ]
    assert done.returncode == 2 and re.search("host2 .*unreachable.*refused", done.stderr)
