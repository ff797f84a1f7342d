import os
import subprocess
from pathlib import Path

import lmdb
import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.deploy.cli import data as cli
from pscluster.worker.data.formats.means import read_mean
from pscluster.worker.proto.schema import CAFFE
from tests.harness import command
from tests.worker.data.conftest import everything, idx_bytes, picture, pixels, sets_of

X = pixels(6, 3, 8, 8)


def contents(path):
    data = sets_of({"path": path})["train"]
    return everything(data), everything(data, "label").ravel().tolist()


@pytest.fixture
def pets():
    for number, x in enumerate(X):
        Path(f"pets/{'ab'[number // 3]}").mkdir(parents=True, exist_ok=True)
        Path(f"pets/{'ab'[number // 3]}/{number}.png").write_bytes(picture(x))
    return [Path("pets")]


def test_the_command_makes_what_caffe_reads_and_replaces_nothing():
    Path("x-ubyte").write_bytes(idx_bytes(X[:, 0]))
    Path("y-ubyte").write_bytes(idx_bytes(np.arange(6, dtype="u1")))
    words = [*command("data"), "lmdb", "sets/a_lmdb", "x-ubyte", "--labels", "y-ubyte"]
    first, second = (subprocess.run(words, capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, first.stdout) == (0, "sets/a_lmdb: 6 samples of 1 x 8 x 8\n")
    assert second.returncode == 2 and "is never replaced" in second.stderr
    with lmdb.open("sets/a_lmdb", readonly=True) as database, database.begin() as transaction:
        last = CAFFE.Datum.FromString(transaction.get(b"00000005"))
    assert (last.channels, last.height, last.label, last.data) == (1, 8, 5, X[5, 0].tobytes())


@pytest.mark.parametrize("options", [{}, {"encode": "png"}, {"encode": "png", "resize": "8x8"}])
def test_images_are_stored_in_caffes_order_of_channels(pets, options):
    cli.lmdb(Path("a_lmdb"), pets, shuffle=True, **options)
    x, y = contents("a_lmdb")
    order = [int(np.abs(X[:, ::-1] - sample).sum((1, 2, 3)).argmin()) for sample in x]
    assert sorted(order) == list(range(6)) != order and y == [row // 3 for row in order]
    np.testing.assert_array_equal(x, X[order, ::-1])


@pytest.mark.parametrize("name", ["m.binaryproto", "m.bin", "m.npy"])
def test_a_kvfile_and_its_mean(pets, name, capsys):
    cli.kvfile(Path("a.bin"), pets)
    cli.mean(Path("a.bin"), Path(name))
    np.testing.assert_allclose(read_mean(Path(name)).reshape(3, 8, 8), X.mean(0), rtol=1e-6)
    assert f"mean: [{X[:, 0].mean():.6g}, " in capsys.readouterr().out


def test_cifars_batches():
    images, paths = pixels(4, 3073), [Path("data_batch_1.bin"), Path("data_batch_2.bin")]
    for path, part in zip(paths, np.split(images, 2), strict=True):
        path.write_bytes(part.tobytes())
    cli.lmdb(Path("a_lmdb"), paths)
    x, y = contents("a_lmdb")
    assert y == images[:, 0].tolist() and (x == images[:, 1:].reshape(4, 3, 32, 32)).all()


def test_a_failure_leaves_nothing(pets):
    content = picture(X[0])
    Path("pets/b/9.png").write_bytes(content[:50] + bytes(40) + content[90:])  # Only decoding shows this.
    with pytest.raises(InputError, match=r"9\.png is truncated or damaged"):
        cli.lmdb(Path("a_lmdb"), pets)
    with pytest.raises(InputError, match="--labels: does not apply to images"):
        cli.lmdb(Path("a_lmdb"), pets, labels=Path("pets/b/9.png"))
    assert sorted(os.listdir()) == ["cache", "pets"]


def test_an_order_of_colours_is_used_or_refused(pets, capsys, caplog):
    cli.lmdb(Path("a_lmdb"), pets, color="rgb")
    with pytest.raises(InputError, match="--color: a_lmdb holds raw records"):
        cli.mean(Path("a_lmdb"), color="bgr")
    with pytest.raises(InputError, match="--color: image files have no order"):
        cli.lmdb(Path("b_lmdb"), pets, color="rgb", encode="png")
    cli.lmdb(Path("b_lmdb"), [Path("a_lmdb")], color="rgb", encode="png")
    assert "gets them back with `color: rgb`" in capsys.readouterr().out
    np.testing.assert_array_equal(contents("b_lmdb")[0], X[:, ::-1])
    np.save("last.npy", X.transpose(0, 2, 3, 1))
    cli.mean(Path("last.npy"))
    assert "taken to have 8 channels" in caplog.text
