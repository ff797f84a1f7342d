"""Tensors, initial values, and what a mistaken model is told."""

import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from pscluster.common.errors import InputError
from pscluster.common.spec.model import ModelSpec
from pscluster.worker.data.samples.form import Input
from pscluster.worker.engine.graph.build import build_graph
from tests.worker.engine.rig import LENET

HEAD = {"type": "dense", "name": "head", "units": 10}
LABELLED = {"train": {"data": Input((3, 8, 8)), "label": Input((1,), integer=True)}}


def build(layers, shape=(3, 8, 8), **keys):
    return build_graph(ModelSpec(layers=layers, **keys), shape)


def values(graph, seed=1):
    return dict(zip((tensor.name for tensor in graph.tensors), graph.initial_values(seed), strict=True))


def dense(**keys):
    return {"type": "dense", "units": 4} | keys


def conv(**keys):
    return {"type": "conv", "filters": 4, "kernel": 3} | keys


def test_lenet_has_its_known_size():
    graph = build(LENET, (28, 28))
    assert sum(tensor.size for tensor in graph.tensors) == 431_080
    assert (graph.output_shape, graph.classes) == ((10,), 10)
    assert build(LENET, (28, 28), loss="mse").classes is None


def test_multipliers_and_kinds():
    graph = build(
        [dense(lr_mult=[1, 2], decay_mult=0.5), {"type": "batch_norm", "name": "bn", "decay_mult": 0}]
    )
    assert [(t.name, t.kind, t.lr_mult, t.decay_mult) for t in graph.tensors] == [
        ("dense1.weight", "param", 1, 0.5),
        ("dense1.bias", "param", 2, 0.5),
        ("bn.weight", "param", 1, 0),
        ("bn.bias", "param", 1, 0),
        ("bn.running_mean", "buffer", 1, 1),
        ("bn.running_var", "buffer", 1, 1),
    ]
    assert [value[0] for value in list(graph.initial_values(1))[1:]] == [0, 1, 0, 0, 1]


def test_unnamed_layers_count_within_their_type_and_yield_to_given_names():
    graph = build([dense(), {"type": "relu"}, dense(name="dense1"), dense(), dense(name="block.0/fc")])
    names = [node.layer.name for node in graph.phases["train"].nodes]
    assert names == ["dense1_", "relu1", "dense1", "dense3", "block.0/fc", "loss", "accuracy"]


def test_initial_values_depend_on_the_seed_and_the_name_only():
    alone = values(build([HEAD], (10,)))["head.weight"]
    deeper = values(build([dense(units=10), HEAD], (10,)))
    assert np.array_equal(alone, deeper["head.weight"])
    assert not np.array_equal(alone, deeper["dense1.weight"])
    assert not np.array_equal(alone, values(build([HEAD], (10,)), seed=2)["head.weight"])


@pytest.mark.parametrize(
    ("keys", "mean", "std"),
    [
        ({}, 0, math.sqrt(1 / 50)),
        ({"init": "he"}, 0, math.sqrt(2 / 50)),
        ({"init": "pytorch"}, 0, math.sqrt(1 / 150)),
        ({"init": "gaussian"}, 0, 0.01),
        ({"init": {"type": "gaussian", "mean": 1, "std": 0.2}}, 1, 0.2),
        ({"init": {"type": "uniform", "min": 1, "max": 2}}, 1.5, math.sqrt(1 / 12)),
        ({"init": 0.25}, 0.25, 0),
        ({"init": {"type": "xavier", "fan": "out"}}, 0, math.sqrt(1 / 25_000)),
        ({"init": {"type": "he", "fan": "average"}}, 0, math.sqrt(2 / 12_525)),
        ({"init": {"type": "gaussian", "std": 2, "fan": "in"}}, 0, 2 / math.sqrt(50)),
        ({"init": {"type": "uniform", "min": -1, "max": 1, "fan": "sum"}}, 0, math.sqrt(1 / 3 / 1050)),
        ({"init": {"type": "gaussian", "std": 1, "sparse": 250}}, 0, 0.5),
        ({"init": "positive_unitball"}, 1 / 50, math.sqrt(1 / 3) / 50),
    ],
)
def test_initial_distributions(keys, mean, std):
    graph = build([conv(filters=1000, kernel=5, groups=2, bias_init=0.5, **keys)], (4, 5, 5))
    weight, bias = graph.initial_values(1)
    assert weight.dtype == bias.dtype == np.float32
    assert weight.mean() == pytest.approx(mean, abs=0.02 * std)
    assert weight.std() == pytest.approx(std, rel=0.02)
    assert (bias == 0.5).all()


