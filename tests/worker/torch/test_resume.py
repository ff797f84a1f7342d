"""What a resumed script changes takes effect, and what its loop had changed is kept."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedules
from torch.utils.data import random_split

import pscluster.torch as ps
from pscluster import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.protocol.messages import Part
from pscluster.common.protocol.view import Stamp
from pscluster.common.stored.checkpoint import Checkpoint
from pscluster.common.stored.checkpoint_writer import CheckpointWriter
from pscluster.worker.torch.state.loop_state import LoopState
from pscluster.worker.torch.state.optimizer import Optimizer
from tests.harness import Run, assert_close
from tests.worker.torch.conftest import preload_torch, write_script_job

SCHEDULES = {
    "none": lambda optimizer, steps: None,
    "step": lambda optimizer, steps: schedules.StepLR(optimizer, steps // 5, 0.5),
    "cosine": schedules.CosineAnnealingLR,
    "lambda": lambda optimizer, steps: schedules.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "one cycle": lambda optimizer, steps: schedules.OneCycleLR(optimizer, 1.0, total_steps=steps + 1),
    "warm-up": lambda optimizer, steps: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer), SCHEDULES["lambda"](optimizer, steps)], [5]
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def begin(schedule="none", steps=20, frozen=False, **options):
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9} | options)
    scheduler = SCHEDULES[schedule](optimizer, steps)
    state = LoopState(model, Optimizer(optimizer), [scheduler] if scheduler else [], None)
    state.begin()
    return state, optimizer.param_groups[0], model


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("change", [{"steps": 40}, {"lr": 0.003}, {"weight_decay": 0.1}, {"frozen": True}])
@pytest.mark.parametrize("older_format", [False, True])
def test_a_resumed_script_has_the_options_that_it_would_have_had_from_the_start(
    schedule, change, older_format
):
    earlier, resumed, fresh = (begin(schedule, **own)[0] for own in ({}, change, change))
    earlier.advance_to(10)
    stored = {k: v for k, v in json.loads(earlier.dump()).items() if not (older_format and k == "start")}
    for _ in range(2):  # The job may go back to the checkpoint.
        resumed.load(json.dumps(stored).encode(), 10)
        resumed.advance_to(12)
    fresh.advance_to(12)
    assert json.loads(resumed.dump()) == json.loads(fresh.dump())


def test_the_loops_own_changes_are_kept():
    earlier, group, model = begin()
    group["lr"] *= 0.5
    group["momentum"] = 0.5
    model.weight.requires_grad_(False)
    resumed, group, model = begin(lr=0.01, weight_decay=0.25, frozen=True)
    resumed.load(earlier.dump(), 10)
    assert (group["lr"], group["momentum"], group["weight_decay"]) == (pytest.approx(0.005), 0.5, 0.25)
    assert not model.weight.requires_grad and not model.bias.requires_grad


SCRIPT = """
import os, sys, time, torch
import pscluster.torch as ps

rate, steps, fault = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.manual_seed(0)
last = torch.nn.BatchNorm1d(3) if "norm" in fault else torch.nn.Tanh()
model = torch.nn.Sequential(torch.nn.Linear(3, 3), last)
data = torch.randn(40, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
job = ps.join(model, optimizer, scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps))
held = []

class Bar:
    def __init__(self, batches):
        self.batches = batches
        held.extend([self] * ("named" in fault))

    def __iter__(self):
        for batch in self.batches:
            yield batch

for x in Bar(job.batches(data, batch=8, steps=steps, shuffle=fault == "shuffled")):
    if "norm" in fault:
        optimizer.param_groups[0]["lr"] *= 0.9
    (model(x) - x).square().mean().backward()
    assert not ("raises" in fault and job.steps_done == 6)
    job.step()
    if "breaks" in fault and job.steps_done == 4:
        break
with torch.no_grad():
    model[0].weight.zero_()
