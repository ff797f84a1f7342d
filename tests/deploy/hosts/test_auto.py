"""`sync.mode: auto` on real links: three hosts in namespaces, whose steps sleep in place of computing."""

import re

import pytest

from tests.harness import ENDLESS, assert_close, small_job
from tests.oracle import oracle
from tests.worker.torch.conftest import write_script_job

HOSTS = ["host1", "host2", "host3"]
CLUSTER = {"workers": None, "servers": None, "balance": "off", "session_timeout": 20}

SCRIPT = """
import time
import torch
import pscluster.torch as ps

torch.manual_seed(0)
inputs = torch.randn(120, 96)
data = torch.utils.data.TensorDataset(inputs, (inputs @ torch.randn(96, 4)).argmax(1))
model = torch.nn.Sequential(torch.nn.Linear(96, 768), torch.nn.Tanh(), torch.nn.Linear(768, 4))
job = ps.join(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
for x, y in job.batches(data, batch=30, steps=100_000):
    time.sleep(0.5)
    loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    job.step(loss=loss)
"""

SLEEPING_STEPS = """
import time
from pscluster.worker.training.loop import StepLoop

end = StepLoop.end
StepLoop.end = lambda self: time.sleep(0.5) or end(self)
"""


def engine_job(folder, **sections):
    """Returns a job of the layer engine whose steps sleep, and the environment that makes them."""
    (folder / "sitecustomize.py").write_text(SLEEPING_STEPS)
    job = small_job(folder, cluster=CLUSTER | {"env": ["PYTHONPATH"]}, **sections)
    return job, {"PYTHONPATH": str(folder)}


def test_a_fast_link_gives_one_processs_weights(launch_on, tmp_path):
    model = {"layers": [{"type": "dense", "units": 48}, {"type": "tanh"}, {"type": "dense", "units": 4}]}
    job, env = engine_job(tmp_path, model=model, train={"steps": 10}, sync={"mode": "auto"})
    run = launch_on(HOSTS[:2], job, env=env).wait()
    [choice] = run.result["choices"]
    assert (choice["step"], choice["mode"], choice["codec"]) == (0, "sync", "none")
    assert re.match(r"at \S+ .bit/s with a round trip of", choice["reason"])
    assert f"auto takes sync, exact: {choice['reason']}" in run.output
    assert_close(run.weights, oracle(job))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["engine", "script"])
def test_it_follows_a_link_that_is_slowed_and_then_freed(kind, network, launch_on, tmp_path):
    if kind == "engine":
        job, env = engine_job(tmp_path, train={"steps": ENDLESS}, sync={"mode": "auto"})
    else:
        job, env = write_script_job(tmp_path, SCRIPT, sync={"mode": "auto"}), None
    run = launch_on(HOSTS, job, env=env)
    first = run.until(lambda status: status["metrics"], "a loss")
    assert first["auto"] and first["sync"].startswith(
        "The mode is sync, exact. Auto chose the mode at step 0"
    )

    network.shape("2mbit")
    slowed = run.until(lambda status: status["overlap"] and "Auto chose" in status["sync"], "overlap")
    assert f"local, overlapped, period {slowed['period']}" in slowed["sync"]
    assert slowed["link"]["bits_per_second"] < 20e6
    hidden = run.until_steps(20)
    assert hidden["overlap"] and all(
        own["wait_seconds"] < own["compute_seconds"] / 9 for own in hidden["workers"]
    )

    network.shape(None)
    run.until(lambda status: not status["overlap"] and status["codec"] == "none", "exact steps")
    last = run.until_steps(10)
    run.interrupt()
    assert last["metrics"]["train_loss"] < first["metrics"]["train_loss"] and last["refused"] == 0
    assert run.events("left") == run.events("restarted") == []
    choices = run.result["choices"]
    assert [own["reason"] for own in choices] == [own["reason"] for own in run.events("choice")]
    assert choices[0]["codec"] == choices[-1]["codec"] == "none" and any(own["overlap"] for own in choices)


@pytest.mark.slow
def test_a_script_that_cannot_overlap_takes_a_codec_and_drops_it(network, launch_on, tmp_path):
    run = launch_on(
        HOSTS, write_script_job(tmp_path, SCRIPT, sync={"mode": "auto"}, cluster={"update": "servers"})
    )
    run.until_steps(5)
    network.shape("2mbit")
    run.until(lambda status: "it cannot overlap" in status["sync"] and status["codec"] == "int8", "int8")
    run.until_steps(10)
    network.shape(None)
    run.until(lambda status: status["codec"] == "none", "exact steps")
    run.until_steps()
    run.interrupt()
    assert not any(choice["overlap"] for choice in run.result["choices"])


@pytest.mark.slow
def test_a_slow_link_costs_no_exact_step(network, launch_on, tmp_path):
    network.shape("2mbit")
    network.delay(0.05)
    job, env = engine_job(tmp_path, train={"steps": ENDLESS}, sync={"mode": "auto"})
    run = launch_on(HOSTS, job, env=env)
    link = run.until(lambda status: status["link"], "the first probe")["link"]
    assert 1e6 < link["bits_per_second"] < 3e6 and 0.05 <= link["round_trip_seconds"] < 0.1
    run.until_steps(25)
    assert run.interrupt()[0] > 0 and run.result["choices"][0]["codec"] != "none"


@pytest.mark.slow
def test_the_status_says_when_rounds_outlast_their_period(network, launch_on, tmp_path):
    network.shape("2mbit")
    sync = {"mode": "local", "overlap": True, "period": 1}
    job, env = engine_job(tmp_path, train={"steps": ENDLESS}, sync=sync)
    run = launch_on(HOSTS, job, env=env)
    status = run.until(lambda status: (status["round_steps"] or 0) > 2, "long rounds")
    assert (status["mode"], status["overlap"], status["period"]) == ("local", True, 1)
    words = f"The mode is local, overlapped, period 1, but a round takes {status['round_steps']} steps."
    assert status["sync"] == words
    run.interrupt()


@pytest.mark.slow
def test_an_exact_job_on_a_slow_link_is_told_what_auto_would_gain(network, launch_on, tmp_path):
    network.shape("2mbit")
    job, env = engine_job(tmp_path, train={"steps": ENDLESS})
    run = launch_on(HOSTS, job, env=env)
    status = run.until(lambda status: "times as fast" in (status["limit"] or ""), "the advice")
    assert re.match(r"The network limits .* try sync.mode=auto, .* \(local, overlapped", status["limit"])
    run.interrupt()
    assert "choices" not in run.result and not status["auto"]
