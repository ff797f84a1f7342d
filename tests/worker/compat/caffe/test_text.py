"""Spellings, states and refusals of solvers and nets."""

import re
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from pscluster.common.errors import InputError
from pscluster.common.stored.runfolder import RunFolder
from pscluster.psserver.monitor import history
from pscluster.worker.compat.log_format import LogFormat
from pscluster.worker.compat.open import format_of, open_job, open_model
from pscluster.worker.engine.execute.figures import totals_of
from pscluster.worker.engine.graph.build import build_graph
from pscluster.worker.proto import text
from pscluster.worker.proto.schema import CAFFE
from tests.worker.compat.caffe.rig import SOLVER, conv, dense, inputs, layer, values_of, write

DATA = layer("d", "Data", "", 'data_param { source: "db" batch_size: 4 backend: LMDB }', "data label")
LOSS = layer("loss", "SoftmaxWithLoss", "ip label")
NET = DATA + dense("ip", "data", 3) + LOSS
IMAGE = inputs(data=(4, 2, 6, 6))


def refusal(net, solver=SOLVER, opener=open_job):
    with pytest.raises(InputError) as caught:
        opener(write(net, solver))
    return str(caught.value)


def model_of(net, *overrides, **options):
    Path("net.prototxt").write_text(net)
    return open_model("net.prototxt", overrides, **options)


def test_every_fault_of_both_files_comes_in_one_message():
    net = (
        DATA
        + layer("py", "Python", "data", 'python_param { module: "os" layer: "system" }')
        + conv("c", "py", 4, "kernel_size: 3\nkernal_h: 3")
        + layer("bn", "BatchNorm", "c", "batch_norm_param { scale_bias: true }")
        + layer("act", "Relu", "bn")
        + layer(
            "only_deployed", "DetectionOutput", "act", 'include { stage: "deploy" } detection_output_param {}'
        )
        + dense("ip", "akt", 3)
        + LOSS
    )
    lines = refusal(net, SOLVER + '\neval_type: "detection"\ntype: "Lbfgs"\ndisplay: 1.5').split("\n")
    expected = [
        "8 things cannot be run",
        "net.prototxt:2: layer py: the type 'Python' is not supported",
        "net.prototxt:4: `kernal_h` is not a supported field; did you mean `kernel_h`?",
        "net.prototxt:5: layer bn: `scale_bias` is of NVIDIA's Caffe",
        "net.prototxt:6: layer act: the type 'Relu' is not supported; did you mean 'ReLU'?",
        "net.prototxt:8: layer ip: no earlier layer of the TRAIN net has the top 'akt'",
        "solver.prototxt:2: `eval_type` is not a supported field; remove it",
        "solver.prototxt:3: there is no solver type 'Lbfgs'",
        "solver.prototxt:4: `display` must be a whole number",
    ]
    assert [line.strip()[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (layer("c", "Concat", "data data", "concat_param { axis: 0 }"), "axis 0 is the batch"),
        (layer("r", "Reshape", "data", "reshape_param { shape { dim: [8, -1] } }"), "the batch must stay"),
        (layer("r", "Reshape", "data", "reshape_param { shape { dim: [-1, 36] } }"), "cannot make"),
        (layer("p", "Pooling", "data", "pooling_param { kernel_size: 1 stride: 2 }"), "beyond the image"),
        (layer("p", "Pooling", "data"), "kernel_size is required"),
        (conv("c", "data", 3, "kernel_size: [1, 1, 1]"), "only two are supported"),
        (conv("c", "data", 3, "kernel_size: 1 group: 2"), "groups must divide"),
        (conv("c", "data", 3, 'kernel_size: 1 bias_filler { type: "gabor" }'), "no filler 'gabor'"),
        (layer("a", "ArgMax", "data", "argmax_param { top_k: 5 }"), "predict --top"),
        (layer("l", "Log", "data", "log_param { base: 1 }"), "base must be above 0"),
        (layer("s", "Scale", "data data"), "set `axis: 0`"),
        (layer("d", "Dropout", "data", "phase: TRAIN"), "random in a test"),
        (layer("a", "TanH", "data") + layer("b", "TanH", "data", tops="a"), "has the top a too"),
        (layer("a", "TanH", "data data"), "takes 1 bottom, not 2"),
        (layer("a", "TanH", "data", tops="x y"), "has 1 top here, not 2"),
        (layer("a", "TanH", "data", "include { phase: TEST } exclude { phase: TRAIN }"), "both `include`"),
        (layer("a", "TanH", "data", "exclude { phse: TEST }"), "did you mean `phase`"),
        (layer("a", "TanH", "data", 'type: "ReLU"'), "given twice"),
        (dense("a", "data", 2) + dense("a", "data", 2).replace('top: "a"', 'top: "b"'), "this one is taken"),
        (
            dense("a", "data", 2, 'param { name: "w" }') + dense("b", "a", 72, 'param { name: "w" }'),
            "PERMISSIVE",
        ),
        (
            "".join(dense(n, "data", 2, f'param {{ name: "w" lr_mult: {ord(n)} }}') for n in "ab"),
            "other multipliers",
        ),
        (layer("c", "DepthwiseConvolution", "data"), "both `group` and `num_output`"),
        (layer("ip", "InnerProduct", "data"), "needs a num_output"),
        (
            layer("f", "Flatten", "data", "flatten_param { axis: 2 }") + conv("c", "f", 2, "kernel_size: 3"),
            "a Reshape to [0, 2, 1, 36]",
        ),
        ("// note", "a comment begins with #"),
        ('layers { layer { name: "old" type: "conv" } }', "before V1"),
    ],
)
def test_a_layer_that_cannot_be_run_is_refused_at_its_line(layers, message):
    with pytest.raises(InputError, match=rf"net\.prototxt:[23]: .*{re.escape(message)}"):
        model_of(IMAGE + layers)


