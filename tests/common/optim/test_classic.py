"""Caffe's and SINGA's rules and rates against their formulas in float64."""

import math

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Model, TensorSpec
from pscluster.common.optim.rules import RULES, choose_rule
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.common.spec.sync import SyncSpec
from pscluster.common.spec.validate import validate
from pscluster.worker.runtime.flat_optimizer import FlatOptimizer

# Epsilon is large, so that its place shows.
SHARED = [
    {"type": "sgd"},
    {"type": "sgd", "momentum": 0.9},
    {"type": "sgd", "momentum": 0.8, "nesterov": True},
    {"type": "adagrad", "eps": 0.1},
    {"type": "rmsprop", "alpha": 0.9, "eps": 0.1},
    {"type": "adadelta", "rho": 0.8, "eps": 0.1},
    {"type": "adam", "betas": (0.8, 0.9), "eps": 0.1},
]
CASES = [
    *({**case, "style": "caffe"} for case in SHARED),
    {**SHARED[1], "style": "caffe", "regularization": "L1"},
    *({**case, "style": "singa", "clip_value": (-0.5, 1.0)} for case in SHARED),
    {"type": "adamax", "style": "singa", "betas": (0.8, 0.9), "eps": 0.1},
]
TENSORS = (
    TensorSpec("plain", (7, 11)),
    TensorSpec("tied", (19,), lr_mult=2, decay_mult=3, gradient_mult=0.5),
)


def reference(case, w, g, h, u, lr, step):
    """Returns w, h and u, the two kinds of history."""
    e, caffe = case.get("eps"), case["style"] == "caffe"

    def root(x):
        return np.sqrt(x) + e if caffe else np.sqrt(x + e)

    match case["type"]:
        case "sgd":
            mu = case.get("momentum", 0)
            new = mu * h + lr * g
            return w - ((1 + mu) * new - mu * h if case.get("nesterov") else new), new, u
        case "adagrad" | "rmsprop":
            h = case["alpha"] * h + (1 - case["alpha"]) * g**2 if "alpha" in case else h + g**2
            return w - lr * g / root(h), h, u
        case "adadelta":
            rho = case["rho"]
            h = rho * h + (1 - rho) * g**2
            move = g * np.sqrt(u + e) / np.sqrt(h + e)
            return w - lr * move, h, rho * u + (1 - rho) * move**2
    b1, b2 = case["betas"]
    h = b1 * h + (1 - b1) * g
    if case["type"] == "adamax":
        u = np.maximum(b2 * u, abs(g)) + e
        return w - lr * h / u, h, u
    u = b2 * u + (1 - b2) * g**2
    correction = math.sqrt(1 - b2 ** (step + 1)) / (1 - b1 ** (step + 1)) if caffe else 1
    return w - lr * correction * h / root(u), h, u


def rule_of(case):
    spec = OptimizerSpec(**case)
    return choose_rule(spec.type, spec.options())


def test_the_cases_cover_every_rule():
    assert {rule_of(case).name for case in CASES} == {n for n in RULES if "caffe" in n or "singa" in n}


@pytest.mark.parametrize("arithmetic", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([rule_of(case).name, *list(case)[1:]]))
def test_a_rule_follows_its_formula(case, arithmetic):
    options, rule = OptimizerSpec(**case, weight_decay=0.05).options(), rule_of(case)
    layout, random = Layout(TENSORS), np.random.default_rng(1)
    optimizer = FlatOptimizer(Model(TENSORS, rule.name, 10, 1), arithmetic)

    def draw(out):
        flat = np.zeros(layout.size, np.float32)
        for view in layout.split(flat):
            view[...] = random.normal(size=view.shape) * (random.random(view.shape) > 0.1)
        arithmetic.upload(flat, out)
        return [view.astype(np.float64) for view in layout.split(flat)]

    states = [(w, 0, 0) for w in draw(optimizer.version.weights)]
    for step in range(10):
        rate = 0.1 * 0.7**step
        for index, (tensor, g) in enumerate(zip(TENSORS, draw(optimizer.gradient), strict=True)):
            w, h, u = states[index]
            g = np.clip(g, *case.get("clip_value", (-np.inf, np.inf))) * tensor.gradient_mult
            g += 0.05 * tensor.decay_mult * (np.sign(w) if "regularization" in case else w)
            states[index] = reference(case, w, g, h, u, rate * tensor.lr_mult, step)
        assert optimizer.apply((rule.pack({**options, "lr": rate}),), ())
    found = arithmetic.download(optimizer.version.weights)
    for values, (expected, _, _) in zip(layout.split(found), states, strict=True):
        np.testing.assert_allclose(values, expected, rtol=0, atol=2e-6)
    assert not found[TENSORS[0].size : layout.offsets[1]].any(), "the padding moved"