def test_a_bilinear_deconv_starts_with_the_weights_of_linear_interpolation():
    layer = {"type": "deconv", "filters": 3, "groups": 3, "kernel": 4, "stride": 2, "init": "bilinear"}
    weight = values(build([layer], loss="mse"))["deconv1.weight"]
    np.testing.assert_allclose(weight[2, 0], np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2))


def test_a_tensor_that_must_be_loaded_is_asked_for():
    with pytest.raises(InputError, match=r"no file of weights has head\.weight"):
        build([HEAD | {"init": "loaded"}]).check_weights()


def test_what_training_does_not_reach_is_frozen_and_a_tied_tensor_has_every_name():
    layers = [
        dense(name="below", units=10),
        {"type": "stop_gradient"},
        HEAD,
        dense(name="again", units=10, params=[{"name": "head.weight"}]),
        {"type": "batch_norm", "phase": "test", "affine": False},
    ]
    found = {t.name: (t.kind, t.lr_mult, t.aliases) for t in build(layers).tensors}
    assert found == {
        **dict.fromkeys(["below.weight", "below.bias"], ("param", 0, ())),
        "head.weight": ("param", 1, ("again.weight",)),
        **dict.fromkeys(["head.bias", "again.bias"], ("param", 1, ())),
        **dict.fromkeys(["batch_norm1.running_mean", "batch_norm1.running_var"], ("param", 0, ())),
    }


def join(kind, *inputs):
    return {"type": kind, "inputs": list(inputs)}


