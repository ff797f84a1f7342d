"""The layers that `twin` lacks, each against its formula in PyTorch: in float64, with autograd."""

import math

import numpy as np
import pytest

from pscluster.worker.data.samples.form import Input
from pscluster.worker.engine.base.seeds import derive_key, uniform
from tests.worker.engine.rig import SEED, Rig, assert_close

torch = pytest.importorskip("torch")
F = torch.nn.functional

VECTOR, SEQUENCE, IMAGE, BLOCK = (7,), (5, 4), (6, 5, 4), (2, 3, 4, 2)
N, STEP = 5, 3
RANDOM = {"init": {"type": "gaussian", "std": 0.5}}


def gru(x, *tensors):
    module = torch.nn.GRU(x.shape[2], tensors[1].shape[1], bias=len(tensors) > 2, batch_first=True).double()
    return torch.func.functional_call(module, dict(zip(module.state_dict(), tensors, strict=True)), x)[0]


def split_gru(x, wz, wr, wc, uz, ur, uc, bz=0, br=0, bc=0):
    states = [x.new_zeros(len(x), len(uz))]
    for given in x.unbind(1):
        h = states[-1]
        z, r = (given @ wz.T + h @ uz.T + bz).sigmoid(), (given @ wr.T + h @ ur.T + br).sigmoid()
        states.append(z * h + (1 - z) * (given @ wc.T + r * (h @ uc.T) + bc).tanh())
    return torch.stack(states[1:], 1)


def stochastic_pool(x):
    """2 by 2, with a padding of 1."""
    windows = F.unfold(F.pad(x, (1, 1, 1, 1)).flatten(0, 1)[:, None], 2, stride=2).reshape(N, 6, 4, 3, 3)
    draws = uniform(derive_key(SEED, "own", STEP), 0, N, 54).reshape(N, 3, 3, 6).transpose(0, 3, 1, 2)
    picks = (windows.cumsum(2) < (torch.tensor(draws) * windows.sum(2))[:, :, None]).sum(2, keepdim=True)
    return windows.gather(2, picks)[:, :, 0]


def padded_pool(x):
    return F.max_pool2d(F.pad(x, (2, 2, 2, 2), value=-math.inf), 3, 2)


def standardize(x, axes, eps):
    return (x - x.mean(axes, True)) / (x.std(axes, correction=0, keepdim=True) + eps)


def case(kind, shapes, formula, **keys):
    return {"type": kind, **keys}, shapes if isinstance(shapes, list) else [shapes], formula


