import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.worker.data.conftest import everything, objection, sets_of
from tests.worker.data.rig import prepared

X = np.random.default_rng(0).normal(size=(9, 2, 3, 4)).astype("f4")
KEYS = np.arange(9)[:, None] - 2**62


def save(name="a.h5", options=None, **datasets):
    with h5py.File(name, "w") as file:
        for key, values in datasets.items():
            if isinstance(values, np.ndarray):
                file.create_dataset(key, data=values, **(options or {}))
            else:
                file[key] = values
    return {"path": name}


def test_a_list_of_files_plain_and_compressed():
    save("a.h5", x=X[:4], y=np.arange(4.0), key=KEYS[:4], notes=np.array([b"unused"]))
    save("b c.h5", {"compression": "gzip"}, x=X[4:].astype(">f8"), y=np.arange(4.0, 9), key=KEYS[4:])
    Path("list.txt").write_bytes(b"a.h5\r\n\r\nb c.h5")
    source = {"path": "list.txt", "datasets": {"data": "x", "label": "/y", "key": "key"}, "scale": 2}
    data, rows = sets_of(source)["train"], [8, 0, 4, 3]
    np.testing.assert_array_equal(prepared(data, rows), X[rows] * 2, strict=True)
    np.testing.assert_array_equal(prepared(data, rows, "key"), KEYS[rows], strict=True)
    assert everything(data, "label").ravel().tolist() == list(range(9))


def made(create):
    with h5py.File("a.h5", "w") as file:
        create(file)
    return {"path": "a.h5"}


def cut():
    source = save(data=X)
    os.truncate("a.h5", os.path.getsize("a.h5") - 100)
    return source


BAD = {
    "a.h5 is truncated": cut,
    "links are not followed": lambda: save(data=h5py.ExternalLink(save("b.h5", data=X)["path"], "data")),
    "in other files": lambda: made(lambda f: f.create_dataset("data", (4,), "u1", external=[("b", 0, 4)])),
    "claims 4,000,000,000,000 bytes": lambda: made(
        lambda f: f.create_dataset("data", (10**9, 1000), "f4", chunks=True)
    ),
    "with a plugin's filter": lambda: made(
        lambda f: f.create_dataset("data", (4,), "u1", compression=32001, allow_unknown_filter=True)
    ),
    "has no data set 'x'; it has data": lambda: save(data=X) | {"datasets": ["x"]},
    "8 samples in 'label' and 9 in 'data'": lambda: save(data=X, label=np.zeros(8)),
    "data set 'data', row 0 (counting from 0), value 0: nan": lambda: save(data=X * np.nan),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused(message):
    assert message in objection(BAD[message]())