@pytest.mark.parametrize(
    ("net", "solver", "message"),
    [
        (NET, SOLVER + ' type: "AdaGrad" momentum: 0.9', "AdaGrad has no momentum"),
        (NET, SOLVER.replace("fixed", "step"), "needs a stepsize"),
        (NET, SOLVER + ' train_net: "net.prototxt"', "exactly one of"),
        (NET, SOLVER + ' test_net: "net.prototxt"', "one test_iter for each"),
        (NET, SOLVER + " test_iter: 1 test_iter: 1 test_state {}", "one test_state for each"),
        (NET, SOLVER + "\nmomentum: 1.5", "solver.prototxt:2: optimizer.momentum"),
        (NET.replace("backend: LMDB", ""), SOLVER, "LevelDB"),
        (inputs(data=(4, 5), label=(4,)) + dense("ip", "data", 3) + LOSS, SOLVER, "nothing fills the input"),
        (
            NET[:-2] + "loss_param { ignore_label: 0 } }",
            SOLVER + " iter_size: 2",
            "move iter_size into batch",
        ),
        (
            DATA
            + dense("ip", "data", 3)
            + layer("next", "Power", "label", "power_param { shift: 1 }")
            + layer("loss", "SoftmaxWithLoss", "ip next", "loss_param { ignore_label: 0 }"),
            SOLVER,
            "next is computed; set `normalization: FULL`",
        ),
        (NET[:-2], SOLVER, "net.prototxt:3: the block that begins here has no `}`"),
        (NET.replace('"ip"', "“ip”"), SOLVER, "net.prototxt:2: expected a value"),
        ("layer {" + " a {" * 40, SOLVER, "nested more than 32"),
        ("#" * text.MAX_BYTES + NET, SOLVER, "larger than 4 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_job_that_cannot_be_trained(net, solver, message):
    assert message in refusal(net, solver)


def test_a_net_is_no_job():
    Path("net.prototxt").write_text(NET)
    with pytest.raises(InputError, match="training needs a solver"):
        open_job("net.prototxt")


def test_a_fault_that_only_the_data_shows_names_the_nets_line():
    job = open_job(write(DATA + conv("c", "data", 2, "kernel_size: 9") + dense("ip", "c", 3) + LOSS))
    with pytest.raises(InputError, match=r"net\.prototxt:2: .*does not fit"), job.located():
        build_graph(job.spec.model, (1, 4, 4))


@pytest.mark.parametrize("name", ["net.prototxt", "net.txt"])
def test_a_net_in_another_encoding_is_refused_by_its_line(name):
    Path(name).write_bytes(f"\n# 卷积层\n{NET}".encode("gbk"))
    with pytest.raises(InputError, match=f"{name} is not valid UTF-8 text in line 2; save it again"):
        open_model(name)


def test_other_spellings_and_the_binary_form_give_the_same_job():
    expected = open_job(write(NET)).spec
    plain = re.sub(r"(\w) \{([^{}]*)\}", r"\1: <\2>;", NET).replace('"', "'")
    Path("net.prototxt").write_bytes(plain.replace("\n", " # {\r\n\t").encode("utf-16"))
    Path("solver").write_text("﻿" + SOLVER.replace("0.1", ".1e0f,").replace(": ", " :"))
    assert open_job("solver").spec == expected
    message = text_format.Parse(SOLVER, CAFFE.Solver())
    Path("net.prototxt").write_bytes(text_format.Parse(NET, CAFFE.Net()).SerializeToString())
    Path("solver").write_bytes(message.SerializeToString())
    assert open_job("solver").spec == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (NET, "caffe"),
        (SOLVER, "caffe"),
        ("model:\n  layers: [{type: relu}]\n# net: x", "pscluster"),
        ('{"model": {"layers": []}}', "pscluster"),
        ('neuralnet { layer { name: "x" } }', "singa"),
    ],
    ids=range(5),
)
def test_a_file_is_known_by_its_content(content, expected):
    Path("file.txt").write_text(content)
    assert format_of(Path("file.txt")) == expected


@pytest.mark.parametrize(
    ("level", "stages", "expected"),
    [(None, [], "ade"), (2, [], "abde"), (3, ["x"], "ac"), (None, ["x", "y"], "ad")],
)
def test_levels_and_stages(level, stages, expected):
    rules = {
        "a": "",
        "b": "include { min_level: 1 max_level: 2 }",
        "c": 'include { stage: "x" not_stage: "y" }',
        "d": 'include { stage: ["x", "y"] } include { not_stage: "x" }',
        "e": 'exclude { stage: "x" }',
    }
    net = IMAGE + "".join(layer(name, "TanH", "data", rule) for name, rule in rules.items())
    assert "".join(model_of(net, level=level, stages=stages).graph().outputs) == expected


def test_a_sequence_input_keeps_its_axes_and_a_deploy_net_converts():
    model = model_of(
        inputs(words=(3, 5, 7)) + layer("p", "Softmax", "words") + dense("ip", "p", 2, inner="axis: 2")
    )
    assert model.graph().output_shape == (5, 2)
    Path("job.yaml").write_text(model.dump())
    assert open_model("job.yaml").spec.model == model.spec.model
    with pytest.raises(InputError, match="data: this key is required"):
        open_job("job.yaml")


def test_the_shape_of_absent_data_is_asked_for():
    with pytest.raises(InputError, match="--shape"):
        model_of(NET).graph()
    assert model_of(NET, shape=(2, 3, 5)).graph().tensors[0].shape == (3, 30)


def test_fillers():
    def drawn(filler, inner=""):
        block = f"inner_product_param {{ num_output: 200 {inner} weight_filler {{ {filler} }} }}"
        return values_of(model_of(inputs(data=(1, 50)) + layer("ip", "InnerProduct", "data", block)).graph())[
            "ip.weight"
        ]

    assert not drawn("").any() and (drawn("value: 2") == 2).all()
    assert (drawn('type: "uniform"').mean(), drawn('type: "gaussian"').std()) == pytest.approx(
        (0.5, 1), abs=0.03
    )
    assert (drawn('type: "gaussian" sparse: 20') != 0).mean() == pytest.approx(0.1, abs=0.01)
    assert drawn('type: "xavier" std: 9').max() == pytest.approx((3 / 50) ** 0.5, rel=0.01)
    assert drawn('type: "xavier"', "transpose: true").max() == pytest.approx((3 / 200) ** 0.5, rel=0.01)
    assert drawn('type: "msra" variance_norm: AVERAGE').std() == pytest.approx((2 / 125) ** 0.5, rel=0.03)
    np.testing.assert_allclose(drawn('type: "positive_unitball"').sum(axis=1), 1, rtol=1e-5)


def test_what_the_batch_and_the_device_mean():
    def opened(more, *overrides):
        return open_job(write(NET, f"{SOLVER} {more}"), overrides)

    assert opened("iter_size: 3").spec.train.batch == 12
    assert opened("iter_size: 3", "cluster.workers=2").spec.train.micro_batch == 4
    assert opened("", "cluster.workers=2").spec.train.batch == 8
    assert opened("", "cluster.workers=2", "train.batch=4").spec.train.batch == 4
    assert opened("", "cluster.workers=4", "sync.mode=async").spec.train.batch == 4
    assert (opened("device_id: 3").spec.cluster.gpus, opened("solver_mode: CPU").spec.cluster.gpus) == (
        [3],
        "none",
    )
    assert opened("device_id: 3", "cluster.workers=2").spec.cluster.gpus == "auto"
    assert opened("").without_gpu and not opened("solver_mode: CPU").without_gpu
    assert "solver.prototxt:1: gamma has no effect here" in opened("gamma: 0.1").notices


SEED_NET = (
    inputs(data=(4, 2, 6, 6), label=(4,))
    + conv("c", "data", 4, "kernel_size: 3 pad: 1", more='param { name: "w" }')
    + layer("bn", "BatchNorm", "c", tops="c")
    + layer("s", "Slice", "c", "slice_param { slice_point: 2 }", "x y")
    + layer("k", "Crop", "x data", "crop_param { axis: 1 offset: 0 }")
    + layer("p", "Pooling", "k", "pooling_param { kernel_size: 2 stride: 2 }")
    + layer("r", "Reshape", "p", "reshape_param { shape { dim: 0 dim: -1 } }")
    + dense("ip", "r", 3)
    + LOSS
)
WORDS = re.findall(r"\S+", SEED_NET)
ODD = [
    "0",
    "-1",
    "7",
    "2147483647",
    '""',
    '"label"',
    '"loss"',
    '"Accuracy"',
    '"Split"',
    '"Input"',
    '"Scale"',
    "}",
]


PLACES = [index + 1 for index, word in enumerate(WORDS) if word[-1] == ":"]


@pytest.mark.parametrize("examples", [40, pytest.param(150, marks=pytest.mark.slow)])
def test_a_changed_net_is_run_or_refused_and_never_crashes(tmp_path, examples):
    path = tmp_path / "changed.prototxt"

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(st.sampled_from(PLACES), st.sampled_from(ODD)), max_size=3))
    def check(changes):
        path.write_text(" ".join(dict(changes).get(index, word) for index, word in enumerate(WORDS)))
        try:
            model = open_model(str(path))
            assert model.graph().outputs and model.tops("test", None)[-1].total > 0
        except InputError as error:
            assert changes and str(path) in str(error)

    check()


