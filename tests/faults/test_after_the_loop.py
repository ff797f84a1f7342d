"""The code after a script's loop runs once and to its end, through a short outage or a hold of the GIL."""

import os
import signal

import pytest

from tests.harness import wait_until

CLIENT = """
import numpy as np
import pscluster

w, job = np.zeros(4, np.float32), pscluster.Client()
job.register({"w": w}, samples=60, batch=6, steps=30, optimizer={"type": "sgd", "lr": 0.1})
while step := job.pull():
    time.sleep(0.02)
    job.push({"w": w - 1})
"""
EPOCHS = """
import torch
import pscluster.torch as ps

model = torch.nn.Linear(4, 1)
job = ps.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
for epoch in range(3):
    for x in job.batches(torch.utils.data.DataLoader(torch.ones(60, 4), batch_size=6)):
        time.sleep(0.02)
        model(x).mean().backward()
        job.step()
"""
EXPORT = """
role = "chief" if job.is_chief else "other"
with open(f"{role}.txt", "a", buffering=1) as file:
    print(os.getpid(), file=file)
    while role == sys.argv[1] and not os.path.exists("go"):
        time.sleep(0.02)
    print("done", file=file)
"""
CLUSTER = {"cluster__workers": 2, "cluster__servers": 1, "cluster__gpus": "none", "cluster__balance": "off"}


def script(folder, loop, ending):
    (folder / "train.py").write_text(f"import ctypes, os, sys, time\n{loop}{ending}")
    return folder / "train.py"


def written(folder, role):
    path = folder / f"{role}.txt"
    return path.read_text().split() if path.exists() else []


@pytest.mark.parametrize(
    ("loop", "slow", "stopped"),
    [
        pytest.param(CLIENT, "other", "other", id="it is not cut off"),
        pytest.param(EPOCHS, "chief", "chief", id="it does not run twice at once"),
        pytest.param(CLIENT, "other", "chief", id="it does not run again"),
    ],
)
def test_a_short_outage_is_waited_out(launch, tmp_path, loop, slow, stopped):
    run = launch(script(tmp_path, loop, EXPORT), script_args=[slow], **CLUSTER)
    wait_until(lambda: len(written(tmp_path, "chief") + written(tmp_path, "other")) == 3, lambda: run.output)
    pid = int(written(tmp_path, stopped)[0])
    os.kill(pid, signal.SIGSTOP)
    run.until(lambda now: "to come back" in (now["waiting_for"] or ""), "the job to wait for it")
    os.kill(pid, signal.SIGCONT)
    (tmp_path / "go").touch()
    run.wait(0)
    assert [event["why"] for event in run.events("left")] == ["it froze or was cut off"]
    assert [written(tmp_path, role)[1:] for role in ("chief", "other")] == [["done"], ["done"]]


def test_a_chief_that_stays_away_is_replaced(launch, tmp_path):
    run = launch(script(tmp_path, CLIENT, EXPORT), script_args=["chief"], cluster__stall_timeout=2, **CLUSTER)
    pid = int(wait_until(lambda: written(tmp_path, "chief"), lambda: run.output)[0])
    os.kill(pid, signal.SIGSTOP)
    (tmp_path / "go").touch()
    run.wait(0)
    _, successor, done = written(tmp_path, "chief")
    assert (int(successor) != pid, done) == (True, "done")


def test_a_hold_of_the_gil_right_after_the_loop_has_no_deadline(launch, tmp_path):
    run = launch(script(tmp_path, CLIENT, "ctypes.PyDLL(None).sleep(6)"), cluster__step_timeout=2, **CLUSTER)
    assert run.wait(0).events("restarted") == []
