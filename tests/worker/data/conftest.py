import io
import struct

import numpy as np
import pytest
from PIL import Image

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec
from pscluster.common.spec.validate import validate
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.data.inspect import inspect_data
from pscluster.worker.data.samples.label_checks import check_classes, check_targets
from pscluster.worker.data.sources import read_tables
from tests.worker.data.rig import open_data, prepared


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test works in its own folder, with its own cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PSCLUSTER_CACHE", str(tmp_path / "cache"))


def idx_bytes(array):
    code = {"u1": 0x08, "i4": 0x0C, "f4": 0x0D}[array.dtype.str[1:]]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def read(train, outputs=3, classification=True, **others):
    """What a launch and a worker do. Returns the info, and all of each set as (x, y)."""
    spec = validate(DataSpec, {"train": train, **others})
    info = inspect_data(spec)
    for table in read_tables(spec).values():
        if classification:
            check_classes(table, "label", outputs)
        else:
            check_targets(table, "label")
    sets = open_data(spec, info, classification)
    return info, *(None if part is None else part.take(np.arange(len(part))) for part in sets)


def sets_of(train, **others):
    spec = validate(DataSpec, {"train": train, **others})
    return open_sets(spec, inspect_data(spec))


def everything(data, name="data"):
    return prepared(data, np.arange(len(data)), name)


def objection(train, **others):
    """Of the files alone, whatever the model."""
    with pytest.raises(InputError) as caught:
        sets_of(train, **others)
    return f"{'.'.join(map(str, caught.value.key))}: {caught.value}"


def picture(pixels, kind="PNG", **options):
    """The file of an image [C, H, W]."""
    file = io.BytesIO()
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(file, kind, **options)
    return file.getvalue()


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def refusal(train, **others):
    with pytest.raises(InputError) as caught:
        read(train, **others)
    assert caught.value.key[0] == "data"
    return str(caught.value)
