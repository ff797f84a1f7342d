"""What each part of a job.conf becomes, and what is refused."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.learning_rate import learning_rate
from pscluster.deploy.placement.devices import Devices, Gpu
from pscluster.deploy.placement.one_host import on_this_host
from pscluster.worker.compat.open import open_job, open_model
from pscluster.worker.proto.singa import checkpoint_parts, read_checkpoint
from tests.worker.compat.singa.rig import (
    Training,
    classifier,
    conf,
    dense,
    layer,
    param,
    random_records,
    records,
)

DOWNPOUR = (
    "cluster { nworker_groups: 2 nworkers_per_group: 2 nservers_per_group: 2 server_worker_separate: true }"
)
HOGWILD = "cluster { nworker_groups: 3 nserver_groups: 3 sync_freq: 2 }"


def placed(spec, gpus=0):
    devices = Devices("host", 8, 1 << 30, tuple(Gpu(index, "", 0, 0) for index in range(gpus)), None)
    deployment = on_this_host(spec.cluster, devices, needs_servers=spec.sync.needs_servers)
    return [slot.device for slot in deployment.of("worker")], len(deployment.of("server")), deployment.notices


@pytest.mark.parametrize(
    ("top", "mode", "workers", "servers", "steps", "batch"),
    [
        ("", "sync", 1, 0, 4, 12),
        ("cluster { server_worker_separate: true }", "sync", 1, 1, 4, 12),
        (
            "cluster { nworkers_per_group: 3 nservers_per_group: 2 server_worker_separate: true }",
            "sync",
            3,
            2,
            4,
            12,
        ),
        ("cluster { nworkers_per_group: 3 nservers_per_group: 3 }", "sync", 3, 3, 4, 12),
        ("cluster { nworkers_per_group: 5 }", "sync", 5, 1, 4, 10),
        (DOWNPOUR, "async", 4, 2, 8, 12),
        ("cluster { nworker_groups: 3 nworkers_per_procs: 3 share_memory: true }", "async", 3, 1, 12, 12),
        (HOGWILD, "local", 3, 3, 4, 36),
    ],
)
def test_a_cluster_becomes_a_mode(top, mode, workers, servers, steps, batch):
    spec = open_job(conf(top=top)).spec
    assert (spec.sync.mode, spec.train.steps, spec.train.batch) == (mode, steps, batch)
    assert placed(spec, gpus=1)[:2] == (["cpu"] * workers, servers)


def test_hogwild_adds_the_changes_and_downpour_damps_nothing():
    hogwild, downpour = (open_job(conf(top=top)).spec.sync for top in (HOGWILD, DOWNPOUR))
    assert (hogwild.period, hogwild.outer_step(3).options) == (2, (3, 0, 1, 0))
    assert (downpour.group_size, downpour.scale_rate) == (2, False)


@pytest.mark.parametrize("spelling", ["nworkers_per_procs", "nworkers_per_process"])
@pytest.mark.parametrize(
    ("gpus", "workers", "each", "present", "expected"),
    [
        ([0, 2], 2, 2, 3, ["cuda:0", "cuda:2"]),
        ([1], 3, 3, 2, ["cuda:1", "cpu", "cpu"]),
        ([0], 2, 1, 2, ["cuda:0", "cuda:0"]),
        ([0], 4, 2, 1, ["cuda:0", "cuda:0", "cpu", "cpu"]),
        ([0, 1], 1, 1, 2, ["cuda:0"]),
        ([0, 2], 2, 2, 1, ["cuda:0", "cuda:0"]),
        ([0, 2], 3, 3, 0, ["cpu"] * 3),
    ],
)
def test_gpus_go_to_each_processs_first_workers(spelling, gpus, workers, each, present, expected):
    top = f"gpu: {gpus} cluster {{ nworkers_per_group: {workers} {spelling}: {each} }}"
    devices, _, notices = placed(open_job(conf(top=top)).spec, present)
    assert (devices, bool(notices)) == (expected, max(gpus) >= present)


def test_a_batchsize_for_each_worker_is_summed():
    job = open_job(
        conf(classifier(records("batchsize: 9 batchsize: 2")), "cluster { nworkers_per_group: 2 }")
    )
    assert job.spec.train.batch == 11
    assert "job.conf:5: shares of the batch follow" in job.notices[0]


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        ("kFixed", lambda t: 0.01),
        ("kStep base_lr: 2 step_conf { gamma: 1.5 change_freq: 4 }", lambda t: 2 * 1.5 ** (t // 4)),
        (
            "kFixedStep fixedstep_conf { step: [2, 5, 7] step_lr: [3, 2, 1] }",
            lambda t: 3 - (t >= 5) - (t >= 7),
        ),
        ("kFixedStep fixedstep_conf { step: 4 step_lr: 3 }", lambda t: 3),
        ("kLinear base_lr: 2 linear_conf { change_freq: 4 final_lr: 1 }", lambda t: 2 - t / 4),
        ("kExponential exponential_conf { change_freq: 4 }", lambda t: 0.01 / 2 ** (t / 4)),
        ("kInverse inverse_conf { pow: 0.75 }", lambda t: 0.01 * (1 + t) ** -0.75),
        ("kInverse", lambda t: 0.01),
        ("kInverseT inverset_conf { final_lr: 5 }", lambda t: 0.01 / (1 + t / 5)),
    ],
)
def test_a_rate_follows_each_groups_steps(rate, expected, groups):
    updater = f"updater {{ type: kSGD learning_rate {{ type: {rate} }} }}"
    optimizer = open_job(conf(top=f"cluster {{ nworker_groups: {groups} }}", updater=updater)).spec.optimizer
    found = [learning_rate(optimizer, step * groups, 100) for step in range(12)]
    assert found == pytest.approx([expected(step) for step in range(12)], rel=1e-12)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("kAdaDelta adadelta_conf { rho: 0.5 }", {"type": "adadelta", "rho": 0.5}),
        ("kAdam adam_conf { beta2: 0.5 }", {"type": "adam", "betas": (0.9, 0.5)}),
        ("kAdamMax adammax_conf { beta1: 0.5 }", {"type": "adamax", "betas": (0.5, 0.999)}),
    ],
)
def test_the_later_updaters_do_not_clip(given, expected):
    updater = f"updater {{ type: {given} delta: 0.25 clip_high: 5 learning_rate {{ type: kFixed }} }}"
    job = open_job(conf(updater=updater))
    assert dict(job.spec.optimizer).items() >= {**expected, "eps": 0.25, "clip_value": None}.items()
    assert job.notices == ["job.conf: without effect, as in SINGA: `clip_high` (line 3)"]


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [
        ("kConstant", 1, 0),
        ("kGaussian value: -2 mean: 1 std: 3", -2, 6),
        ("kUniform value: 2 low: 0", 1, 2 / math.sqrt(12)),
        ("kGaussianSqrtFanIn mean: 5", 5 / 20, 1 / 20),
        ("kUniformSqrtFanIn", 0, 1 / 20),
        ("kUniformSqrtFanInOut value: 6", 0, 6 / math.sqrt(3 * 625)),
    ],
)
def test_fillers(init, mean, deviation):
    own = "innerproduct_conf { num_output: 225 }" + param("w", init=f"type: {init}") + param("b")
    layers = classifier(records("shape: 400"))
    layers[1] = layer("ip", "kInnerProduct", "data", more=own)
    values = next(open_model(conf(layers)).graph().initial_values(0))
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.02 * deviation)


def phased(word, own):
    phases = {"train": "kTrain", "val": "kVal", "test": "kTest"}
    return [
        records(
            f"batchsize: {size} shape: 6" + " std_value: 255" * (name == "train"),
            " ".join(f"{word}: {phase}" for other, phase in phases.items() if (other == name) == own),
            f"{name}.bin",
        )
        for size, name in enumerate(phases, 4)
    ]


@pytest.mark.parametrize("inputs", [phased("include", True), phased("exclude", False)])
def test_each_phase_has_its_own_input_also_once_converted(inputs):
    top = "test_steps: 2 test_freq: 3 validate_steps: 7 validate_freq: 1"
    job = open_job(conf([*inputs, *classifier()[1:]], top))
    found = {
        name: (Path(s.path).stem, s.std, s.samples, s.every) for name, s in job.spec.data.sources.items()
    }
    assert found == {
        "train": ("train", 255, None, None),
        "test": ("test", None, 12, 3),
        "val": ("val", None, 35, 1),
    }
    Path("job.yaml").write_text(job.dump())
    assert open_job("job.yaml").spec == job.spec


def test_a_random_skip_starts_elsewhere_and_wraps():
    pixels, _ = random_records("train.bin", 7, (6,))
    training = Training(conf(classifier(records("batchsize: 2 random_skip: 100"))))
    start = training.spec.data.train.start
    assert start % 7 and start <= 100
    np.testing.assert_array_equal(training.samples("train", range(7))["data"], np.roll(pixels, -start, 0))


def test_a_file_for_testing_alone_opens_as_a_model():
    conf(classifier(records(more="include: kTest")), "test_steps: 3", updater="")
    Path("job.conf").write_text(Path("job.conf").read_text().partition("\n")[2])
    assert open_model("job.conf").spec.data.test.samples == 36
    with pytest.raises(InputError, match="ps-model test"):
        open_job("job.conf")


def test_all_faults_come_in_one_message():
    layers = [
        records(),
        'layer { name: "mine" user_type: "kMine" srclayers: "data" [mine_conf] { size: 3 } }',
        layer("old", "kMnist", "data"),
        layer("lstm", "kLSTM", "mine"),
        dense("ip", "lstm", 3, "dropuot_conf { }"),
        layer("loss", "kSoftmaxLoss", "ip", "labels"),
    ]
    with pytest.raises(InputError) as error:
        open_job(
            conf(layers, "step: 7", updater='updater { user_type: "kMine" learning_rate { type: kStep } }')
        )
    expected = [
        (2, "`step`"),
        (3, "'kMine' is an updater"),
        (3, "`change_freq` is required"),
        (6, "[mine_conf]"),
        (6, "'kMine' is a layer"),
        (7, "old (kMnist)"),
        (8, "kLSTM"),
        (9, "did you mean `dropout_conf`"),
        (10, "'labels'"),
    ]
    lines = str(error.value).splitlines()[1:]
    assert len(lines) == len(expected), lines
    for line, (number, words) in zip(lines, expected, strict=True):
        assert line.startswith(f"  job.conf:{number}: ") and words in line


def with_middle(middle):
    return [records(), middle, layer("loss", "kSoftmaxLoss", "ip", "data")]


ONE = "innerproduct_conf { num_output: 3 }" + param("w")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"layers": with_middle(layer("ip", "kReLU", "ip"))}, ":6: ip depends on a circle"),
        ({"layers": with_middle(layer("ip", "kReLU"))}, ":6: ip (kReLU) needs 1 `srclayers`"),
        ({"layers": with_middle(layer("ip", "kInnerProduct", "data", more=ONE))}, "needs 2 `param`"),
        ({"layers": with_middle(layer("ip", "kInnerProduct", "data", more=ONE + param("w")))}, "'w' too"),
        ({"layers": with_middle(layer("ip", "kInnerProduct", "data", more=ONE + "param {}"))}, "no `init`"),
        ({"layers": with_middle(layer("ip", "kCPooling", "data"))}, ":6: model.layers.0: ip needs an image"),
        ({"layers": [records(), *classifier()]}, ":6: line 5 has a layer 'data' in kTrain too"),
        ({"layers": classifier(records("batchsize: [1, 2]"))}, ":5: give one `batchsize`"),
        ({"layers": classifier(records("std_value: 0"))}, ":5: data.train.std: must not be 0"),
        ({"layers": classifier(records().replace("kvfile", "hdfsfile"))}, "the backend 'hdfsfile'"),
        ({"top": "cluster { nserver_groups: 2 }"}, ":2: 1 worker groups cannot be divided"),
        ({"top": "cluster { nworkers_per_group: 0 }"}, ":2: `nworkers_per_group` must be at least 1"),
        ({"top": "cluster { nworkers_per_group: 13 }"}, "a batch of 12 cannot be shared"),
        ({"alg": "alg: kCD"}, ":1: kCD needs a kRBMVis"),
        ({"net": "unroll_len: 3"}, "trains with kBPTT"),
        ({"updater": ""}, "an updater needs its `type`"),
    ],
)
def test_a_fault_is_placed(keys, words):
    with pytest.raises(InputError) as error:
        open_job(conf(**keys)).graph()
    assert words in str(error.value)


def test_later_checkpoints_win_and_a_cut_one_is_refused():
    for value in (1, 2):
        tensors = {"ip_w": np.full((3, 6), value), "other": np.ones(2)} | (
            {"ip_b": np.ones(3)} if value == 1 else {}
        )
        Path(f"c{value}").write_bytes(b"".join(checkpoint_parts(tensors.items(), 5)))
    job = open_job(conf(top='checkpoint_path: "c1" checkpoint_path: "c2"'))
    assert [values.mean() for values in job.graph().initial_values(0)] == [2, 1]
    whole = Path("c2").read_bytes()
    for size in (0, 9, 40, len(whole) - 1):
        Path("c2").write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"job.conf:2: .*c2"), job.located():
            job.graph().check_weights()


def test_a_checkpoint_has_singas_bytes():
    stored = bytes.fromhex("18072204302377312a0e0801080212080000803f00000040")
    assert b"".join(checkpoint_parts([("w1", np.array([[[[1, 2]]]], np.float32))], 7)) == stored
    Path("stored").write_bytes(stored)
    assert read_checkpoint("stored")["w1"].tolist() == [[1, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [DOWNPOUR, HOGWILD])
def test_groups_log_and_save_by_their_own_steps(launch, cluster):
    for name in ("train", "val", "test"):
        random_records(f"{name}.bin", 30, (6,))
    top = "disp_freq: 2 checkpoint_freq: 4 test_steps: 2 test_freq: 4 validate_steps: 1 validate_freq: 4 "
    top += cluster.replace("{", '{ workspace: "space"').replace("nworkers_per_group: 2", "")
    run = launch(conf([*phased("include", True), *classifier()[1:]], top, steps=6)).wait()
    assert {path.name for path in Path("space/checkpoint").iterdir()} == {"step4-worker0", "step6-worker0"}
    saved = read_checkpoint("space/checkpoint/step6-worker0")
    assert all((saved[name] == values).all() for name, values in run.weights.items())
    # An async group tests the version that it has, and the other may be steps ahead by then.
    first = "Test @ step " if cluster == DOWNPOUR else "Test @ step 0  Loss = "
    for line in ("Train @ step ", first, "Validation @ step 6  Loss = ", ", accuracy = "):
        assert line in run.output


def test_each_frequency_counts_from_its_own_first_step(launch):
    for name in ("train", "val", "test"):
        random_records(f"{name}.bin", 30, (6,))
    top = "disp_freq: 4 disp_after: 5 checkpoint_freq: 5 checkpoint_after: 2 cluster { workspace: 'space' } "
    top += "test_steps: 2 test_freq: 3 test_after: 7 validate_steps: 1 validate_freq: 6"
    run = launch(conf([*phased("include", True), *classifier()[1:]], top, steps=14)).wait()
    shown = {
        word: [int(step) for step in re.findall(rf"{word} @ step (\d+)", run.output)]
        for word in ("Train", "Test", "Validation")
    }
    assert shown == {"Train": [5, 9, 13], "Test": [7, 10, 13, 14], "Validation": [0, 6, 12, 14]}
    saved = {path.name for path in Path("space/checkpoint").iterdir()}
    assert saved == {f"step{step}-worker0" for step in (2, 7, 12, 14)}


def test_fields_that_singa_parses_and_never_reads():
    soft = layer("soft", "kSoftmax", "data", more="softmax_conf { num_softmax_per_instance: 2 }")
    product = layer("ip", "kInnerProduct", "soft", more=ONE + param("b", "partition_dim: 0"))
    job = open_job(conf([soft, *with_middle(product)]))
    assert job.notices[0].endswith("as in SINGA: `softmax_conf` (line 5), `partition_dim` (line 7)")


@pytest.mark.parametrize(
    ("kind", "more", "words"),
    [
        ("kMnist", "mnist_conf { norm_a: 255 norm_b: 0 }", "read it with kRecordInput"),
        ("kSlice", "slice_conf { slice_dim: 0 }", "so remove it"),
        ("kTanh", "", "`type` cannot be 'kTanh'; did you mean kSTanh"),
    ],
)
def test_an_older_layer_gets_one_short_line(kind, more, words):
    with pytest.raises(InputError) as error:
        open_job(conf(with_middle(layer("ip", kind, "data", more=more))))
    assert words in str(error.value) and "\n" not in str(error.value)
