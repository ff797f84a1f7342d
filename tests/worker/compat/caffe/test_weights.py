"""Stored weights and solver states: every form, damaged ones, and runs that write and read them."""

import re
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from pscluster.common.errors import InputError
from pscluster.common.spec.model import ModelSpec
from pscluster.deploy.launch.main import launch as launch_here
from pscluster.deploy.options import LaunchOptions
from pscluster.worker.compat.open import open_job, open_model
from pscluster.worker.engine.graph.build import build_graph
from pscluster.worker.engine.graph.caffe_weights import write_caffemodel
from pscluster.worker.proto.caffemodel import read_state, write_state
from pscluster.worker.proto.schema import CAFFE
from tests.harness import Process, assert_close, command
from tests.worker.compat.caffe.rig import (
    SOLVER,
    Trained,
    dense,
    hdf5,
    inputs,
    layer,
    predict,
    values_of,
    write,
)

WEIGHT, BIAS = np.arange(6, dtype=np.float32).reshape(2, 3) / 4, np.float32([7, 8])
NET = inputs(data=(1, 3)) + dense("ip", "data", 2) + dense("top", "ip", 2)


def sized(number, body):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(body)) + body


def blob(values, form="packed"):
    flat, shape = values.ravel(), {"shape": {"dim": values.shape}}
    if form == "legacy":
        shape = dict(zip(("num", "channels", "height", "width"), (1, 1, 1, *values.shape)[-4:], strict=True))
    data = {
        "double": sized(8, flat.astype("<f8").tobytes()),
        "pieces": sized(5, flat[:1].tobytes()) + sized(6, flat.tobytes()) + sized(5, flat[1:].tobytes()),
        "unpacked": b"".join(struct.pack("<Bf", 5 << 3 | 5, value) for value in flat),
    }
    return data.get(form, sized(5, flat.tobytes())) + CAFFE.Blob(**shape).SerializeToString()


def stored(name=b"ip", blobs=(WEIGHT, BIAS), form="packed", version=2):
    outer, name_field, blob_field = {2: (100, 1, 7), 1: (2, 4, 6), 0: (2, 1, 50)}[version]
    body = sized(name_field, name) + b"".join(sized(blob_field, blob(values, form)) for values in blobs)
    return sized(outer, body if version else sized(1, body))


def loaded(*files, net=NET):
    Path("net.prototxt").write_text(net)
    for number, content in enumerate(files):
        if isinstance(content, bytes):
            Path(f"w{number}").write_bytes(content)
    names = [f"w{number}" if isinstance(own, bytes) else own for number, own in enumerate(files)]
    return open_model("net.prototxt", [f"model.weights={names}"]).graph()


@pytest.mark.parametrize(
    ("form", "version"),
    [("packed", 2), ("double", 2), ("pieces", 2), ("unpacked", 2), ("legacy", 1), ("legacy", 0)],
)
def test_each_form_of_a_caffemodel(form, version):
    graph = loaded(
        sized(1, b"net") + stored(b"other", [BIAS]) + stored(form=form, version=version) + sized(99, b"?")
    )
    assert graph.check_weights() == ["top.weight", "top.bias"]
    assert_close(
        {k: v for k, v in values_of(graph).items() if "ip" in k}, {"ip.weight": WEIGHT, "ip.bias": BIAS}, 0
    )


def test_later_files_win_whatever_their_format():
    save_file({"ip.bias": -BIAS, "top.bias": BIAS}, "first.safetensors")
    with h5py.File("last.h5", "w") as file:
        file["data/top/0"], file["data/top/1"] = np.eye(2), 2 * BIAS
    values = values_of(loaded("first.safetensors", stored(), "last.h5"))
    assert_close(
        values, {"ip.weight": WEIGHT, "ip.bias": BIAS, "top.weight": np.eye(2), "top.bias": 2 * BIAS}, 0
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (stored(blobs=(WEIGHT.T, BIAS)), r"ip has \[3, 2\], \[2\] there, and \[2, 3\], \[2\] in the model"),
        (stored(blobs=(WEIGHT,)), r"ip has \[2, 3\] there"),
        (stored(b"other"), "none of the model's layers"),
        (b"", "none of the model's layers"),
        (b"version https://git-lfs.github.com/spec/v1", "another format|truncated"),
        (b"\xa2\x06\xff\xff\xff\xff\x7f", "is truncated or damaged"),
        (b"\xa2\x06\x00" * 200_000, "over the limit"),
        (stored().replace(b"\x02\x02\x03", b"\x02\x7f\x7f"), r"the shape \[127, 127\] has 6 values"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "truncated"),
    ],
    ids=range(9),
)
def test_a_file_that_does_not_fit(content, message):
    with pytest.raises(InputError, match=message):
        loaded(content).check_weights()