CASES = {
    "dense-sequence": case("dense", SEQUENCE, F.linear, units=3),
    "dense-transposed": case("dense", IMAGE, lambda x, w, b: x.flatten(1) @ w + b, units=3, transpose=True),
    "dense-rows": case("dense", IMAGE, lambda x, w, b: F.linear(x.flatten(2), w, b), units=3, axis=2),
    "dense-last-axis": case("dense", IMAGE, F.linear, units=3, axis=-1),
    "conv-dilated": case(
        "conv",
        IMAGE,
        lambda x, w, b: F.conv2d(x, w, b, 1, (3, 1), (3, 2), 2),
        filters=4,
        kernel=[3, 2],
        dilation=[3, 2],
        padding=[3, 1],
        groups=2,
    ),
    "conv-large-stride": case(
        "conv",
        (3, 23, 21),
        lambda x, w, b: F.conv2d(x, w, b, 4, 2),
        filters=8,
        kernel=11,
        stride=4,
        padding=2,
    ),
    "conv-unfolds-rows": case(
        "conv", (3, 15, 14), lambda x, w, b: F.conv2d(x, w, b, 2, 3), filters=8, kernel=7, stride=2, padding=3
    ),
    "deconv": case(
        "deconv",
        IMAGE,
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1),
        filters=3,
        kernel=4,
        stride=2,
        padding=1,
    ),
    "deconv-groups": case(
        "deconv",
        IMAGE,
        lambda x, w: F.conv_transpose2d(x, w, None, (1, 3), groups=2, dilation=2),
        filters=4,
        kernel=2,
        stride=[1, 3],
        groups=2,
        dilation=2,
        bias=False,
    ),
    "pool-real-cells": case(
        "pool",
        IMAGE,
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        mode="avg",
        kernel=3,
        stride=2,
        padding=1,
        count_padding=False,
    ),
    "pool-wide-padding": case("pool", IMAGE, padded_pool, kernel=3, stride=2, padding=2),
    "pool-large": case("pool", (2, 18, 17), lambda x: F.max_pool2d(x, (18, 17)), **{"global": True}),
    "stochastic-pool": case("stochastic_pool", IMAGE, stochastic_pool, kernel=2, padding=1),
    "spatial-lrn": case(
        "spatial_lrn",
        IMAGE,
        lambda x: x * (2 + 3 * F.avg_pool2d(x * x, 3, 1, 1)) ** -0.75,
        size=3,
        alpha=3,
        k=2,
    ),
    "lrn-in-packs": case("lrn", (24, 2, 3), lambda x: F.local_response_norm(x, 5, 2.0), alpha=2.0),
    "leaky-relu": case("leaky_relu", IMAGE, lambda x: F.leaky_relu(x, 0.2), slope=0.2),
    "leaky-relu-steep": case("leaky_relu", VECTOR, lambda x: F.leaky_relu(x, 3), slope=3),
    "prelu": case("prelu", IMAGE, F.prelu, **RANDOM),
    "prelu-shared": case("prelu", SEQUENCE, F.prelu, shared=True),
    "elu": case("elu", VECTOR, lambda x: F.elu(x, 1.7), alpha=1.7),
    "abs": case("abs", IMAGE, torch.abs),
    "power": case("power", IMAGE, lambda x: (0.5 - 2 * x) ** 3, power=3, scale=-2, shift=0.5),
    "power-root": case("power", VECTOR, lambda x: (9 + x) ** -0.5, power=-0.5, shift=9),
    "exp": case("exp", IMAGE, torch.exp),
    "softplus": case("softplus", IMAGE, F.softplus),
    "clip": case("clip", IMAGE, lambda x: x.clamp(-0.5, 1), min=-0.5, max=1),
    "sum": case("sum", IMAGE, lambda x: x.sum((1, 2, 3))[:, None]),
    "sum-rows": case("sum", IMAGE, lambda x: x.mean(3), axis=-1, mean=True),
    "sum-to-image": case("sum", BLOCK, lambda x: x.sum(4), axis=4),
    "standardize": case("standardize", IMAGE, lambda x: standardize(x, (2, 3), 0.1), axis=2, eps=0.1),
    "centre": case("standardize", SEQUENCE, lambda x: x - x.mean((1, 2), True), variance=False),
    "log": case("log", IMAGE, torch.log),
    "tanh-scaled": case("tanh", VECTOR, lambda x: 1.7 * (0.6 * x).tanh(), inner=0.6, outer=1.7),
    "softmax": case("softmax", IMAGE, lambda x: x.softmax(1)),
    "softmax-axis": case("softmax", BLOCK, lambda x: x.softmax(3), axis=-2),
    "scale": case("scale", IMAGE, lambda x, w, b: x * w[:, None, None] + b[:, None, None], **RANDOM),
    "scale-axes": case("scale", IMAGE, lambda x, w: x * w, axis=2, axes=-1, bias=False, **RANDOM),
    "scale-one-number": case("scale", SEQUENCE, lambda x, w, b: x * w + b, axes=0),
    "scale-second": case("scale", [IMAGE, (6,)], lambda x, y, b: x * y[..., None, None] + b[:, None, None]),
    "scale-second-image": case("scale", [IMAGE, IMAGE], torch.mul, bias=False),
    "bias": case("bias", SEQUENCE, torch.add, axis=2),
    "bias-second": case("bias", [IMAGE, (5, 4)], lambda x, y: x + y[:, None], axis=2),
    "add-coefficients": case("add", [IMAGE] * 3, lambda x, y, z: 2 * x + y - z, coefficients=[2, 1, -1]),
    "multiply": case("multiply", [VECTOR] * 3, lambda x, y, z: x * y * z),
    "maximum": case("maximum", [IMAGE] * 3, lambda *xs: torch.stack(xs).max(0).values),
    "concat-rows": case("concat", [IMAGE, (6, 2, 4)], lambda *xs: torch.cat(xs, 2), axis=2),
    "slice": case("slice", IMAGE, lambda x: x[:, 1:-2], start=1, stop=-2),
    "slice-part": case("slice", IMAGE, lambda x: x[..., 2:], axis=3, part=1, parts=2),
    "flatten": case("flatten", IMAGE, lambda x: x.flatten(1)),
    "flatten-some": case("flatten", BLOCK, lambda x: x.flatten(2, 3), axis=2, end_axis=3),
    "reshape": case("reshape", IMAGE, lambda x: x.reshape(N, 3, 5, 8), shape=[3, 0, -1]),
    "reshape-some": case("reshape", IMAGE, lambda x: x.reshape(N, 2, 3, 5, 4), shape=[2, -1], axes=1),
    "identity": case("identity", IMAGE, lambda x: x),
    "batch-norm-frozen": case(
        "batch_norm",
        IMAGE,
        lambda x, w, b, m, v: F.batch_norm(x, m.detach(), v.detach(), w, b),
        statistics="running",
    ),
    "gru": case("gru", SEQUENCE, gru, units=6),
    "gru-last": case("gru", SEQUENCE, lambda *a: gru(*a)[:, -1], units=3, last=True, bias=False),
    "gru-one-step": case("gru", (1, 3), gru, units=2),
    "gru-split": case("gru", SEQUENCE, split_gru, units=6, split=True),
    "gru-split-no-bias": case("gru", SEQUENCE, split_gru, units=2, split=True, bias=False),
}


