"""Failures on hosts of their own, with real ssh and a real ZooKeeper. None may cost more than one step."""

import os
import signal

import pytest

from tests.faults.audit import (
    assert_nothing_was_lost,
    audited_job,
    check,
    goes_on_after,
    hit,
    steps_seen_by_workers,
    until_whole,
)
from tests.harness import ENDLESS, assert_close, small_job, wait_until
from tests.oracle import oracle
from tests.testbed.network import Network

SESSION = 2
PACE = {"session_timeout": SESSION, "sample_seconds": 0.003}
"""These tests mostly wait for timeouts, and faster steps would only use up the cores meanwhile."""


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path / "network", hosts=4) as made:
        yield made


@pytest.fixture
def start(network, tmp_path, started):
    def launch(job, *lines):
        arguments = "--hosts", network.hosts_file(*lines), "--zookeeper", network.zookeeper().address
        started.append(network.launch(job, tmp_path / "run", *arguments, cwd=tmp_path))
        return started[-1]

    return launch


APART = ("host1 workers=1 servers=0", "host2 workers=1 servers=0", "host3 workers=0", "host4 workers=0")


def on(status, role, host):
    return next(member["id"] for member in status[role] if member["host"] == host)


def left(run):
    return [(event["member"], event["why"]) for event in run.events("left")]


@pytest.mark.parametrize("role", [pytest.param("workers", marks=pytest.mark.slow), "servers"])
def test_a_member_is_killed_frozen_and_cut_off(network, start, tmp_path, role):
    run = start(audited_job(tmp_path, **PACE), *APART)
    status = until_whole(run, 2, 2)
    host = network.hosts[0 if role == "workers" else 2]
    name = on(status, role, host.name)

    hit(status, name, signal.SIGKILL)
    status = until_whole(run, 2, 2, status["view"])
    assert (name, "its connection closed") in left(run)

    frozen = hit(status, name, signal.SIGSTOP)
    status = goes_on_after(run, status)
    assert (name, "it froze or was cut off") in left(run)
    os.kill(frozen, signal.SIGCONT)
    status = until_whole(run, 2, 2, status["view"])

    network.isolate(host)
    status = goes_on_after(run, status)
    assert [member for member, _ in left(run)].count(name) == 3
    network.heal()
    until_whole(run, 2, 2, status["view"])

    check(run)
    assert_nothing_was_lost(run)
    network.assert_clean()


@pytest.mark.parametrize("ends", ["worker and server", pytest.param("two servers", marks=pytest.mark.slow)])
def test_one_link_is_cut_while_both_ends_still_reach_the_rest(network, start, tmp_path, ends):
    run = start(audited_job(tmp_path, **PACE), *APART)
    status = until_whole(run, 2, 2)
    near = network.hosts[0 if ends == "worker and server" else 2]
    network.cut(near, network.hosts[3])
    goes_on_after(run, status)
    ((evicted, why),) = left(run)
    assert evicted.startswith("worker" if ends == "worker and server" else "server")
    assert "link" in why
    check(run)
    assert_nothing_was_lost(run)


def test_the_coordinator_is_killed_frozen_and_cut_off(network, start, tmp_path):
    run = start(audited_job(tmp_path, **PACE), *APART)
    status, url = until_whole(run, 2, 2), run.url

    def steps_go_on():
        goal = steps_seen_by_workers(tmp_path) + 20
        wait_until(lambda: steps_seen_by_workers(tmp_path) > goal, "steps without a coordinator")

    killed = hit(status, "coordinator", signal.SIGKILL)
    status = until_whole(run, 2, 2, status["view"])
    assert status["coordinator"]["pid"] != killed
    assert run.url == url
    assert status["events"][0]["kind"] == "start", "the history is gone"

    frozen = hit(status, "coordinator", signal.SIGSTOP)
    steps_go_on()
    status = until_whole(run, 2, 2, status["view"])
    assert status["coordinator"]["pid"] != frozen
    os.kill(frozen, signal.SIGCONT)

    network.isolate(network.switch)
    run.until(lambda now: all(member["state"] == "lost" for member in now["workers"] + now["servers"]))
    steps_go_on()
    network.heal()
    until_whole(run, 2, 2, status["view"])

    check(run)
    assert_nothing_was_lost(run)
    assert len(run.events("coordinator")) == 2
    network.assert_clean()


OWN_OPTIMISER = """
import copy, time, torch
import pscluster.torch as ps

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 300).requires_grad_(False), torch.nn.Linear(300, 4))
twin, data = copy.deepcopy(model), torch.randn(8, 4)
own, plain = (torch.optim.Adamax(net[1].parameters(), 1e-5, eps=1e-3) for net in (model, twin))
average = torch.optim.swa_utils.AveragedModel(model[1])
job = ps.join(model, own, state={"average": average})
for x in job.batches(data, batch=8, steps=10**6):
    (model(x) - x).square().mean().backward()
    time.sleep(0.03)
    if job.step():
        average.update_parameters(model[1])
        assert average.n_averaged == job.steps_done
"""


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_workers_that_run_the_optimiser_lose_a_host_a_server_and_the_coordinator(network, start, tmp_path):
    torch = pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(OWN_OPTIMISER)
    (tmp_path / "job.yaml").write_text("script: train.py\ncluster: {balance: 'off', gpus: none}\n")
    run = start(tmp_path / "job.yaml", *APART)
    status = until_whole(run, 2, 2, copies=1)
    for host in (network.hosts[0], network.hosts[2], network.hosts[1]):
        network.isolate(host)
        status = goes_on_after(run, status)
        network.heal()
        status = until_whole(run, 2, 2, status["view"], copies=1)
    hit(status, "coordinator", signal.SIGKILL)
    until_whole(run, 2, 2, status["view"], copies=1)
    step, weights = run.interrupt()
    assert [member for member, _ in left(run)][:3] == ["worker-0", "server-0", "worker-1"]
    assert_nothing_was_lost(run, sources=("servers", "workers"))

    names = {}
    exec(OWN_OPTIMISER.partition("job = ")[0], names)
    twin, data = names["twin"], names["data"]
    for _ in range(step):
        (twin(data) - data).square().mean().backward()
        names["plain"].step(), twin.zero_grad()
    expected = {name: own.detach() for name, own in twin.named_parameters() if own.requires_grad}
    torch.testing.assert_close({k: torch.tensor(v) for k, v in weights.items()}, expected, rtol=0, atol=1e-5)


def test_a_whole_host_is_lost_under_the_layer_engine(network, start, tmp_path):
    optimizer = {"type": "adam", "lr": 1e-5, "eps": 1e-3, "clip_norm": 1.0}
    cluster = {"workers": None, "servers": None, "session_timeout": SESSION, "balance": "off"}
    job = small_job(tmp_path / "job", train={"steps": ENDLESS}, optimizer=optimizer, cluster=cluster)
    run = start(job, "host1", "host2", "host3")
    status = until_whole(run, 3, 3)
    lost = network.hosts[1]
    network.isolate(lost)
    lost.stop_sshd()
    assert len(lost.kill()) >= 3
    until_whole(run, 2, 2, status["view"])
    assert {member for member, _ in left(run)} == {
        on(status, role, "host2") for role in ("workers", "servers")
    }
    step, weights = run.interrupt()
    assert_close(weights, oracle(job, step))
    assert_nothing_was_lost(run)
