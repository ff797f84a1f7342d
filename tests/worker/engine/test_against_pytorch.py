"""Every layer, and whole nets, against PyTorch in float64."""

import numpy as np
import pytest

from pscluster.worker.engine.layers.base import LAYERS
from tests.worker.engine.rig import ALEXNET, LENET, RESIDUAL, SEED, Rig, assert_close

torch = pytest.importorskip("torch")
from tests.worker.engine import test_layers  # noqa: E402
from tests.worker.engine.twin import Twin  # noqa: E402

VECTOR, IMAGE = (7,), (6, 9, 8)

CASES = {
    "dense": (VECTOR, {"type": "dense", "units": 5}),
    "dense-one-unit": (VECTOR, {"type": "dense", "units": 1, "bias": False}),
    "dense-one-feature": ((1,), {"type": "dense", "units": 3}),
    "dense-image": (IMAGE, {"type": "dense", "units": 5}),
    "dense-one-channel": ((1, 4, 3), {"type": "dense", "units": 5}),
    "conv": (IMAGE, {"type": "conv", "filters": 4, "kernel": 3}),
    "conv-1x1": (IMAGE, {"type": "conv", "filters": 1, "kernel": 1, "bias": False}),
    "conv-one-channel": ((1, 9, 8), {"type": "conv", "filters": 3, "kernel": 5, "padding": 2}),
    "conv-one-channel-uneven": (
        (1, 9, 3),
        {"type": "conv", "filters": 3, "kernel": [2, 7], "stride": [2, 1], "padding": [1, 4]},
    ),
    "conv-uneven": (
        IMAGE,
        {"type": "conv", "filters": 5, "kernel": [3, 2], "stride": [2, 3], "padding": [2, 1]},
    ),
    "conv-groups": (
        IMAGE,
        {"type": "conv", "filters": 4, "kernel": 3, "groups": 2, "stride": 2, "padding": 1},
    ),
    "conv-depthwise": (IMAGE, {"type": "conv", "filters": 6, "kernel": 3, "groups": 6, "padding": 1}),
    "conv-skips-pixels": (IMAGE, {"type": "conv", "filters": 2, "kernel": 2, "stride": 4}),
    "conv-wide-padding": (IMAGE, {"type": "conv", "filters": 2, "kernel": 2, "padding": 3}),
    "conv-whole-image": (IMAGE, {"type": "conv", "filters": 3, "kernel": [9, 8]}),
    "conv-large": ((32, 20, 20), {"type": "conv", "filters": 64, "kernel": 3, "padding": 1}),
    "conv-large-5x5": ((32, 16, 16), {"type": "conv", "filters": 32, "kernel": 5, "padding": 2}),
    **{
        f"pool-{mode}-{name}": (IMAGE, {"type": "pool", "mode": mode, **keys})
        for mode in ("max", "average")
        for name, keys in {
            "plain": {"kernel": 2},
            "overlapping": {"kernel": 3, "stride": 2, "padding": 1},
            "ceil": {"kernel": [2, 3], "stride": 2, "ceil": True},
            "ceil-padded": {"kernel": [2, 3], "stride": 2, "padding": 1, "ceil": True},
            "ceil-overhanging": {"kernel": 10, "stride": 3, "ceil": True},
            "skips-pixels": {"kernel": 2, "stride": [3, 5]},
            "global": {"global": True},
        }.items()
    },
    "relu": (IMAGE, {"type": "relu"}),
    "sigmoid": (VECTOR, {"type": "sigmoid"}),
    "tanh": (IMAGE, {"type": "tanh"}),
    "dropout": (VECTOR, {"type": "dropout"}),
    "dropout-image": (IMAGE, {"type": "dropout", "rate": 0.3}),
    "dropout-none": (VECTOR, {"type": "dropout", "rate": 0}),
    "lrn": (IMAGE, {"type": "lrn"}),
    "lrn-even": (IMAGE, {"type": "lrn", "size": 4, "alpha": 2.0, "beta": 0.6, "k": 2.0}),
    "lrn-wider-than-channels": (IMAGE, {"type": "lrn", "size": 15, "alpha": 1.0}),
    "batch-norm": (VECTOR, {"type": "batch_norm", "eps": 0.1}),
    "batch-norm-image": (IMAGE, {"type": "batch_norm", "momentum": 0.3, "eps": 0.5, "bias": False}),
    "add": (IMAGE, {"type": "add", "inputs": ["front", "data", "front", "front"]}),
    "concat": (VECTOR, {"type": "concat", "inputs": ["front", "data", "front"]}),
    "concat-image": (IMAGE, {"type": "concat", "inputs": ["data", "front"]}),
}