def test_a_leveldb_can_be_replaced_by_an_override():
    job = open_job(write(NET.replace("backend: LMDB", "")), ["data.train.path=/new_lmdb"])
    assert (job.spec.data.train.format, job.spec.data.train.path) == ("lmdb", "/new_lmdb")


def test_the_log_tells_each_top_from_the_figure_of_its_name(tmp_path):
    net = (
        inputs(data=(4, 5), label=(4,))
        + dense("ip", "data", 6)
        + layer("top5", "Accuracy", "ip label", "accuracy_param { top_k: 5 }", "accuracy")
        + layer("top1", "Accuracy", "ip label")
        + layer("loss", "SoftmaxWithLoss", "ip label", "loss_weight: 0.5")
    )
    model = open_model(write(net, SOLVER + " test_iter: 1 test_compute_loss: true"))
    graph = model.graph()
    totals = totals_of(graph.phases["test"].scores, [(3, 4), (1, 4), (8, 4)], 4)
    event = {"kind": "test", "step": 2, **history.tested_metrics(totals)}
    assert LogFormat(model.spec, graph, 4, RunFolder(tmp_path)).lines(event) == [
        "Iteration 2, Testing net (#0)",
        "Test loss: 1",
        "    Test net output #0: accuracy = 0.75",
        "    Test net output #1: loss = 2 (* 0.5 = 1 loss)",
        "    Test net output #2: top1 = 0.25",
    ]