def test_no_cut_or_changed_byte_crashes_the_reader():
    whole, graph = stored(), loaded(stored())
    for at in range(1, len(whole)):
        Path("w0").write_bytes(whole[:at])
        with pytest.raises(InputError, match="truncated"):
            graph.check_weights()
        for byte in (0, 0x7F, 0xFF):
            Path("w0").write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
            try:
                assert values_of(graph)["ip.weight"].shape == (2, 3)
            except InputError as error:
                assert "w0" in str(error)


def test_a_cut_hdf5_file_is_refused():
    graph = loaded(stored())
    write_caffemodel(Path("whole.h5"), graph, values_of(graph))
    with pytest.raises(InputError, match="truncated"):
        loaded(Path("whole.h5").read_bytes()[:-10]).check_weights()


def test_hdf5_links_to_other_files_are_not_followed():
    with h5py.File("other.h5", "w") as other, h5py.File("linked.h5", "w") as file:
        other["w"], file["data/ip/1"], file["data/ip/0"] = WEIGHT, BIAS, h5py.ExternalLink("other.h5", "w")
    with pytest.raises(InputError, match="does not fit"):
        loaded("linked.h5").check_weights()


@pytest.mark.parametrize("name", ["native.caffemodel", "native.caffemodel.h5"])
def test_a_native_batch_norm_is_exported_as_two_layers_and_read_back(name):
    layers = [{"type": "batch_norm", "name": "bn"}, {"type": "prelu", "name": "act", "shared": True}]
    graph, random = build_graph(ModelSpec(layers=layers), (3,)), np.random.default_rng(8)
    values = {tensor.name: random.uniform(1, 2, tensor.shape).astype(np.float32) for tensor in graph.tensors}
    write_caffemodel(Path(name), graph, values)
    assert_close(values_of(build_graph(ModelSpec(layers=layers, weights=name), (3,))), values, 0)
    net = (
        inputs(data=(1, 3))
        + layer("bn", "BatchNorm", "data")
        + layer("bn_scale", "Scale", "bn", "scale_param { bias_term: true }")
    )
    theirs = loaded(name, net=net + layer("act", "PReLU", "bn_scale", "prelu_param { channel_shared: true }"))
    x = {"data": random.standard_normal((5, 3), np.float32)}
    assert_close(predict(theirs, values_of(theirs), x), predict(graph, values, x))


def job_with_state(more):
    random = np.random.default_rng(9)
    net = (
        hdf5(4, data=random.normal(size=(10, 3)), label=random.integers(0, 2, 10))
        + dense("ip", "data", 3, 'param { name: "w" }')
        + layer("bn", "BatchNorm", "ip", tops="ip")
        + dense("tied", "ip", 3, 'param { name: "w" }')
        + dense("top", "tied", 2)
        + layer("top1", "Accuracy", "top label", "include { phase: TEST }")
        + layer("cost", "SoftmaxWithLoss", "top label", "loss_weight: 2")
    )
    settings = (
        'type: "Adam" momentum: 0.9 delta: 0.01 snapshot_prefix: "out/net" test_iter: 2 test_interval: 3'
    )
    return write(net, f"{SOLVER.replace('max_iter: 4', 'max_iter: 7')} {settings} {more}")


