"""What a job cannot do for a script for Accelerate is refused, with a cure. The worker is this process."""

import itertools
import re
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pscluster import InputError
from pscluster.common.spec.job import JobSpec
from pscluster.launching import IN_JOB
from pscluster.worker.runtime.offline_session import OfflineSession
from pscluster.worker.script import participant

accelerate = pytest.importorskip("accelerate")

from pscluster.accelerate import Accelerator  # noqa: E402


@pytest.fixture(autouse=True)
def in_a_job(monkeypatch):
    own = participant.Participant(OfflineSession(), JobSpec.model_validate({"script": "train.py"}))
    monkeypatch.setenv(IN_JOB, "1")
    monkeypatch.setattr(participant, "_launched", own)
    monkeypatch.setattr(nn.Module, "zero_grad", nn.Module.zero_grad)
    yield
    own.fail()
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def run(lines, accumulate=1):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulate), nn.Linear(2, 1)
    loaders = [DataLoader(torch.randn(12, 2), 2) for _ in range(2)]
    model, optimizer, loader, other = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), *loaders
    )

    def backward(batch):
        accelerator.backward(model(batch).mean())

    def train(batch):
        backward(batch)
        optimizer.step()
        optimizer.zero_grad()

    names = locals() | {"torch": torch, "itertools": itertools}
    exec(textwrap.dedent(lines), names)
    return names


ACCUMULATING = "for step, x in enumerate(loader):\n    with accelerator.accumulate(model): "
REFUSED = {
    "next": ("it = iter(loader)\nfor _ in range(3): train(next(it))", 1, r"not a call of next\(\)"),
    "zip": ("for _, x in zip(range(3), loader): train(x)", 1, r"goes through zip\(\)"),
    "cycle": ("for x in itertools.cycle(loader): train(x)", 1, r"goes through cycle\(\)"),
    "two loaders": ("it = iter(other)\nfor x in loader: train(x + next(it))", 1, "second prepared loader"),
    "only reading": ("for x in loader: x.sum()", 1, "with torch.no_grad"),
    "eval mode": ("model.eval()\nfor x in loader: train(x)", 1, r"call model.train\(\)"),
    "early step": ("for x in loader: train(x)", 2, "steps before gradient_accumulation_steps"),
    "early clip": (
        ACCUMULATING + "backward(x); accelerator.clip_grad_norm_(model.parameters(), 1)",
        2,
        "clip under `if accelerator.sync_gradients:`",
    ),
    "early zero_grad": (ACCUMULATING + "optimizer.zero_grad(); train(x)", 2, "throws away"),
    "batch left out": (ACCUMULATING + "step == 1 or train(x)", 2, "leaves out|before a step"),
    "edit": (ACCUMULATING + "backward(x); model.bias.grad.mul_(2); optimizer.step()", 2, "before prepare"),
    "two steps": ("for x in loader: train(x); train(x)", 1, r"follows optimizer.step\(\)"),
    "closure": ("for x in loader: optimizer.step(lambda: backward(x))", 1, "closure"),
    "inner optimiser": ("for x in loader: backward(x); optimizer.optimizer.step()", 1, "that came back"),
    "lost gradient": (
        "for _ in range(2):\n    for x in loader: backward(x); break",
        1,
        r"between backward\(\) and optimizer.step\(\)",
    ),
    "skip within a step": ("for x in accelerator.skip_first_batches(loader, 3): train(x)", 2, "a multiple"),
    "hidden scheduler": (
        "kept = [torch.optim.lr_scheduler.StepLR(optimizer, 1)]\nfor x in loader: train(x)",
        1,
        r"pass it to accelerator.prepare\(\)",
    ),
    "shared parameters": (
        "accelerator.prepare(torch.optim.SGD([model.bias], lr=1))\nfor x in loader: train(x)",
        1,
        "a later one has too",
    ),
    "unprepared module": (
        "optimizer.add_param_group({'params': torch.nn.Linear(1, 1).bias})\nfor x in loader: train(x)",
        1,
        "in no prepared model",
    ),
}


@pytest.mark.parametrize(("lines", "accumulate", "words"), REFUSED.values(), ids=REFUSED)
def test_a_loop_that_would_differ_is_refused(lines, accumulate, words):
    with pytest.raises(InputError) as caught:
        run(lines, accumulate)
    message = participant.participant().reword(str(caught.value))
    assert re.search(words, message) and not re.search(r"job\.\w|join\(", message), message


def test_a_second_optimiser_begins_a_further_phase():
    names = run(
        """
        for x in loader: train(x)
        later, before = accelerator.prepare(torch.optim.SGD([model.bias], lr=1)), model.weight.clone()
        bias = model.bias.item()
        for x in loader: backward(x); later.step(); later.zero_grad()
        """
    )
    assert torch.equal(names["model"].weight, names["before"])
    assert names["model"].bias.item() == pytest.approx(names["bias"] - 6, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "variable", "words"),
    [
        ({"fsdp_plugin": object()}, "", "fsdp_plugin"),
        ({}, "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_DEEPSPEED"),
        ({"mixed_precision": "fp8"}, "", "bf16"),
        ({"export": "some"}, "", "'all' or 'trained'"),
        ({}, "TORCHELASTIC_RUN_ID", "ps-launch"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(monkeypatch, options, variable, words):
    if variable:
        monkeypatch.setenv(variable, "true")
    with pytest.raises(InputError, match=words):
        Accelerator(**options)


def test_a_version_with_other_hooks_is_refused(monkeypatch):
    monkeypatch.delattr(accelerate.state.GradientState, "_add_dataloader")
    with pytest.raises(InputError, match="pip install 'accelerate"):
        Accelerator(cpu=True)


def test_join_points_to_the_class():
    from pscluster.torch import join

    model = nn.Linear(2, 1)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(inner, 1)
    model, optimizer, scheduler = accelerate.Accelerator(cpu=True).prepare(model, inner, scheduler)
    for own in (optimizer, inner):
        with pytest.raises(InputError, match=r"from pscluster\.accelerate import Accelerator"):
            join(model, own, scheduler=scheduler)