BAD_LAYERS = [
    ([{"units": 3}], (0,), "needs a `type`"),
    ([{"type": "dens"}], (0, "type"), "did you mean 'dense'"),
    ([{"type": "batchnorm"}], (0, "type"), "did you mean 'batch_norm'"),
    ([{"type": ["dense"] * 9}], (0, "type"), "unknown layer type"),
    ([{"type": "dense", "unit": 3}], (0, "unit"), "did you mean 'units'"),
    ([{"type": "dense"}], (0, "units"), "required"),
    ([dense(units=True)], (0, "units"), "whole number, not true"),
    ([dense(units="many")], (0, "units"), "whole number, not 'many'"),
    ([dense(units=2.5)], (0, "units"), "whole number, not 2.5"),
    ([dense(units=0)], (0, "units"), "at least 1"),
    ([dense(units=10**12)], (0, "units"), "at most 16777216"),
    ([dense(units=2**24)], (0,), "dense1.weight would be [16777216, 192], which is over the limit"),
    ([conv(padding=4096, filters=64)], (0,), "output from conv1 would be [64, 8198, 8198]"),
    ([dense(lr_mult=-1)], (0, "lr_mult"), "at least 0"),
    ([dense(lr_mult=[1, 2, 3])], (0, "lr_mult"), "at most 2 items"),
    ([dense(decay_mult=[1, True])], (0, "decay_mult", 1), "not true"),
    ([dense(bias=False, lr_mult=[1, 2])], (0, "lr_mult"), "give one number"),
    ([dense(bias=False, bias_init=1)], (0, "bias_init"), "no effect with `bias: false`"),
    ([dense(init="xaver")], (0, "init"), "did you mean 'xavier'"),
    ([dense(init=True)], (0, "init"), "not true"),
    ([dense(init={"type": "gaussian", "sdt": 1})], (0, "init", "sdt"), "did you mean 'std'"),
    ([dense(init={"type": "he", "std": 1})], (0, "init", "std"), "no effect on he"),
    ([dense(init={"type": "uniform", "min": 1})], (0, "init"), "min (1.0) is above max"),
    ([dense(name="a"), dense(name="a")], (1, "name"), "name of an earlier layer"),
    ([dense(name="data")], (0, "name"), "name of the net's input"),
    ([dense(name="my\nlayer")], (0, "name"), "may hold only printable"),
    ([dense(name="")], (0, "name"), "must not be empty"),
    ([dense(name="stem"), dense(inputs=["stme"])], (1, "inputs", 0), "did you mean 'stem'"),
    ([dense(inputs="head")], (0, "inputs"), "only layers listed before it"),
    ([dense(inputs=[])], (0, "inputs"), "must not be empty"),
    ([dense(inputs=["data", "data"])], (0, "inputs"), "reads one layer"),
    ([{"type": "add"}], (0, "inputs"), "two or more layers"),
    ([dense(), dense(inputs="data")], (0,), "nothing reads the output of dense1"),
    ([conv(), join("add", "data", "conv1")], (1, "inputs", 1), "[3, 8, 8] and [4, 6, 6]; give both"),
    ([conv(), join("concat", "data", "conv1")], (1, "inputs", 1), "[3, 8, 8] and [4, 6, 6]; the inputs"),
    ([dense(), join("concat", "dense1", "data")], (1, "inputs", 1), "[4] and [3, 8, 8]"),
    ([dense(), conv()], (1,), "needs an image"),
    ([dense(), {"type": "lrn"}], (1,), "needs an image"),
    ([conv(kernel=[3, 9])], (0, "kernel"), "[3, 9] of conv1 does not fit its input [3, 8, 8]"),
    ([conv(kernel=[3])], (0, "kernel"), "at least 2 items"),
    ([conv(kernel=[3, 0])], (0, "kernel", 1), "at least 1"),
    ([conv(stride=0)], (0, "stride"), "at least 1"),
    ([conv(padding=-1)], (0, "padding"), "at least 0"),
    ([conv(groups=2)], (0, "groups"), "must divide both the 3 input channels and the 4 filters"),
    ([{"type": "pool"}], (0, "kernel"), "required, unless `global: true`"),
    ([{"type": "pool", "global": True, "stride": 2}], (0, "stride"), "no effect with `global: true`"),
    ([{"type": "pool", "globl": True}], (0, "globl"), "did you mean 'global'"),
    ([{"type": "pool", "kernel": 2, "mode": "min"}], (0, "mode"), "'max', 'avg' or 'average'"),
    ([{"type": "pool", "kernel": 2, "padding": 2}], (0, "padding"), "less than the kernel"),
    ([{"type": "pool", "kernel": 9}], (0, "kernel"), "does not fit"),
    ([{"type": "dropout", "rate": 1}], (0, "rate"), "less than 1"),
    ([{"type": "lrn", "alpha": math.nan}], (0, "alpha"), "finite"),
    ([{"type": "relu", "lr_mult": 2}], (0, "lr_mult"), "unknown key"),
    ([{"type": "relu", "params": [{}]}], (0, "params"), "which are: none"),
    ([dense(phase="tset")], (0, "phase"), "did you mean 'test'"),
    ([dense(init="bilinear")], (0,), "is for a convolution's filters"),
    ([dense(params=[{"name": "head.weight"}])], (1,), "needs head.weight as [10, 4], and it is [4, 192]"),
    ([dense(axis=0)], (0, "axis"), "axis 0 is the batch"),
    ([dense(), {"type": "mse"}, dense(inputs="mse1")], (2, "inputs"), "which no layer can read"),
    ([{"type": "reshape", "shape": [5, -1]}], (0, "shape"), "cannot make [5, -1] of [3, 8, 8]"),
    ([{"type": "slice", "part": 0, "parts": 2}], (0, "parts"), "2 equal parts cannot be cut from the 3"),
    ([{"type": "slice", "start": 3}], (0,), "must take some of the 3 values"),
    ([{"type": "gru", "units": 2}], (0,), "needs a sequence"),
    ([{"type": "embedding", "vocabulary": 2, "units": 2}], (0,), "needs a vector of whole numbers"),
    ([dense(), {"type": "accuracy", "top_k": 5}], (1, "top_k"), "at most the number of classes, 4"),
    (
        [{"type": "add", "inputs": ["data", "data"], "coefficients": [1]}],
        (0, "coefficients"),
        "each of the 2",
    ),
    (
        [dense(), {"type": "scale", "inputs": ["data", "dense1"]}],
        (1, "axis"),
        "does not have [4] from axis 1",
    ),
]