@pytest.mark.parametrize("form", ["BINARYPROTO", pytest.param("HDF5", marks=pytest.mark.slow)])
def test_a_run_writes_snapshots_and_another_goes_on_from_one(launch, form):
    solver, suffix = (
        job_with_state(f"snapshot: 1 display: 3 snapshot_format: {form}"),
        ".h5" * (form == "HDF5"),
    )
    first = launch(solver, cluster__gpus="none").wait()
    kinds = [f"{kind}{suffix}" for kind in ("caffemodel", "solverstate")]
    folder = first.out / "snapshots"
    assert {path.name for path in folder.iterdir()} == {
        f"net_iter_{n}.{kind}" for n in range(1, 8) for kind in kinds
    }
    assert len(list((first.out / "checkpoints").iterdir())) == 3
    assert not Path("out").exists()
    assert_close(
        first.weights, Trained(open_job(solver)).weights | {"tied.weight": first.weights["ip.weight"]}
    )
    exported = values_of(open_model(solver, [f"model.weights={folder / f'net_iter_7.{kinds[0]}'}"]).graph())
    assert_close(exported | {"tied.weight": exported["ip.weight"]}, first.weights, 0)
    shapes = [(3, 3), (3,), (3,), (3,), (1,), (3,), (2, 3), (2,)]
    assert [own.shape for own in read_state(folder / f"net_iter_3.{kinds[1]}").history] == shapes * 2

    test = first.events("test")[1]
    assert [event["step"] for event in first.events("test")] == [0, 3, 6, 7]
    assert (
        f"Iteration 3, Testing net (#0)\n    Test net output #0: cost = {test['test_loss'] / 2:g} "
        f"(* 2 = {test['test_loss']:g} loss)\n    Test net output #1: top1 = {test['test_accuracy']:g}\n"
    ) in first.output
    log = (first.out / "logs" / "caffe.log").read_text()
    assert re.search(
        r"(?m)^I\d{4} [\d:.]{15} +\d+ \S+\] Iteration 6 \(\S+ iter/s, \S+s/3 iters\), loss = \d", log
    )

    second = launch(solver, "--snapshot", folder / f"net_iter_3.{kinds[1]}", cluster__gpus="none").wait()
    assert_close(second.weights, first.weights, 1e-6)
    assert min(path.name for path in (second.out / "snapshots").iterdir()) == f"net_iter_4.{kinds[0]}"


@pytest.mark.slow
def test_ps_node_runs_a_solver_from_weights(zookeeper, started, tmp_path):
    solver = job_with_state("display: 1")
    Path("w.caffemodel").write_bytes(stored(b"top"))
    common, env = ["--zookeeper", zookeeper.address, "--job-name", "caffe"], {"PSCLUSTER_SECRET": "s" * 64}
    for words in (
        ["coordinator", solver, "--out", "run", "--weights", "w.caffemodel"],
        ["server"],
        ["worker"],
    ):
        started.append(Process([*command("node"), *words, *common], tmp_path, env))
    assert "Iteration 6, lr = 0.1" in started[0].wait().output
    found = values_of(open_model(solver, ["model.weights=run/snapshots/net_iter_7.caffemodel"]).graph())
    assert_close(found, Trained(open_job(solver, ["model.weights=w.caffemodel"])).weights)


def test_where_a_run_cannot_start_from():
    solver = job_with_state("")
    Path("w.caffemodel").write_bytes(stored(b"top"))
    for name, step in (("w", 3), ("late", 8)):
        Path(f"{name}.solverstate").write_bytes(
            CAFFE.SolverState(iter=step, learned_net="gone/w.caffemodel").SerializeToString()
        )
    for options, message in [
        ({"weights": ["w.caffemodel"], "snapshot": Path("w.solverstate")}, "both --weights and --snapshot"),
        ({"weights": ["w.caffemodel"], "resume": True}, "both --weights and --resume"),
        ({"weights": ["w.caffemodel,absent"]}, "there is no file .*absent"),
        ({"snapshot": Path("w.caffemodel")}, "not a solver's state"),
        ({"snapshot": Path("w.solverstate")}, "0 blobs of history, not 16"),
        ({"snapshot": Path("late.solverstate")}, "raise max_iter"),
    ]:
        with pytest.raises(InputError, match=message):
            launch_here(LaunchOptions(job=solver, overrides=["cluster.gpus=none"], **options))
    assert not Path("runs").exists()


def test_an_oversized_file_is_refused():
    with open("huge.caffemodel", "wb") as file:
        file.truncate(3 << 30)  # It takes no room on the disk.
    with pytest.raises(InputError, match="2 GiB or larger"):
        loaded("huge.caffemodel").check_weights()


@pytest.mark.slow
def test_an_oversized_file_ends_the_command_with_status_2(launch):
    with open("huge.caffemodel", "wb") as file:
        file.truncate(3 << 30)  # It takes no room on the disk.
    run = launch(job_with_state(""), "--weights", "huge.caffemodel").wait(2)
    assert "2 GiB or larger" in run.output and not run.out.exists()


@pytest.mark.parametrize("hdf5", [False, True])
def test_a_solvers_state_is_taken_neither_for_weights_nor_for_a_job(hdf5):
    write_state(Path("state"), 4, "w.caffemodel", 0, [WEIGHT, BIAS], hdf5=hdf5)
    write(NET)
    with pytest.raises(InputError, match=r"is a solver's state.*--snapshot"):
        open_model("net.prototxt", ["model.weights=state"]).graph().check_weights()
    with pytest.raises(InputError, match=r"is a solver's state.*--snapshot"):
        open_job("state")