def test_stepvalues_act_in_the_files_order():
    solver = SOLVER.replace("fixed", "multistep") + " gamma: 0.5 stepvalue: [2, 2]\nstepvalue: [9, 5]"
    job = open_job(write(NET, solver))
    assert list(job.spec.optimizer.schedule.milestones) == [2, 3, 9, 10]
    assert job.notices[1].startswith("solver.prototxt:2: stepvalue 5 is not above")


def test_a_solver_that_a_script_drove_needs_its_number_of_steps():
    assert "there is no max_iter" in refusal(NET, SOLVER.replace("max_iter: 4", ""))
    assert open_job("solver.prototxt", ["train.steps=7"]).spec.train.steps == 7
    assert open_model("solver.prototxt").spec.model


def test_a_snapshot_prefix_from_windows():
    job = open_job(write(NET, SOLVER + r' snapshot_prefix: "D:\\nets\\small"'))
    assert job.spec.checkpoint.export.prefix == "small"


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (layer("voc", "Python", tops="data label") + layer("c", "Crop", "label data"), "in its place"),
        (NET.replace("data_param", 'include { stage: "fit" } data_param'), "among the stages fit"),
        (NET.replace("num_output: 3", "num_output: 3.0"), "must be a whole number"),
    ],
    ids=range(3),
)
def test_what_follows_from_a_fault_is_not_listed(net, message):
    (line,) = refusal(net).splitlines()
    assert message in line


def test_each_classs_accuracy_is_counted_and_not_reported():
    head = inputs(data=(4, 5), label=(4,)) + dense("ip", "data", 3)
    model = model_of(head + layer("a", "Accuracy", "ip label", tops="all each"))
    assert model.tops("test", None)[-1].shapes == [(), (3,)]
    assert model.notices == ["net.prototxt:3: each, each class's accuracy, is not reported"]
    assert len(model.graph().phases["test"].scores) == 1


def test_an_eltwise_in_place_gets_a_notice():
    net = IMAGE + layer("a", "TanH", "data") + layer("sum", "Eltwise", "a data", tops="a")
    assert "Caffe miscomputes" in model_of(net).notices[0]
