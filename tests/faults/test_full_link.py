"""Four hosts behind home routers: 10 Mbit/s, and queues that hold three seconds."""

import functools
import os
import signal

import pytest

from tests.faults.audit import whole
from tests.harness import Run, pid_of
from tests.testbed.network import Network

BITS, DEPTH, PATIENCE = 10e6, 3, 200
SCRIPT = """
import torch
import pscluster.torch as ps

torch.manual_seed(0)
model, data = torch.nn.Linear(700, 700), torch.randn(8, 700)
own = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-3)
job = ps.join(model, own, state={"memory": torch.nn.Embedding(2000, 1000)})
for x in job.batches(data, batch=8, steps=10**6):
    (model(x) - x).square().mean().backward()
    job.step()
"""
JOB = """
script: train.py
cluster: {balance: 'off', gpus: none, update: servers, stall_timeout: 10}
checkpoint: {every: 2}
"""


@pytest.mark.slow
@pytest.mark.timeout(800)
@pytest.mark.parametrize("round_trip", [0.05, 0.001])
def test_a_full_link_evicts_nobody(tmp_path, started, round_trip):
    """The first host's link also carries all that goes to the coordinator and to ZooKeeper.

    With the short round trip, the link looks like a LAN until it is full.
    """
    torch = pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "job.yaml").write_text(JOB)
    with Network(tmp_path / "network", hosts=4) as network:
        network.shape(None)
        network.delay(round_trip, router=(BITS, DEPTH))
        first, arguments = network.hosts[0], ("--hosts", network.hosts_file(), "--ssh", network.ssh)
        run = Run(tmp_path / "job.yaml", tmp_path / "run", *arguments, prefix=first.prefix, cwd=tmp_path)
        started.append(run)
        run.status = functools.partial(first.call, run.status)

        status = run.until(lambda now: now["checkpoint_step"], "a checkpoint beside the steps", PATIENCE)
        assert 8 * min(first.traffic()) > 2 * BITS * DEPTH, "too little was sent to fill the queues"

        for name in ("server-2", "worker-3"):
            os.kill(pid_of(status, name), signal.SIGKILL)
        view = status["view"]
        status = run.until(lambda now: now["view"] > view and whole(now, 4, 4), "both to be back", PATIENCE)
        due = status["step"] + 2 - status["step"] % 2
        run.until(lambda now: now["step"] >= due, "another checkpoint to begin", PATIENCE)
        step, weights = run.interrupt(PATIENCE)

    left = {(event["member"], event["why"]) for event in run.events("left")}
    assert left == {("server-2", "its connection closed"), ("worker-3", "its connection closed")}
    views = "\n".join(event["text"] for event in run.events("view"))
    assert "chunks copied" in views
    assert [line for line in views.splitlines() if "waited" in line or "connected again" in line] == []
    assert views.count(" broke") == views.count(" to server-2 broke")

    names = {}
    exec(SCRIPT.partition("job = ")[0], names)
    model, data = names["model"], names["data"]
    for _ in range(step):
        (model(data) - data).square().mean().backward()
        names["own"].step(), model.zero_grad()
    found = {name: torch.tensor(values) for name, values in weights.items()}
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=1e-5)