def contrastive(a, b, similar, cost):
    squares = (a - b).square().sum(1)
    return torch.where(similar[:, 0] != 0, squares, cost(squares)).mean() / 2


def hinge(x, y):
    return (1 - (2 * F.one_hot(y[:, 0], x.shape[1]) - 1) * x).relu()


def masked_bce(x, y):
    return F.binary_cross_entropy_with_logits(x, y.double(), reduction="none") * (y != 2)


LOSSES = {
    "pixels": (case("softmax_cross_entropy", IMAGE, lambda x, y: F.cross_entropy(x, y[:, 0])), (1, 5, 4)),
    "steps": (
        case(
            "softmax_cross_entropy",
            SEQUENCE,
            lambda x, y: 0.5 * 5 * F.cross_entropy(x.mT, y),
            reduce="sum",
            scale=0.5,
        ),
        (5,),
    ),
    "first-axis": (case("softmax_cross_entropy", SEQUENCE, F.cross_entropy, axis=1), (4,)),
    "ignored": (
        case(
            "softmax_cross_entropy",
            SEQUENCE,
            lambda x, y: F.cross_entropy(x.mT, y, ignore_index=1),
            ignore_label=1,
        ),
        (5,),
    ),
    "ignored-but-counted": (
        case(
            "softmax_cross_entropy",
            SEQUENCE,
            lambda x, y: F.cross_entropy(x.mT, y, ignore_index=1, reduction="none").mean(),
            ignore_label=1,
            reduce="mean_of_all",
        ),
        (5,),
    ),
    "sigmoid": (
        case(
            "sigmoid_cross_entropy",
            [IMAGE, (120,)],
            lambda x, y: F.binary_cross_entropy_with_logits(x.flatten(1), y),
        ),
        None,
    ),
    "sigmoid-ignored": (
        case(
            "sigmoid_cross_entropy",
            VECTOR,
            lambda x, y: masked_bce(x, y).sum() / (y != 2).sum(),
            ignore_label=2,
        ),
        VECTOR,
    ),
    "sigmoid-sum": (
        case(
            "sigmoid_cross_entropy",
            VECTOR,
            lambda x, y: masked_bce(x, y).sum() / N,
            ignore_label=2,
            reduce="sum",
        ),
        VECTOR,
    ),
    "mse-sum": (
        case(
            "mse",
            [(120,), IMAGE],
            lambda x, y: 3 * (x - y.flatten(1)).square().sum() / N,
            reduce="sum",
            weight=3,
        ),
        None,
    ),
    "contrastive": (
        case(
            "contrastive",
            [VECTOR] * 2,
            lambda *a: contrastive(*a, lambda s: (5 - s.sqrt()).relu().square()),
            margin=5,
        ),
        (1,),
    ),
    "contrastive-squared": (
        case(
            "contrastive",
            [VECTOR] * 2,
            lambda *a: contrastive(*a, lambda s: (20 - s).relu()),
            margin=20,
            squared=True,
        ),
        (1,),
    ),
    "hinge": (case("hinge", VECTOR, lambda *a: hinge(*a).sum() / N), (1,)),
    "hinge-squared": (case("hinge", VECTOR, lambda *a: hinge(*a).square().sum() / N, squared=True), (1,)),
    "log-loss": (case("log_loss", VECTOR, lambda x, y: F.nll_loss(x.log(), y[:, 0])), (1,)),
    "total": (case("total", IMAGE, lambda x: x.sum() / N, reduce="sum"), None),
}
OTHERWISE_TESTED = {
    "embedding",
    "one_hot",
    "rbm",
    "accuracy",
    "stop_gradient",
    "threshold",
    "argmax",
    "constant",
}