time.sleep(600 * ("sleeps" in fault))
assert "breaks" not in fault or os.path.exists("mended")
"""


def plain(*phases):
    """One process. Each phase has the schedule of its rate and length, and goes on where the last ended."""
    torch.manual_seed(0)
    model, data = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), torch.randn(40, 3)
    optimizer, done = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9), 0
    for rate, steps, stop in phases:
        for step in range(done, done := stop):
            optimizer.param_groups[0]["lr"] = (
                rate * (1 + torch.tensor(torch.pi * step / steps).cos().item()) / 2
            )
            x = data[step % 5 * 8 :][:8]
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
    return {name: value.numpy() for name, value in model.state_dict().items()}


@pytest.fixture(scope="module")
def ten_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ten-steps")
    with Run(write_script_job(folder, SCRIPT, [0.1, 10, "none"]), folder / "run", cwd=folder) as first:
        return first.wait().out


@pytest.fixture
def run(ten_steps, tmp_path, monkeypatch):
    """The test's own copy of the folder of a finished run."""
    preload_torch(monkeypatch)
    return shutil.copytree(ten_steps, tmp_path / "finished")


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_run_is_extended_with_a_new_rate_and_schedule(launch, run, workers):
    resumed = launch(run, "--resume", out=run, args="[0.5, 20, none]", cluster__workers=workers).wait()
    assert_close(resumed.weights, plain((0.1, 10, 10), (0.5, 20, 20)))


def test_another_split_of_the_data_or_other_groups_are_refused(tmp_path, job_keys):
    job_keys(cluster={"update": "servers"})

    def declared(split_seed, groups):
        model = torch.nn.Linear(1, 1)
        params = [{"params": [param]} for param in model.parameters()] if groups == 2 else model.parameters()
        job, generator = ps.join(model, torch.optim.SGD(params, lr=0.1)), torch.Generator()
        job.batches(random_split(range(20), [10, 10], generator.manual_seed(split_seed))[0], steps=9)
        return job._participant.model

    model = declared(1, 1)
    plan, stamp = Plan(model.tensors, 1 << 20), Stamp(3, 1)
    writer = CheckpointWriter(tmp_path, stamp, model, plan, with_state=True)
    writer.write(Part(1, stamp, 0, (3,) * len(model.tensors)), [np.zeros(plan.size, np.float32)])
    checkpoint = Checkpoint(writer.commit(keep=1))
    checkpoint.check_fits(declared(1, 1))
    for other, words in [(declared(2, 1), "the split of its data"), (declared(1, 2), "in other groups")]:
        with pytest.raises(InputError, match=f"{words}.* a script that loads"):
            checkpoint.check_fits(other)
    checkpoint.close()


def test_what_a_script_cannot_change_is_refused_and_the_run_stays(launch, run):
    before = [(run / name).read_bytes() for name in ("job.yaml", "result.json", "model.safetensors")]
    for args, words in [("[0.1, 20, shuffled]", "shuffle=False, not"), ("[0.5, 10, none]", "leaves no step")]:
        assert words in launch(run, "--resume", out=run, args=args).wait(2).output
        assert [
            (run / name).read_bytes() for name in ("job.yaml", "result.json", "model.safetensors")
        ] == before


def test_the_pass_that_raised_leaves_no_trace_in_the_checkpoint(launch, script_job):
    job = script_job(SCRIPT, [0.1, 10, "norm"])
    whole, broken = launch(job), launch(job, args="[0.1, 10, named norm raises]").wait(1)
    assert broken.result["steps"] == 6
    assert_close(launch(job, "--resume", out=broken.out).wait().weights, whole.wait().weights, 0)


@pytest.mark.parametrize(
    ("fault", "workers"), [pytest.param("breaks", 2, marks=pytest.mark.slow), ("named breaks", 1)]
)
def test_an_exception_after_a_break_keeps_the_model(launch, script_job, tmp_path, fault, workers):
    run = launch(script_job(SCRIPT, [0.1, 10, fault], cluster={"workers": workers})).wait(1)
    assert "the model is saved" in run.result["reason"] and not run.events("restarted")
    assert_close(run.weights, plain((0.1, 10, 4)))
    if workers == 1:
        (tmp_path / "mended").touch()
        assert_close(launch(run.out, "--resume", out=run.out).wait().weights, plain((0.1, 10, 4)))


def test_a_lone_workers_model_is_saved_at_a_break_and_not_at_the_scripts_end(launch, script_job):
    run = launch(script_job(SCRIPT, [0.1, 10, "breaks and sleeps"]))
    run.until(lambda status: status["checkpoint_step"] == 4)
    assert_close(run.weights, plain((0.1, 10, 4)))