@pytest.mark.parametrize("case", CASES)
def test_async_mode_damps_the_rate_of_sgd(case):
    rule = rule_of(case)
    model = SyncSpec(mode="async").declare(Model(TENSORS, rule.name, 10, 1))
    assert (rule.options[0], model.sync.scale_rate) == ("lr", case["type"] == "sgd")


def test_a_velocity_is_never_resumed_as_pytorchs_momentum():
    assert rule_of(CASES[1]).state != RULES["sgd_momentum"].state


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"type": "step", "step_size": 7, "gamma": 2}, lambda t: 0.5 * 2 ** (t // 7)),
        ({"type": "step", "step_size": 7, "gamma": 0}, lambda t: 0.5 * (t < 7)),
        ({"type": "multistep", "milestones": [9, 0, 9], "gamma": 0.5}, lambda t: 0.25 if t < 9 else 0.0625),
        ({"type": "polynomial", "power": 0.5}, lambda t: 0.5 * (1 - t / 40) ** 0.5),
        ({"type": "polynomial", "power": 0}, lambda t: 0.5),
        ({"type": "sigmoid", "gamma": -0.3, "midpoint": 20}, lambda t: 0.5 / (1 + math.exp(0.3 * (t - 20)))),
        ({"type": "table", "milestones": [3, 8], "rates": [2, 0]}, lambda t: 0.5 if t < 3 else 2 * (t < 8)),
        ({"type": "ramp", "final_lr": 0.4, "decay_steps": 10}, lambda t: 0.5 - 0.01 * t),
    ],
)
def test_a_rate_follows_its_formula(schedule, expected):
    optimizer = validate(OptimizerSpec, {"style": "caffe", "lr": 0.5, "schedule": schedule})
    found = [learning_rate(optimizer, step, 40) for step in range(40)]
    assert found == pytest.approx([expected(step) for step in range(40)], rel=1e-12)


def test_no_rate_overflows():
    growing = OptimizerSpec(style="caffe", schedule={"type": "exponential", "gamma": 2})
    falling = OptimizerSpec(schedule={"type": "sigmoid", "gamma": -1, "midpoint": 0})
    assert np.isfinite(np.float32(learning_rate(growing, 10**6, 10**7)))
    assert learning_rate(falling, 10**6, 10**7) == pytest.approx(0)


@pytest.mark.parametrize(
    ("given", "key", "words"),
    [
        ({"type": "adamax"}, "type", "style: singa"),
        ({"type": "adamw", "style": "caffe"}, "type", "style: pytorch"),
        ({"regularization": "l1"}, "regularization", "style: caffe"),
        ({"style": "caffe", "clip_value": [-1, 1]}, "clip_value", "style: singa"),
        ({"style": "singa", "type": "rmsprop", "momentum": 0.5}, "momentum", "has no momentum"),
        ({"schedule": {"type": "table", "milestones": [1, 2], "rates": [1]}}, "rates", "one rate for each"),
    ],
)
def test_an_option_of_another_style_is_refused(given, key, words):
    with pytest.raises(InputError, match=words) as error:
        validate(OptimizerSpec, given)
    assert error.value.key[-1] == key