def behind_fronts(layer, shapes):
    """Each input is a part of the data plus a tensor, whose gradient shows the input's."""
    edges, layers = np.cumsum([0, *map(math.prod, shapes)]).tolist(), []
    for index, shape in enumerate(shapes):
        layers.append({"type": "slice", "inputs": "data", "start": edges[index], "stop": edges[index + 1]})
        layers.append({"type": "reshape", "shape": list(shape)})
        layers.append({"type": "bias", "name": f"front{index}", "axes": -1})
    return [*layers, layer | {"name": "own", "inputs": [f"front{i}" for i in range(len(shapes))]}], (
        edges[-1],
    )


def compare(rig, batch, loss_of, counted=None):
    """`loss_of` takes the tensors. Passes of 2 and 3 samples must give the whole batch's gradient."""
    tensors = [torch.tensor(value).double().requires_grad_() for value in rig.initial.values()]
    loss = loss_of(*tensors)
    loss.backward()
    for parts in ([N], [N], [2, 3]):  # A GPU replays the second.
        found = rig.gradients(batch, step=STEP, parts=parts, counted=counted)
        for (name, gradient), tensor in zip(found.items(), tensors, strict=True):
            assert_close(gradient, torch.zeros_like(tensor) if tensor.grad is None else tensor.grad, name)
        totals = rig.net.take_totals()
        assert totals["loss"] / totals.get("loss count", N) == pytest.approx(loss.item(), rel=2e-5)


def arguments(batch, shapes, tensors):
    parts = torch.tensor(batch["data"]).split([math.prod(shape) for shape in shapes], dim=1)
    return [
        part.reshape(N, *shape) + front for part, shape, front in zip(parts, shapes, tensors, strict=False)
    ]


@pytest.mark.parametrize("name", CASES)
def test_layer(device, name):
    layer, shapes, formula = CASES[name]
    rig = Rig(device, *behind_fronts(layer, shapes), "mse")
    batch = rig.batch(N)
    if name == "stochastic-pool":
        batch["data"] = np.abs(batch["data"])
    if name == "log":
        batch["data"] = np.abs(batch["data"]) + 1

    def loss_of(*tensors):
        output = formula(*arguments(batch, shapes, tensors), *tensors[len(shapes) :])
        if name != "stochastic-pool":
            assert_close(rig.net.predict(rig.params, batch)["own"], output.detach())
        return F.mse_loss(output, torch.tensor(batch["label"]).double())

    compare(rig, batch, loss_of)


@pytest.mark.parametrize("name", LOSSES)
def test_loss(device, name):
    (layer, shapes, formula), label_shape = LOSSES[name]
    rig = Rig(
        device, *behind_fronts(layer, shapes), inputs=label_shape and {"label": Input(label_shape, True)}
    )
    batch = rig.batch(N)
    if name == "log-loss":
        batch["data"] = np.abs(batch["data"]) + 1
    labels = [rig.random.integers(3, size=(N, *label_shape))] if label_shape else []
    batch |= dict(zip(["label"], labels, strict=False))
    varies = "ignore_label" in layer and "reduce" not in layer
    counted = {"own": np.mean(labels[0] != layer["ignore_label"])} if varies else None
    compare(rig, batch, lambda *t: formula(*arguments(batch, shapes, t), *map(torch.tensor, labels)), counted)