@pytest.mark.parametrize(("layers", "place", "message"), BAD_LAYERS)
def test_a_bad_layer_is_named_and_explained(layers, place, message):
    with pytest.raises(InputError) as caught:
        build([*layers, HEAD])
    assert message in str(caught.value)
    assert caught.value.key == ("model", "layers", *place)


@pytest.mark.parametrize(
    ("layers", "keys", "key", "message"),
    [
        ([HEAD], {"loss": "cross_entropy"}, ("model", "loss"), "did you mean 'softmax_cross_entropy'"),
        ([conv()], {"shape": LABELLED}, ("model", "loss"), "gives [4, 6, 6]; end with a dense layer"),
        ([HEAD], {"shape": LABELLED, "loss": "mse"}, ("model", "loss"), "give the last layer `units: 1`"),
        ([HEAD], {"shape": {"train": {"data": Input((3,))}}}, ("model", "loss"), "the data has none"),
        ([HEAD], {"shape": None}, ("model", "inputs"), "needs the shape of a sample"),
        ([HEAD], {"shape": LABELLED, "inputs": [4]}, ("model", "inputs", "data"), "samples are [3, 8, 8]"),
        ([HEAD], {"outputs": "haed"}, ("model", "outputs", 0), "did you mean 'head'"),
        ([HEAD], {"loss": "none"}, ("model", "loss"), "no loss to train on"),
        ([HEAD, {"type": "mse"}], {"loss": "mse"}, ("model", "loss"), "mse1 is a loss already"),
        ([HEAD | {"lr_mult": 0}], {}, ("model", "layers"), "no layer has anything to learn"),
        ([dense(units=1)], {}, ("model", "loss"), "`loss: mse` for regression"),
        ([{"type": "relu"}], {}, ("model", "layers"), "no layer has anything to learn"),
        ([HEAD], {"shape": (0,)}, ("data",), "the shape [0]"),
        ([HEAD], {"shape": ()}, ("data",), "the shape []"),
    ],
)
def test_a_bad_model_is_explained(layers, keys, key, message):
    with pytest.raises(InputError) as caught:
        build(layers, **keys).check_trainable()
    assert message in str(caught.value)
    assert caught.value.key == key


def test_saved_tensors_replace_seeded_ones_and_the_rest_stay(tmp_path):
    layers, path = [{"type": "batch_norm", "name": "bn"}, HEAD], tmp_path / "w.safetensors"
    saved = {"head.bias": np.arange(10, dtype=np.float16), "bn.running_var": np.full(3, 2.0)}
    save_file(saved | {"bn.num_batches_tracked": np.array(7)}, path)
    loaded = values(build(layers, weights=str(path)))
    np.testing.assert_equal(loaded, values(build(layers)) | saved)
    assert all(value.dtype == np.float32 for value in loaded.values())


GOOD = {"head.bias": np.zeros(10, np.float32)}


@pytest.mark.parametrize(
    ("tensors", "damage", "message"),
    [
        (GOOD, lambda path: path.unlink(), "there is no file"),
        (GOOD, lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (GOOD, lambda path: path.write_bytes(b""), "truncated"),
        (GOOD, lambda path: path.write_text("this is some other file"), "not a safetensors file"),
        ({}, None, "holds no tensors"),
        ({"haed.bias": np.zeros(10, np.float32)}, None, "'haed.bias' that the model does not; did you mean"),
        ({"head.bias": np.zeros(9, np.float32)}, None, r"head.bias is \[9\] in .* but \[10\] in the model"),
        ({"head.bias": np.zeros(10, np.int32)}, None, "head.bias is I32"),
    ],
)
def test_bad_weights_are_refused(tmp_path, tensors, damage, message):
    path = tmp_path / "w.safetensors"
    save_file(tensors, path)
    if damage:
        damage(path)
    with pytest.raises(InputError, match=message) as caught:
        build([HEAD], weights=str(path)).check_weights()
    assert caught.value.key == ("model", "weights")
