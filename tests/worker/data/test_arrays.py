import gzip
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec
from pscluster.common.spec.load import load_job
from pscluster.common.spec.model import ModelSpec
from pscluster.worker.data.formats.arrays import read_idx
from pscluster.worker.data.inspect import DataInfo, inspect_data
from pscluster.worker.data.samples import table
from pscluster.worker.engine.graph.build import build_graph
from tests.worker.data.conftest import idx_bytes, read, refusal
from tests.worker.data.rig import open_data

IMAGES = np.arange(6 * 4 * 5, dtype=np.uint8).reshape(6, 4, 5)
LABELS = np.array([0, 1, 2, 2, 1, 0], np.uint8)
LARGE = np.full((6, 500, 500), 7, np.uint8)


def npy(x=IMAGES, y=LABELS, prefix="", **options):
    np.save(f"{prefix}x.npy", x)
    np.save(f"{prefix}y.npy", y)
    return {"inputs": f"{prefix}x.npy", "labels": f"{prefix}y.npy", **options}


def idx(content, **options):
    Path("x-ubyte").write_bytes(content)
    Path("y-ubyte").write_bytes(idx_bytes(LABELS))
    return {"inputs": "x-ubyte", "labels": "y-ubyte", **options}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("images", [IMAGES, IMAGES.astype("f4"), IMAGES.astype("i4"), LARGE])
def test_idx(pack, images):
    _, (x, y), test = read(idx(pack(idx_bytes(images)), scale=0.5))
    np.testing.assert_array_equal(x, images[:, None].astype(np.float32) / 2, strict=True)
    np.testing.assert_array_equal(y, LABELS.astype(np.int64), strict=True)
    assert test is None


@pytest.mark.parametrize("images", [IMAGES, IMAGES.astype(">f8"), np.asfortranarray(IMAGES, "f2")])
def test_npy(images):
    _, (x, y), _ = read(npy(images, LABELS[:, None].astype(float), shape=[2, 10]))
    np.testing.assert_array_equal(x, IMAGES.reshape(6, 2, 10).astype(np.float32), strict=True)
    assert x.flags.c_contiguous and x.flags.writeable
    assert y.tolist() == LABELS.tolist()


def test_class_names_that_are_not_utf8_do_not_merge():
    source = npy()
    np.save(source["labels"], np.array([b"tea", b"caf\xe9", b"caf\xe8"])[LABELS])
    assert "the label is not UTF-8 text" in refusal(source)


def test_class_names_in_npy():
    info, (_, y), _ = read(npy(y=np.array(["ant", "bee", "cat"])[LABELS]))
    assert (info.class_names, y.tolist()) == (("ant", "bee", "cat"), LABELS.tolist())


def test_an_unpacked_copy_is_reused_until_its_file_changes():
    def copies():
        return [(path, path.stat().st_ino) for path in Path("cache/unpacked").glob("*/[!.]*")]

    idx(gzip.compress(idx_bytes(LARGE)))
    read_idx(Path("x-ubyte"))
    first = copies()
    read_idx(Path("x-ubyte"))
    assert copies() == first
    idx(gzip.compress(idx_bytes(LARGE[:5] + 1)))
    assert read_idx(Path("x-ubyte")).max() == 8
    assert len(copies()) == 1


def test_gzip_needs_no_writable_cache():
    Path("cache").write_text("a file in the way")
    assert read(idx(gzip.compress(idx_bytes(LARGE))))[1][0].min() == 7


def changed(array, place, value):
    array = array.astype(float)
    array[place] = value
    return array


