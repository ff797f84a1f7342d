from pathlib import Path

import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.validate import validate
from pscluster.worker.data.samples.categories import key_of
from pscluster.worker.engine.train.declare import declare
from tests.worker.data.conftest import everything, pixels, sets_of


def declared(layers, train, **data):
    return declare(validate(JobSpec, {"model": {"layers": layers}, "data": {"train": train, **data}}))


def fault(*given, **data):
    with pytest.raises(InputError) as caught:
        declared(*given, **data)
    return f"{'.'.join(map(str, caught.value.key))}: {caught.value}"


def arrays(x, y=None, prefix=""):
    np.save(f"{prefix}x.npy", x)
    np.save(f"{prefix}y.npy", 0 if y is None else y)
    return {"inputs": f"{prefix}x.npy", "labels": None if y is None else f"{prefix}y.npy"}


def ratings(name="a.csv", rows="7,Up,red,1\n-9223372036854775808,Jaws,red,2\n7.0,Up ,Up,3\n", **options):
    Path(name).write_text("user,film,tag,stars\n" + rows)
    return {"path": name, "label": "stars", **options}


def test_labels_for_each_position_may_be_ignored():
    masks = np.zeros((3, 4, 4), np.uint8)
    masks[2, 1, 1] = 255
    conv, loss = {"type": "conv", "filters": 2, "kernel": 1}, {"type": "softmax_cross_entropy"}
    train = arrays(pixels(3, 3, 4, 4), masks)
    assert "y.npy, row 2 (counting from 0): the label 255 is out of range" in fault([conv, loss], train)
    assert declared([conv, loss | {"ignore_label": 255}], train).data.inputs["train"]["label"] == (
        (16,),
        True,
    )


def test_each_test_set_is_checked_against_its_phase():
    layers, x = [{"type": "dense", "units": 2}], np.ones((3, 2))
    found = fault(layers, arrays(x, [0, 1, 1]), tests={"val": arrays(x, [0, 2, 1], "v")})
    assert found.startswith("data.tests.val.labels: vy.npy, row 1")


def test_labels_are_needed_only_if_a_layer_reads_them():
    dense, train = {"type": "dense", "name": "out", "units": 2}, arrays(np.ones((3, 2)))
    assert list(
        declared([dense, {"type": "mse", "inputs": ["out", "data"]}], train).data.inputs["train"]
    ) == ["data"]
    assert fault([dense], train).startswith("data.train.labels: this key is required")


def test_categories_become_keys():
    data = sets_of(ratings(categorical={"user": "user", "words": ["film", "tag"]}))["train"]
    assert list(data.forms) == ["user", "words", "label"]
    assert everything(data, "user").ravel().tolist() == [7, -(2**63), 7]
    words = everything(data, "words")
    assert words[0, 0] == words[2, 0] != words[2, 1] and len(np.unique(words)) == 4
    assert [key_of("12,345", None), key_of("12.345", None, ",")] == [12345] * 2
    assert key_of("Up", None) == 7238187755625634533, "saved tables would no longer match their data"


def test_indexes_are_dense_and_must_fit_the_embedding():
    train, test = ratings(indexed=["user"], ignore=["film", "tag"]), ratings("b.csv", "8,a,b,1\n7,a,b,1\n")
    assert [everything(s, "user").ravel().tolist() for s in sets_of(train, test=test).values()] == [
        [2, 1, 2],
        [0, 2],
    ]
    layers = [{"type": "embedding", "vocabulary": 2, "units": 1}, {"type": "mse"}]
    assert "a.csv, row 2, column 'user': 2 is out of range" in fault(layers, train)
    assert "`vocabulary: 3`" in fault(layers, train)


def test_adult_as_it_comes(shared_data):
    train = {
        "path": str(shared_data / "adult/adult.data.gz"),
        "label": -1,
        "categorical": {"c": [1, 3, 5, 6, 7, 8, 9, 13]},
    }
    sets = sets_of(train, test={"path": str(shared_data / "adult/adult.test.gz")})
    assert [(len(s), everything(s, "label").sum()) for s in sets.values()] == [(32561, 7841), (16281, 3846)]
    assert [len(np.unique(everything(s, "c"))) for s in sets.values()] == [102, 101]
