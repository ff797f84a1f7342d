"""PyTorch is the oracle for the rules' defaults and for the schedules."""

import pytest

from pscluster.common.spec.learning_rate import learning_rate
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.common.spec.validate import validate

STEPS = 40


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def rates(schedule, steps=STEPS):
    optimizer = validate(OptimizerSpec, {"lr": 0.5, "schedule": schedule})
    return [learning_rate(optimizer, step, STEPS) for step in range(steps)]


def test_the_default_is_plain_sgd():
    expected = {"lr": 0.01, "momentum": 0.0, "dampening": 0.0, "nesterov": 0.0, "weight_decay": 0.0}
    assert OptimizerSpec().options() == expected


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "RMSprop", "Adadelta"])
def test_defaults_are_pytorchs(torch, name):
    expected = dict(getattr(torch.optim, name)([torch.zeros(1)]).defaults)
    expected["beta1"], expected["beta2"] = expected.get("betas", (None, None))
    options = validate(OptimizerSpec, {"type": name}).options()
    assert options == {key: float(expected[key]) for key in options}
    assert {"lr", "eps", "weight_decay"} <= options.keys()


@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        ({"type": "step", "step_size": 7}, "StepLR", {"step_size": 7}),
        (
            {"type": "multistep", "milestones": [3, 20], "gamma": 0.5},
            "MultiStepLR",
            {"milestones": [3, 20], "gamma": 0.5},
        ),
        ({"type": "exponential", "gamma": 0.9}, "ExponentialLR", {"gamma": 0.9}),
        (
            {"type": "polynomial", "power": 2, "decay_steps": 30},
            "PolynomialLR",
            {"total_iters": 30, "power": 2},
        ),
        (
            {"type": "linear", "min_lr": 0.05},
            "LinearLR",
            {"start_factor": 1, "end_factor": 0.1, "total_iters": STEPS},
        ),
        ({"type": "cosine", "min_lr": 0.01}, "CosineAnnealingLR", {"T_max": STEPS, "eta_min": 0.01}),
        ({"warmup": 5}, "LinearLR", {"start_factor": 0.2, "total_iters": 4}),
    ],
)
def test_schedules_are_pytorchs(torch, schedule, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **options)
    expected = []
    for _ in range(STEPS):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates(schedule) == pytest.approx(expected, rel=1e-9)


def test_inv_is_caffes():
    assert rates({"type": "inv", "gamma": 1, "power": 0.75})[15] == pytest.approx(0.5 / 8)


def test_decay_begins_after_the_warmup_and_stays_down():
    found = rates({"type": "cosine", "warmup": 10}, steps=60)
    assert [found[step] for step in (0, 9, 10, 25, 40, 59)] == pytest.approx([0.05, 0.5, 0.5, 0.25, 0, 0])
