"""What each data layer gives the net."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pscluster.common.errors import InputError
from pscluster.worker.compat.open import open_job, open_model
from pscluster.worker.data.formats.write import datum, numbered, write_lmdb, write_mean
from pscluster.worker.engine.graph.build import build_graph
from tests.worker.compat.caffe.rig import SOLVER, Trained, conv, dense, hdf5, layer, write

IMAGES = np.random.default_rng(6).integers(0, 256, (6, 3, 7, 8), np.uint8)
HEAD = dense("ip", "data", 3) + layer("loss", "SoftmaxWithLoss", "ip label")
TESTED = SOLVER.replace("0.1", "1e-6") + " test_iter: 2 test_interval: 2"


def data(source, more="", tops="data label", old=""):
    return layer(
        source,
        "Data",
        "",
        f'data_param {{ source: "{source}" batch_size: 2 backend: LMDB {old} }} {more}',
        tops,
    )


def test_each_phase_has_its_own_transform():
    write_lmdb("db", numbered(datum(x, n % 3) for n, x in enumerate(IMAGES)))
    write_mean("mean.binaryproto", IMAGES.mean(axis=0))
    old = 'scale: 0.5 mean_file: "mean.binaryproto" crop_size: 4 mirror: true'
    net = data("db", "include { phase: TRAIN }", old=old) + data(
        "db", "include { phase: TEST } transform_param { crop_size: 4 }"
    )
    job = open_job(write(net + HEAD, TESTED))
    trained, centre = Trained(job), np.s_[:, :, 1:5, 2:6]
    np.testing.assert_allclose(
        trained.batch("train", 0, 6)["data"], (IMAGES - IMAGES.mean(axis=0))[centre] / 2, atol=1e-4
    )
    np.testing.assert_array_equal(trained.batch("test", 0, 6)["data"], IMAGES[centre])
    forms = [trained.sets[phase].forms["data"] for phase in ("train", "test")]
    assert [(form.corner, form.mirror) for form in forms] == [("random", True), ("centre", False)]
    Path("job.yaml").write_text(job.dump())
    assert open_job("job.yaml").spec == job.spec


def test_labels_from_a_second_data_layer():
    targets = np.random.default_rng(7).random((6, 2, 1, 1), np.float32)
    write_lmdb("db", numbered(map(datum, IMAGES)))
    write_lmdb("targets", numbered(map(datum, targets)))
    for name in ("label", "box"):
        net = data("db", tops="image") + data("targets", "transform_param { scale: 2 }", name)
        net += dense("ip", "image", 2) + layer("loss", "EuclideanLoss", f"ip {name}")
        batch = Trained(open_job(write(net, TESTED))).batch("test", 0, 6)
        np.testing.assert_array_equal(batch[name].reshape(targets.shape), targets * 2)


def test_image_data_is_bgr_and_is_found_from_above_the_solver(monkeypatch):
    Path("pictures").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image.transpose(1, 2, 0)).save(f"pictures/{number}.png")
    Path("pictures/list.txt").write_text("".join(f"pictures/{n}.png {n % 3}\n" for n in range(6)))
    block = 'image_data_param { source: "pictures/list.txt" batch_size: 2 shuffle: true }'
    solver = Path(
        write(
            layer("d", "ImageData", "", block + "transform_param { mean_value: [1, 2, 3] }", "data label")
            + HEAD,
            TESTED,
        )
    ).absolute()
    monkeypatch.chdir("pictures")
    job = open_job(str(solver))
    batch = Trained(job).batch("test", 0, 6)
    np.testing.assert_array_equal(batch["data"], IMAGES[:, ::-1] - np.reshape([1, 2, 3], (3, 1, 1)))
    assert batch["label"].ravel().tolist() == [0, 1, 2, 0, 1, 2]
    assert job.spec.train.shuffle


def test_a_test_net_of_its_own_takes_weights_by_layer_name():
    x, y = IMAGES[:, 0, 0] / 255, np.arange(6) % 3
    shared = dense("ip", "data", 3, 'param { name: "w" }') + dense("again", "data", 3, 'param { name: "w" }')
    Path("other.prototxt").write_text(
        hdf5(3, file="held", x=x, y=y) + dense("again", "x", 3) + layer("right", "Accuracy", "again y")
    )
    net = (
        hdf5(2, data=x, label=y)
        + shared
        + layer("sum", "Eltwise", "ip again")
        + layer("loss", "SoftmaxWithLoss", "sum label")
    )
    trained = Trained(
        open_job(write(net, TESTED.replace("net:", "train_net:") + ' test_net: "other.prototxt"'))
    )
    assert list(trained.weights) == ["ip.weight", "ip.bias", "again.bias"]
    scores = x @ trained.weights["ip.weight"].T + trained.weights["again.bias"]
    assert trained.test("test", 6)["accuracy"] == np.mean(scores.argmax(axis=1) == y)


def test_absent_data():
    write_lmdb("here", numbered(map(datum, IMAGES)))
    solver = write(
        data("gone", "include { phase: TRAIN }") + data("here", "include { phase: TEST }") + HEAD, TESTED
    )
    model = open_model(solver)
    assert (model.inputs["train"]["data"].shape, model.notices) == ((3, 7, 8), [])
    with pytest.raises(InputError, match=r"net.prototxt:1: .*gone does not exist; correct the path"):
        Trained(open_job(solver))


def test_raw_records_are_not_forced_to_gray():
    write_lmdb("db", numbered(map(datum, IMAGES)))
    job = open_job(write(data("db", "transform_param { force_gray: true }") + HEAD, TESTED))
    np.testing.assert_array_equal(Trained(job).batch("test", 0, 6)["data"], IMAGES)
    assert "only to JPEG and PNG" in job.notices[0]


def test_ignored_labels_may_be_reshaped():
    net = hdf5(3, data=IMAGES / 255, label=IMAGES[:, 0] % 4) + conv("c", "data", 3, "kernel_size: 1")
    net += layer("flat", "Flatten", "label")
    direct, flat = (
        Trained(open_job(write(net + layer("l", "SoftmaxWithLoss", own, "loss_param { ignore_label: 3 }"))))
        for own in ("c label", "c flat")
    )
    assert flat.losses == direct.losses


def test_the_loss_tells_the_shape_of_absent_hdf5_labels():
    net = hdf5(3, data=IMAGES, label=IMAGES[:, :1]) + conv("c", "data", 1, "kernel_size: 1")
    solver = write(net + layer("l", "EuclideanLoss", "c label"))
    Path("set.h5").unlink()
    model = open_model(solver, shape=(3, 7, 8))
    assert build_graph(model.spec.model, model.inputs or (3, 7, 8)).phases["train"].inputs["label"].shape == (
        1,
        7,
        8,
    )