def check(rig, n, within=1e-5):
    batch = rig.batch(n)
    x, y = batch["data"], batch["label"][:, 0] if rig.graph.classes else batch["label"]
    twin = Twin(rig.model, x.shape[1:], rig.initial, SEED).double()

    with torch.no_grad():
        output = twin.eval()(x)
        assert_close(*rig.net.predict(rig.params, batch).values(), output, "output", within)
        rig.net.evaluate(rig.params, batch)
        expected = {"samples": n, "loss": n * twin.loss(x, y, 0).item()}
        if rig.graph.classes:
            scores = output.flatten(1).numpy()
            expected["accuracy"] = ((scores >= scores[range(n), y][:, None]).sum(1) == 1).sum()
        assert rig.net.take_totals("test") == pytest.approx(expected, rel=within, abs=within > 1e-5)

    loss = twin.train().loss(x, y, step=3)
    loss.backward()
    wanted = {name: param.grad for name, param in twin.named_parameters()} | dict(twin.named_buffers())
    for _ in range(2):  # A GPU replays the second.
        for name, actual in rig.gradients(batch, step=3).items():
            if (
                within > 1e-5
            ):  # Rounding moves a few maxima and zeros, and whole terms of a gradient with them.
                assert (
                    np.linalg.norm(actual - wanted[name].numpy()) < 2 * within**0.5 * wanted[name].norm()
                ), name
            else:
                assert_close(actual, wanted[name], name)
        assert rig.net.take_totals()["loss"] == pytest.approx(n * loss.item(), rel=within)
    np.testing.assert_equal(rig.by_name(rig.params), rig.initial)


@pytest.mark.parametrize("case", CASES)
def test_layer(device, case):
    shape, layer = CASES[case]
    # The gradient of the layer in front is what shows this layer's input gradient.
    front = {"type": "dense", "units": shape[0]}
    if len(shape) == 3:
        front = {"type": "conv", "filters": shape[0], "kernel": 1}
    rig = Rig(device, [front | {"name": "front"}, layer], shape, "mse")
    check(rig, 5)
    check(rig, 1)


def test_every_layer_type_has_a_case():
    cases = [*test_layers.CASES.values(), *(case for case, _ in test_layers.LOSSES.values())]
    layers = [*(layer for _, layer in CASES.values()), *(layer for layer, _, _ in cases)]
    assert {layer["type"] for layer in layers} | test_layers.OTHERWISE_TESTED == set(LAYERS)


@pytest.mark.parametrize(
    ("layers", "shape"), [(LENET, (28, 28)), (RESIDUAL, (3, 10, 10))], ids=["lenet", "residual"]
)
def test_whole_net_as_the_batch_size_changes(device, layers, shape):
    rig = Rig(device, layers, shape)
    for n in (3, 21, 1):
        check(rig, n)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "within"), [("fp32", 1e-5), ("tf32", 2e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize("net", ["lenet", "residual", "alexnet"])
def test_each_precision_stays_within_its_rounding(gpu, net, precision, within):
    layers, shape = {
        "lenet": (LENET, (28, 28)),
        "residual": (RESIDUAL, (3, 10, 10)),
        "alexnet": (ALEXNET, (3, 67, 67)),
    }[net]
    rig = Rig(gpu, layers, shape, precision=precision)
    check(rig, 16, within)
    if precision != "fp32":
        exact = Rig(gpu, layers, shape)
        batch = rig.batch(16)
        assert not np.array_equal(
            *(own.net.predict(own.params, batch)[rig.graph.outputs[0]] for own in (rig, exact))
        )


@pytest.mark.gpu
@pytest.mark.parametrize("way", range(5))
def test_every_way_to_run_a_convolution(gpu, way, monkeypatch, tmp_path):
    from pscluster.worker.engine.cuda import convolution
    from pscluster.worker.engine.devices import open_device

    wanted, used = convolution.WAYS[way], []

    def first(search):
        plain = search._plain()
        used.append(next(search._candidates(wanted), plain)[0])
        return used[-1]

    monkeypatch.setenv("PSCLUSTER_CACHE", str(tmp_path))
    monkeypatch.setattr(convolution._Search, "fastest", first)
    device = open_device("cuda:0", 1)
    layers = [
        {"type": "conv", "filters": 32, "kernel": 1},
        {"type": "conv", "filters": 64, "kernel": 3, "padding": 1, "groups": 2},
        {"type": "relu"},
    ]
    with device.tuning():
        check(Rig(device, layers, (16, 9, 8), "mse", "tf32", offset=0), 4, 2e-3)
    gpu.activate()
    assert wanted in {choice.way for choice in used}


def test_many_classes_from_a_global_pool(device):
    layers = [{"type": "conv", "filters": 1000, "kernel": 1}, {"type": "pool", "mode": "avg", "global": True}]
    check(Rig(device, layers, (3, 2, 2)), 4)


def test_layers_before_the_first_parameter(device):
    layers = [{"type": "dropout"}, {"type": "pool", "kernel": 2}, {"type": "dense", "units": 3}]
    check(Rig(device, layers, IMAGE), 4)


def test_a_tie_in_max_pooling_goes_to_the_first_pixel(device):
    # A zero weight makes every pixel tie, and its gradient shows which of them were chosen.
    layers = [
        {"type": "conv", "filters": 2, "kernel": 1, "init": 0},
        {"type": "pool", "kernel": 3, "stride": 2},
    ]
    check(Rig(device, layers, IMAGE, "mse"), 2)


@pytest.mark.parametrize("last", [[], [{"type": "sigmoid"}]], ids=["softmax", "sigmoid"])
def test_huge_activations_stay_finite(device, last):
    layers = [{"type": "dense", "units": 4, "init": {"type": "gaussian", "std": 1e4}}, *last]
    check(Rig(device, layers, VECTOR), 6)
