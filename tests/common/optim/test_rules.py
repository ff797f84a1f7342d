"""Every update rule against torch.optim, in the kernels of servers and of lone workers on both devices."""

import numpy as np
import pytest

from pscluster.common.model.plan import Plan, Segment
from pscluster.common.model.tensors import MEAN, Model, TensorSpec
from pscluster.common.optim import kernels
from pscluster.common.optim.rules import RULES, choose_rule
from pscluster.common.optim.update import Updater, Version
from pscluster.common.spec.optimizer import OptimizerSpec
from tests.oracle import torch_optimizer

DECAY = {"weight_decay": 0.05}
OPTIMIZERS = [
    {"type": "sgd", **DECAY},
    {"type": "sgd", "momentum": 0.9, "dampening": 0.3, **DECAY},
    {"type": "sgd", "momentum": 0.8, "nesterov": True, **DECAY},
    {"type": "adam", "lr": 0.01, "betas": (0.8, 0.9), **DECAY},
    {"type": "adam", "lr": 0.01, "betas": (0.8, 0.7), "amsgrad": True},
    {"type": "adamw", "lr": 0.01, **DECAY},
    {"type": "adamw", "lr": 0.01, "betas": (0.9, 0.7), "amsgrad": True},
    {"type": "adagrad", "lr_decay": 0.1, "initial_accumulator_value": 0.5, **DECAY},
    {"type": "rmsprop", "alpha": 0.9, **DECAY},
    {"type": "rmsprop", "momentum": 0.5},
    {"type": "rmsprop", "centered": True, "alpha": 0.9},
    {"type": "rmsprop", "centered": True, "momentum": 0.5, **DECAY},
    {"type": "adadelta", "rho": 0.8, **DECAY},
]
TENSORS = (
    TensorSpec("matrix", (37, 53)),
    TensorSpec("scalar", (), lr_mult=2, decay_mult=0),
    TensorSpec("empty", (0, 3)),
    TensorSpec("sometimes", (19,), lr_mult=0.5, decay_mult=3, gradient_mult=0.25),
)


def test_the_cases_cover_every_rule():
    specs = [OptimizerSpec(**options) for options in OPTIMIZERS]
    assert {choose_rule(spec.type, spec.options()).name for spec in specs} == {
        n for n in RULES.keys() - {MEAN} if not any(word in n for word in ("outer", "caffe", "singa"))
    }


def test_the_rule_for_workers_that_update_gives_them_the_mean_as_it_is():
    plan = Plan(TENSORS, 1 << 20)
    updater = Updater(Model(TENSORS, MEAN, 12, 1), kernels.update_kernel(MEAN, False))
    segments = plan.segments[0]
    old, new = (Version(np.ones(plan.size, "f4"), np.zeros((0, plan.size), "f4"), [0] * 4) for _ in "ab")
    mean = np.random.default_rng(1).normal(size=plan.size).astype("f4")
    updater.apply(segments, old, mean, new, ((),), ())
    assert all(np.array_equal(*pair) for pair in zip(plan.split(new.weights), plan.split(mean), strict=True))


@pytest.mark.parametrize("given", OPTIMIZERS, ids=lambda given: "-".join([given["type"], *list(given)[1:]]))
def test_a_rule_equals_pytorch(given, arithmetic):
    torch = pytest.importorskip("torch")
    spec, random = OptimizerSpec(**given), np.random.default_rng(1)
    options = spec.options()
    rule, plan = choose_rule(spec.type, options), Plan(TENSORS, 1 << 20)
    updater = Updater(Model(TENSORS, rule.name, 12, 1), arithmetic.update_kernel(rule.name))
    segments = [
        Segment(i, at, at + t.size, 0) for i, (t, at) in enumerate(zip(TENSORS, plan.offsets, strict=True))
    ]
    old, new = (
        Version(arithmetic.zeros(plan.size), arithmetic.zeros(len(rule.state), plan.size), [0] * 4)
        for _ in "ab"
    )

    def draw(out):
        flat = np.zeros(plan.size, np.float32)
        for view in plan.split(flat):
            view[...] = random.normal(size=view.shape)
        arithmetic.upload(flat, out)
        return [torch.tensor(view) for view in plan.split(flat)]

    params, gradient = draw(old.weights), arithmetic.zeros(plan.size)
    groups = [
        {"params": [param], "weight_decay": options["weight_decay"] * tensor.decay_mult}
        for param, tensor in zip(params, TENSORS, strict=True)
    ]
    optimizer = torch_optimizer(spec.type, groups, options)
    for step in range(12):
        rate, absent = options["lr"] * 0.9**step, [3] if step % 3 == 0 else []
        for index, (group, grad) in enumerate(zip(optimizer.param_groups, draw(gradient), strict=True)):
            grad *= TENSORS[index].gradient_mult
            group["lr"], params[index].grad = rate * TENSORS[index].lr_mult, None if index in absent else grad
        optimizer.step()
        updater.apply(segments, old, gradient, new, (rule.pack({**options, "lr": rate}),), absent)
        old, new = new, old
    for found, param in zip(plan.split(arithmetic.download(old.weights)), params, strict=True):
        np.testing.assert_allclose(found, param.numpy(), rtol=0, atol=2e-6)
    assert old.counts == [12, 12, 12, 8]


@pytest.mark.parametrize("poison", [None, np.nan, np.inf, -np.inf])
def test_a_sum_of_squares_is_finite_exactly_if_the_values_are(arithmetic, poison):
    values = np.random.default_rng(2).normal(size=100_003).astype(np.float32) * 1e30
    values[77_777] = poison or 1
    on_device = arithmetic.zeros(len(values))
    arithmetic.upload(values, on_device)
    expected = np.square(values, dtype=np.float64).sum()
    assert arithmetic.squares(on_device) == pytest.approx(expected, rel=1e-12, nan_ok=True)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_parts_are_summed_in_order_and_a_nan_in_any_is_found(count):
    parts = list(np.random.default_rng(3).normal(size=(count, 1001)).astype(np.float32))
    scales, out = [0.1 * (index + 1) for index in range(count)], np.empty(1001, np.float32)
    assert kernels.combine(out, parts, scales)
    np.testing.assert_array_equal(out, sum(p * np.float32(s) for p, s in zip(parts, scales, strict=True)))
    for part in parts:
        part[500], kept = np.nan, part[500]
        assert not kernels.combine(out, parts, scales)
        part[500] = kept