@pytest.mark.parametrize("integer", [True, False])
def test_embedding_and_one_hot_with_repeated_indices(device, integer):
    layers = [
        {"type": "embedding", "vocabulary": 9, "units": 35},
        {"type": "one_hot", "vocabulary": 9, "inputs": "data"},
        {"type": "concat", "inputs": ["embedding1", "one_hot1"]},
        {"type": "dense", "units": 9},
    ]
    rig = Rig(device, layers, (11,), inputs={name: Input((11,), integer) for name in ("data", "label")})
    batch = rig.batch(N)
    x, y = map(torch.tensor, batch.values())
    compare(
        rig,
        batch,
        lambda t, w, b: F.cross_entropy(F.linear(torch.cat([t[x], F.one_hot(x, 9)], 2), w, b).mT, y),
    )


def test_tied_frozen_and_cut_off_tensors_under_several_losses(device):
    layers = [
        {"type": "dense", "name": "cut", "units": 7},
        {"type": "stop_gradient"},
        {"type": "dense", "name": "encode", "units": 3, "lr_mult": [1, 0]},
        {"type": "relu", "name": "code"},
        {
            "type": "dense",
            "name": "decode",
            "units": 7,
            "transpose": True,
            "params": [{"name": "encode.weight"}],
        },
        {"type": "mse", "inputs": ["decode", "data"], "weight": 2},
        {"type": "softmax_cross_entropy", "inputs": "code", "weight": 0.3},
        {"type": "total", "inputs": "code", "weight": 0},
    ]
    rig = Rig(device, layers, VECTOR)
    batch = rig.batch(N)
    x, y = torch.tensor(batch["data"]).double(), torch.tensor(batch["label"][:, 0])

    def loss_of(cut_w, cut_b, w, frozen, b):
        code = F.linear(F.linear(x, cut_w, cut_b).detach(), w, frozen.detach()).relu()
        return 2 * F.mse_loss(code @ w + b, x) + 0.3 * F.cross_entropy(code, y)

    compare(rig, batch, loss_of)
    rig.net.evaluate(rig.params, batch)
    assert set(rig.net.take_totals("test")) == {"samples", "loss", "mse1", "softmax_cross_entropy1", "total1"}


@pytest.mark.parametrize("gaussian", [False, True])
def test_rbm_follows_contrastive_divergence(device, gaussian):
    rig = Rig(
        device,
        [{"type": "rbm", "name": "own", "units": 4, "steps": 2, "gaussian": gaussian, **RANDOM}],
        (2, 3, 2),
    )
    batch = rig.batch(N)
    (w, a, b), v0 = (
        (torch.tensor(value).double() for value in rig.initial.values()),
        torch.tensor(batch["data"]).double().flatten(1),
    )
    noise = (
        torch.tensor(uniform(derive_key(SEED, "own", STEP), 0, N, 8 * (1 + gaussian)))
        .double()
        .reshape(N, 2, -1, 4)
    )
    hidden = (lambda v: v @ w.T + b) if gaussian else (lambda v: (v @ w.T + b).sigmoid())
    h0 = h = hidden(v0)
    errors = []
    for u in noise.unbind(1):
        sample = (
            h + (-2 * u[:, 0].log()).sqrt() * (2 * math.pi * u[:, -1]).cos()
            if gaussian
            else (u[:, 0] < h).double()
        )
        v = (sample @ w + a).sigmoid()
        h = hidden(v)
        errors.append((v - v0).square().sum().item())
    found = rig.gradients(batch, step=STEP, parts=[2, 3])
    for gradient, expected in zip(
        found.values(), [h.T @ v - h0.T @ v0, (v - v0).sum(0), (h - h0).sum(0)], strict=True
    ):
        assert_close(gradient, expected / N)
    assert rig.net.take_totals()["loss"] == pytest.approx(errors[0], rel=1e-5)


