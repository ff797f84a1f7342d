import shutil
from pathlib import Path

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec
from pscluster.worker.data.formats.write import datum, numbered, write_lmdb, write_mean
from pscluster.worker.data.inspect import inspect_data
from pscluster.worker.data.one_set import class_names, glance, open_alone
from pscluster.worker.data.samples.form import Input
from pscluster.worker.tools.predict.inputs import open_inputs
from tests.worker.data.conftest import everything, picture, pixels

X = pixels(4, 3, 8, 8)
CROPS = (X - X[0] / 2)[..., 2:6, 2:6]


def inputs(paths, shape, *rest, **options):
    found = open_inputs([Path(path) for path in paths], {"data": Input(shape)}, *rest, **options)
    return everything(found.data)


@pytest.fixture
def photos():
    write_mean("m.binaryproto", X[0] / 2)
    write_lmdb("a_lmdb", numbered(map(datum, X)))
    np.save("x.npy", X)
    np.save("one.npy", X[1])
    Path("new").mkdir()
    for number, x in enumerate(X):
        Path(f"new/{number}.png").write_bytes(picture(x[::-1].repeat(2, 1).repeat(2, 2)))
    Path("new/list.txt").write_text("0.png\n1.png\n2.png\n3.png\n")


@pytest.mark.parametrize(
    "paths", [["x.npy"], ["a_lmdb"], ["new"], ["new/list.txt"], [f"new/{n}.png" for n in range(4)]]
)
def test_any_input_is_prepared_as_the_test_set(photos, paths):
    data = DataSpec(train={"path": "absent_lmdb", "mean": "m.binaryproto", "crop": 4, "mirror": True})
    np.testing.assert_array_equal(inputs(paths, (3, 4, 4), data), CROPS)
    np.testing.assert_array_equal(inputs(paths, (3, 4, 4), mean=Path("m.binaryproto"), color="bgr"), CROPS)


def test_shapes(photos):
    np.testing.assert_array_equal(inputs(["one.npy"], (3, 8, 8), scale=2), X[1:2] * 2.0)
    np.save("flat.npy", X.reshape(4, -1))
    np.testing.assert_array_equal(inputs(["flat.npy"], (3, 8, 8)), X)
    np.save("last.npy", X.transpose(0, 2, 3, 1))
    with pytest.raises(InputError, match="channels first"):
        inputs(["last.npy"], (3, 8, 8))


@pytest.mark.parametrize("label", ["y", 1])
@pytest.mark.parametrize("content", ["a,y,id,b\n1,,x,30\n", "b,id,a\n30,x,1\n", "a,b\n1,30\n", "1,30\n"])
def test_a_table_needs_neither_its_labels_nor_the_training_file(label, content):
    Path("train.csv").write_text("a,y,id,b\n1,no,p,10\n3,yes,q,30\n")
    data = DataSpec(train={"path": "train.csv", "label": label, "ignore": "id", "standardize": True})
    info = inspect_data(data)
    Path("train.csv").unlink()
    Path("new.csv").write_text(content)
    assert inputs(["new.csv"], (2,), data, info).tolist() == [[-1, 1]]
    assert class_names(data, info) == ("no", "yes")


@pytest.mark.parametrize("content", ["0,blue,5\n", "blue,5\n"])
def test_numbered_columns_move_up_without_the_label(content):
    Path("train.csv").write_text("0,red,4\n1,blue,6\n")
    Path("new.csv").write_text(content)
    data = DataSpec(train={"path": "train.csv", "label": 0, "indexed": {"c": 1}})
    found = open_inputs([Path("new.csv")], {"data": Input((1,)), "c": Input((1,), True)}, data).data
    assert everything(found).tolist() == [[5]]
    assert everything(found, "c")[0] == everything(open_alone(data, "train")[0], "c")[1]


def test_a_test_set_opens_without_the_training_set(photos):
    data = DataSpec(
        train={"path": "absent_lmdb", "mean": "m.binaryproto", "crop": 4}, test={"path": "a_lmdb"}
    )
    assert glance(data, "test").samples == 4 and not Path("cache").exists()
    np.testing.assert_array_equal(everything(open_alone(data, "test")[0]), CROPS)
    shutil.copytree("a_lmdb", "b_lmdb")
    split = DataSpec(train={"path": "b_lmdb"}, holdout=0.25)
    assert [(glance(split, p).samples, len(open_alone(split, p)[0])) for p in ("train", "test")] == [
        (3, 3),
        (1, 1),
    ]
