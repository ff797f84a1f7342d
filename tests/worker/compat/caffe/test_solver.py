"""Steps of imported solvers and nets, against a float64 reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pscluster.worker.compat.open import open_job
from tests.harness import assert_close
from tests.worker.compat.caffe.reference import solve
from tests.worker.compat.caffe.rig import Trained, conv, dense, hdf5, layer, write

RANDOM = np.random.default_rng(2)
X, Y = RANDOM.normal(size=(23, 6)).astype(np.float32), RANDOM.integers(0, 3, 23)
BATCH = 5
MULTIPLIERS = {"a.weight": (0.5, 2), "a.bias": (2, 0), "b.bias": (0, 1)}
HEAD = 'net: "net.prototxt" max_iter: 6 base_lr: 0.05 weight_decay: 0.02 '
SGD = HEAD + 'lr_policy: "fixed" momentum: 0.9'
ACCUMULATING = (
    HEAD + 'lr_policy: "step" stepsize: 2 gamma: 0.5 momentum: 0.9 iter_size: 3 clip_gradients: 1.2'
)


def rows(array, number, batch=BATCH):
    return torch.tensor(array[np.arange(number * batch, (number + 1) * batch) % len(array)])


def linear(w, name, x):
    return F.linear(x.double().flatten(1), w[f"{name}.weight"], w[f"{name}.bias"])


def classifier():
    return (
        hdf5(BATCH, data=X, label=Y)
        + dense("a", "data", 4, "param { lr_mult: 0.5 decay_mult: 2 } param { lr_mult: 2 decay_mult: 0 }")
        + layer("act", "TanH", "a", tops="a")
        + dense("b", "a", 3, "param { } param { lr_mult: 0 }")
        + layer("loss", "SoftmaxWithLoss", "b label")
    )


def classifier_loss(w, number):
    return F.cross_entropy(linear(w, "b", linear(w, "a", rows(X, number)).tanh()), rows(Y, number))


def check(net, solver, objective, multipliers=None):
    trained = Trained(open_job(write(net, solver)))
    weights, losses = solve(solver, trained.initial, objective, multipliers)
    assert max(np.abs(weights[name] - trained.initial[name]).max() for name in weights) > 1e-3
    np.testing.assert_allclose(trained.losses, losses, rtol=1e-4)
    assert_close(trained.weights, weights, 2e-5)
    return trained


@pytest.mark.parametrize(
    "solver",
    [
        HEAD + 'lr_policy: "fixed" regularization_type: "L1"',
        HEAD + 'lr_policy: "step" stepsize: 2 gamma: 0.3 momentum: 0.9',
        HEAD + 'lr_policy: "multistep" stepvalue: 1 stepvalue: 4 gamma: 0.4 type: "Nesterov" momentum: 0.8',
        HEAD + 'lr_policy: "exp" gamma: 0.8 type: "AdaGrad" delta: 0.01',
        HEAD + 'lr_policy: "inv" gamma: 0.5 power: 0.75 type: "RMSProp" rms_decay: 0.9 delta: 0.01',
        HEAD + 'lr_policy: "poly" power: 2 type: "AdaDelta" momentum: 0.9 delta: 0.01',
        HEAD
        + 'lr_policy: "sigmoid" gamma: -1 stepsize: 3 type: "Adam" momentum: 0.8 momentum2: 0.9 delta: 0.01',
        ACCUMULATING,
    ],
)
def test_each_rule_and_policy(solver):
    check(classifier(), solver, classifier_loss, MULTIPLIERS)


def test_the_older_solver_type_means_the_same():
    old, new = (
        open_job(write(classifier(), f"{SGD} {t}")).spec for t in ("solver_type: ADAM", 'type: "Adam"')
    )
    assert old == new


def test_a_siamese_net_sums_the_gradients_of_shared_params():
    similar = (Y == 0).astype(np.float32)
    named = 'param {{ name: "w" {} }} param {{ name: "b" }}'
    net = (
        hdf5(BATCH, pair=X, sim=similar)
        + layer("cut", "Slice", "pair", "slice_param { slice_dim: 1 slice_point: 3 }", "data data_p")
        + dense("feat", "data", 2, named.format(""))
        + dense("feat_p", "data_p", 2, named.format("lr_mult: 0.5"))
        + layer("loss", "ContrastiveLoss", "feat feat_p sim", "contrastive_loss_param { margin: 2 }")
    )

    def objective(w, number):
        x, y = rows(X, number), rows(similar, number)
        d = (linear(w, "feat", x[:, :3]) - linear(w, "feat", x[:, 3:])).norm(dim=1)
        return (y * d**2 + (1 - y) * (2 - d).clamp(min=0) ** 2).sum() / (2 * BATCH)

    assert list(check(net, SGD, objective, {"feat.weight": (0.5, 1)}).weights) == ["feat.weight", "feat.bias"]


def test_loss_weights_propagate_down_and_dead_ends():
    bits = (X > 0).astype(np.float32)
    net = (
        hdf5(BATCH, data=X, label=Y, bits=bits)
        + dense("a", "data", 4)
        + layer("size", "AbsVal", "a", "loss_weight: 0.01")
        + dense("b", "a", 6, "propagate_down: false")
        + dense("c", "a", 6)
        + dense("idle", "a", 2, "param { lr_mult: 0 } param { lr_mult: 0 }")
        + layer("hush", "Silence", "idle label", tops="")
        + layer("l2", "EuclideanLoss", "b data", "loss_weight: 0.3", "loss")
        + layer("bce", "SigmoidCrossEntropyLoss", "c bits", tops="")
        + layer("shown", "EuclideanLoss", "c data", "loss_weight: 0")
    )

    def objective(w, number):
        x = rows(X, number).double()
        a = linear(w, "a", x)
        squares = ((linear(w, "b", a.detach()) - x) ** 2).sum() / (2 * BATCH)
        entropy = F.binary_cross_entropy_with_logits(
            linear(w, "c", a), rows(bits, number).double(), reduction="sum"
        )
        return 0.01 * a.abs().sum() + 0.3 * squares + entropy / BATCH

    check(net, SGD, objective, {"idle.weight": (0, 1), "idle.bias": (0, 1)})


@pytest.mark.parametrize(
    ("given", "divisor"),
    [
        ("", None),
        ("normalize: true", None),
        ("normalization: FULL", BATCH * 16),
        ("normalize: false", BATCH),
        ("normalization: NONE normalize: true", 1),
    ],
)
def test_a_segmentation_net_with_each_normalization(given, divisor):
    random = np.random.default_rng(3)
    images, masks = (
        random.normal(size=(7, 2, 4, 4)).astype(np.float32),
        random.choice([0, 1, 2, 255], (7, 4, 4)),
    )
    net = (
        hdf5(BATCH, data=images, label=masks)
        + conv("score", "data", 3, "kernel_size: 3 stride: 2 pad: 2")
        + conv("up", "score", 3, "kernel_size: 4 stride: 2 bias_term: false", "Deconvolution")
        + layer("cut", "Crop", "up data", "crop_param { offset: 2 offset: 3 }")
        + layer("loss", "SoftmaxWithLoss", "cut label", f"loss_param {{ ignore_label: 255 {given} }}")
    )

    def objective(w, number):
        score = F.conv2d(rows(images, number).double(), w["score.weight"], w["score.bias"], 2, 2)
        cut, labels = F.conv_transpose2d(score, w["up.weight"], stride=2)[..., 2:6, 3:7], rows(masks, number)
        return F.cross_entropy(cut, labels, ignore_index=255, reduction="sum") / (
            divisor or (labels != 255).sum()
        )

    check(net, SGD.replace("0.05", "0.002"), objective)


def test_batch_norm_keeps_caffes_sums():
    net = (
        hdf5(BATCH, data=X, label=Y)
        + layer(
            "bn", "BatchNorm", "data", "batch_norm_param { moving_average_fraction: 0.9 }" + "param {}" * 3
        )
        + layer("scale", "Scale", "bn", "scale_param { bias_term: true }", "bn")
        + dense("b", "bn", 3)
        + layer("loss", "SoftmaxWithLoss", "b label")
    )
    trained = Trained(open_job(write(net, SGD)))

    def objective(w, number):
        normal = F.batch_norm(rows(X, number).double(), None, None, w["scale.weight"], w["scale.bias"], True)
        return F.cross_entropy(linear(w, "b", normal), rows(Y, number))

    sums = ("bn.mean_sum", "bn.var_sum", "bn.sum_weight")
    expected, _ = solve(SGD, trained.initial, objective, dict.fromkeys(sums, (0, 0)))
    for number in range(6):
        x = rows(X, number).numpy()
        for name, new in zip(sums, (x.mean(0), x.var(0, ddof=1), 1), strict=True):
            expected[name] = 0.9 * expected[name] + new
    assert_close(trained.weights, expected, 2e-5)


def test_two_workers_are_two_of_caffes_solvers(launch):
    solver = write(classifier(), ACCUMULATING + " display: 2 average_loss: 2 snapshot_after_train: false")
    initial = Trained(open_job(solver, ["train.steps=0"])).initial
    run = launch(solver, cluster__workers=2, cluster__servers=1, cluster__gpus="none").wait()
    weights, losses = solve(ACCUMULATING, initial, classifier_loss, MULTIPLIERS, solvers=2)
    assert_close(run.weights, weights, 2e-5)
    assert "each of 2 workers has its own batch, so a step has 30 samples" in run.output
    shown = {event["step"]: event["loss"] for event in run.events("display")}
    assert shown == pytest.approx({0: losses[0], 2: np.mean(losses[1:3]), 4: np.mean(losses[3:5])}, rel=1e-4)
    assert "Iteration 4, lr = 0.0125" in run.output
    assert not (run.out / "snapshots").exists()