def test_accuracy_counts_ties_against_the_label_and_leaves_out_the_ignored(device):
    layers = [{"type": "accuracy", "name": f"top{k}", "top_k": k, "ignore_label": 9} for k in (2, 1)]
    rig = Rig(device, [{"type": "bias"}, *layers], (3,), "none")
    rig.params[0].fill(0)
    scores = np.float32([[3, 2, 1], [3, 2, 1], [3, 2, 1], [1, 1, 0], [np.nan, 0, 0], [3, 2, 1]])
    rig.net.evaluate(rig.params, {"data": scores, "label": np.array([0, 1, 2, 0, 0, 9])})
    assert rig.net.take_totals("test") == {
        "samples": 6,
        "accuracy": 1,
        "accuracy count": 5,
        "top2": 3,
        "top2 count": 5,
    }


def test_decisions_take_the_last_of_a_tie_and_pass_no_gradient(device):
    layers = [
        {"type": "bias", "name": "front"},
        {"type": "threshold", "threshold": 0.5},
        {"type": "argmax", "name": "own"},
        {"type": "scale"},
    ]
    rig = Rig(device, layers, IMAGE, "mse")
    batch = rig.batch(N)
    x = batch["data"] + rig.initial["front.bias"][:, None, None] > 0.5
    best = np.where(x == x.max(1, keepdims=True), np.arange(6)[:, None, None], 0).max(1, keepdims=True)
    assert np.array_equal(rig.net.predict(rig.params, batch, ["own"])["own"], best)
    compare(
        rig,
        batch,
        lambda _, w, b: F.mse_loss(torch.tensor(best) * w + b, torch.tensor(batch["label"]).double()),
    )


def test_a_constant_pads_channels(device):
    layers = [
        {"type": "scale", "name": "front"},
        {"type": "constant", "name": "own", "shape": [2, 5, 4], "value": 3},
        {"type": "concat", "inputs": ["front", "own"]},
    ]
    rig = Rig(device, layers, IMAGE, "mse")
    batch = rig.batch(N)
    x, y = (torch.tensor(batch[name]).double() for name in ("data", "label"))

    def loss_of(w, b):
        return F.mse_loss(F.pad(x * w[:, None, None] + b[:, None, None], (0, 0, 0, 0, 0, 2), value=3), y)

    compare(rig, batch, loss_of)


def test_stochastic_pooling_gives_the_expected_pick_in_inference(device):
    rig = Rig(
        device, [{"type": "bias"}, {"type": "stochastic_pool", "name": "own", "kernel": 2}], IMAGE, "mse"
    )
    rig.params[0].fill(0)
    x = torch.rand(N, *IMAGE, generator=torch.Generator().manual_seed(0))
    found = rig.net.predict(rig.params, {"data": x.numpy()})["own"]
    assert_close(found, F.avg_pool2d(x * x, 2) / F.avg_pool2d(x, 2))


def test_batch_norm_can_keep_decaying_sums(device):
    layer = {"type": "batch_norm", "name": "bn", "affine": False, "running": "sums", "momentum": 0.25}
    rig = Rig(device, [layer, {"type": "scale"}], IMAGE, "mse")
    batch, (mean, variance, weight) = rig.batch(N), list(rig.initial.values())[:3]
    x, found = batch["data"].astype(np.float64), rig.gradients(batch)
    assert_close(found["bn.mean_sum"], 0.75 * mean + x.mean((0, 2, 3)))
    assert_close(found["bn.var_sum"], 0.75 * variance + x.var((0, 2, 3), ddof=1))
    assert_close(found["bn.sum_weight"], 0.75 * weight + 1)
    expected = (x - (mean / weight)[:, None, None]) / np.sqrt(variance / weight + 1e-5)[:, None, None]
    assert_close(rig.net.predict(rig.params, batch, ["bn"])["bn"], expected)
    rig.params[2].fill(0)
    assert_close(rig.net.predict(rig.params, batch, ["bn"])["bn"], x / math.sqrt(1e-5))