BAD = {
    "x-ubyte is truncated: its header promises 120 bytes": lambda: idx(idx_bytes(IMAGES)[:-1]),
    "ends inside its header": lambda: idx(idx_bytes(IMAGES)[:9]),
    "truncated or damaged": lambda: idx(gzip.compress(idx_bytes(LARGE))[:-20]),
    "promises 1,500,000 bytes": lambda: idx(gzip.compress(idx_bytes(LARGE)[:-1])),
    "more than the 120 bytes": lambda: idx(gzip.compress(idx_bytes(IMAGES) + bytes(99))),
    "and 0 follow": lambda: idx(b"\0\0\x08\x03" + b"\xff" * 12),
    "not an IDX file": lambda: idx(b"<html>"),
    "x-ubyte is empty": lambda: idx(b""),
    "not an npy file": lambda: idx(idx_bytes(IMAGES), format="npy"),
    "its header cannot be read": lambda: idx(b"\x93NUMPY\x01\x00\x05\x00{'a':", format="npy"),
    "did you mean 'x.npy'?": lambda: npy(inputs="xs.npy"),
    "is a folder": lambda: npy(inputs=".", format="npy"),
    "x.npy has 6 samples, and y.npy has 5 labels": lambda: npy(y=LABELS[:5]),
    "holds no samples": lambda: npy(IMAGES[:0], LABELS[:0]),
    "Python objects": lambda: npy(IMAGES.astype(object)),
    "x.npy, row 4 (counting from 0), value 7: nan": lambda: npy(changed(IMAGES, (4, 1, 2), np.nan)),
    "too large for float32": lambda: npy(scale=1e38),
    "y.npy, row 2 (counting from 0), value 0: inf": lambda: npy(y=changed(LABELS, 2, np.inf)),
    "y.npy, row 5 (counting from 0): the label 3 is out of range": lambda: npy(y=changed(LABELS, 5, 3)),
    "the label -1 is out of range": lambda: npy(y=changed(LABELS, 5, -1)),
    "the label 0.5 is not a whole number": lambda: npy(y=changed(LABELS, 1, 0.5)),
    "the label 2 has no name": lambda: npy(classes=["a", "b"]),
    "holds 21 values": lambda: npy(shape=[3, 7]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused(message, monkeypatch):
    monkeypatch.setattr(table, "_SCAN_VALUES", 4)
    assert message in refusal(BAD[message]())


def test_sets_and_targets_must_fit():
    assert "must be alike" in refusal(npy(), test=npy(IMAGES[:, :3], prefix="t"))
    assert "tx.npy, row 0" in refusal(npy(), test=npy(IMAGES * np.nan, prefix="t"))
    assert "nothing to test on" in refusal(npy(), holdout=0.01)


@pytest.mark.parametrize(
    ("labels", "loss", "message"), [(np.eye(3)[LABELS], None, "one-hot"), (LABELS, "mse", "`units: 1`")]
)
def test_labels_must_fit_the_loss(labels, loss, message):
    info = inspect_data(DataSpec(train=npy(y=labels)))
    with pytest.raises(InputError, match=message):
        build_graph(ModelSpec(layers=[{"type": "dense", "units": 3}], loss=loss), info.inputs)


def test_standardising_uses_the_training_rows_only(monkeypatch):
    monkeypatch.setattr(table, "_SCAN_VALUES", 60)
    raw = np.random.default_rng(0).normal([[1e9], [-3], [0.1]], [[1], [20], [0]], (50, 3, 4))
    train = npy(raw, np.arange(50), standardize=True, scale=3)
    _, (x, rows), (test_x, test_rows) = read(train, outputs=50, holdout=0.3)
    assert sorted([*rows, *test_rows]) == list(range(50)) and len(test_rows) == 15
    mean, std = raw[rows].mean((0, 2), keepdims=True), raw[rows].std((0, 2), keepdims=True)
    std[:, 2] = 1
    np.testing.assert_allclose(x, (raw[rows] - mean) / std, atol=1e-5)
    np.testing.assert_allclose(test_x, (raw[test_rows] - mean) / std, atol=1e-5)


def test_info_travels_as_json_and_an_empty_share_is_fine():
    spec = DataSpec(train=npy(standardize=True), holdout=0.3)
    info = msgspec.json.decode(msgspec.json.encode(inspect_data(spec)), type=DataInfo)
    assert info == inspect_data(spec)
    train, _ = open_data(spec, info, False)
    assert [part.shape for part in train.take([])] == [(0, 4, 5), (0, 1)]
    with pytest.raises(IndexError):
        train.take([len(train)])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (IMAGES[:5], LABELS[:5], "5 samples and not 6"),
        (IMAGES, LABELS[[1, 0, 2, 3, 4, 5]], "its values differ"),
    ],
)
def test_another_hosts_files_must_match(x, y, message):
    spec = DataSpec(train=npy())
    info = inspect_data(spec)
    for name in ("x.npy", "y.npy"):
        Path(name).unlink()
    npy(x, y)
    with pytest.raises(InputError, match=message):
        open_data(spec, info, True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_mapped_set_is_never_in_memory_whole(request):
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (100_000, 1000))
    np.save("y.npy", np.zeros(100_000, np.uint8))
    code = """
from pscluster.common.spec.data import DataSpec
from tests.worker.data.rig import open_data
from pscluster.worker.data.inspect import inspect_data
spec = DataSpec(train={"inputs": folder + "/x.npy", "labels": folder + "/y.npy", "standardize": True})
open_data(spec, inspect_data(spec), True)[0].take([5, 99_999])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    command = [sys.executable, "-c", f"folder = {str(Path.cwd())!r}{code}"]
    peak_kb = int(
        subprocess.run(command, cwd=request.config.rootpath, check=True, capture_output=True).stdout
    )
    assert peak_kb < 250_000  # the file has 400 MB


def test_lenet_takes_mnist_from_a_folder(shared_data):
    spec = load_job("lenet", [f"data.folder={shared_data / 'mnist'}"]).spec.data
    info = inspect_data(spec)
    assert (info.input_shape, info.train_samples, info.test_samples) == ((1, 28, 28), 60000, 10000)
    for part, first in zip(open_data(spec, info, True), ([5, 0, 4], [7, 2, 1]), strict=True):
        x, y = part.take([0, 1, 2])
        assert (x.max(), y.tolist()) == (255 / 256, first)
