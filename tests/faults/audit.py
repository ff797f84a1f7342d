"""Running the audited script, doing things to its members, and checking its result."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from pscluster.worker.training.sample_order import BatchOrder
from tests.faults import audited
from tests.faults.audited import BATCH, MOMENTUM, RATE, SAMPLES, SEED
from tests.harness import ENDLESS, pid_of


def audited_job(
    folder, *, sample_seconds=0.001, samples=SAMPLES, slow=(), every=1000, steps=ENDLESS, **cluster
):
    """Writes the job, and returns its path. With `update="workers"` its script is the PyTorch one."""
    (folder / "job").mkdir()
    script = "audited_torch.py" if cluster.get("update") == "workers" else "audited.py"
    for name in {"audited.py", script}:
        shutil.copy(Path(__file__).with_name(name), folder / "job")
    job = {
        "script": script,
        "args": [str(folder), sample_seconds, samples, *slow],
        "train": {"steps": steps},
        "cluster": {"gpus": "none", "balance": "off", **cluster},
        "checkpoint": {"every": every},
    }
    (folder / "job/job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job/job.yaml"


def steps_seen_by_workers(folder):
    """Needs no coordinator."""
    return max(int(step) for path in folder.glob("step-*") for step in path.read_text().split() or [0])


def check(run):
    """Ends the job with Ctrl-C, and compares that checkpoint with an undisturbed PyTorch process."""
    step, _ = run.interrupt()
    check_checkpoint(run.out / "checkpoints" / f"step-{step:08d}")


def check_checkpoint(folder):
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    steps, weights = int(folder.name.split("-")[1]), load_file(folder / "model.safetensors")
    x, y = map(torch.from_numpy, audited.table())
    w = torch.zeros(audited.INPUTS, audited.OUTPUTS, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=RATE, momentum=MOMENTUM)
    due = np.zeros(len(weights["used"]))
    order = BatchOrder(len(due), BATCH, SEED)
    for step in range(steps):
        indices = order.indices(step)
        due[indices] += BATCH / len(indices)
        rows = indices % len(x)
        optimizer.zero_grad()
        (((x[rows] @ w).tanh() - y[rows]).square().sum(1).mean() / 200).backward()
        optimizer.step()
    np.testing.assert_allclose(weights["w"], w.detach().numpy(), rtol=0, atol=1e-5)
    # With momentum, the sum of all gradients is what the weights have moved by, plus what is still to come.
    pending = load_file(folder / "optimizer.safetensors")["used/momentum_buffer"]
    uses = BATCH * ((1 - MOMENTUM) * weights["used"] / RATE - MOMENTUM * pending)
    np.testing.assert_allclose(uses, due, rtol=0, atol=0.01, err_msg="a sample was not applied exactly once")


def whole(status, workers, servers, copies=2):
    """Whether all members are at work, with so many copies of every chunk."""
    at_work = "loading", "computing", "waiting", "between steps"
    working = [w for w in status["workers"] if w["share"] and w["state"] in at_work]
    serving = [s for s in status["servers"] if s["state"] == "serving" and s["bytes_held"]]
    return (status["state"], len(working), len(serving), status["replicas"]) == (
        "running",
        workers,
        servers,
        copies,
    )


def until_whole(run, workers, servers, after_view=0, copies=2):
    team = workers, servers, copies
    run.until(lambda status: status["view"] > after_view and whole(status, *team), "a whole team")
    run.until_steps(3)
    return run.until(lambda status: whole(status, *team), "a whole team")


def hit(status, name, number):
    pid = pid_of(status, name)
    os.kill(pid, number)
    return pid


def goes_on_after(run, status):
    """Waits for steps in a later view than that of `status`."""
    run.until(lambda now: now["view"] > status["view"] and now["state"] == "running", "a new view")
    return run.until_steps(3)


def assert_nothing_was_lost(run, sources=("servers",)):
    first, *later = run.events("view")
    assert later, "no fault fired"
    assert first["source"] == "start"
    assert [view for view in later if view["source"] not in sources or view["redone"] > 1] == []
