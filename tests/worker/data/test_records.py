import os
import struct
from pathlib import Path

import lmdb
import numpy as np
import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec
from pscluster.worker.data.fetch import gather
from pscluster.worker.data.formats import records
from pscluster.worker.data.formats.stores import Lmdb
from pscluster.worker.data.formats.write import (
    datum,
    numbered,
    singa_record,
    write_kvfile,
    write_lmdb,
    write_mean,
)
from pscluster.worker.data.one_set import glance
from pscluster.worker.proto.schema import CAFFE, SINGA
from tests.worker.data.conftest import everything, objection, picture, pixels, sets_of
from tests.worker.data.rig import prepared

X = pixels(7, 3, 6, 5)


def store(values, name="a_lmdb", **options):
    (write_lmdb if name.endswith("lmdb") else write_kvfile)(name, numbered(values))
    return {"path": name, **options}


def datums(samples=X, name="a_lmdb", **options):
    return store((datum(x, i) for i, x in enumerate(samples)), name, **options)


def test_the_walk_finds_what_the_lmdb_library_does():
    random = np.random.default_rng(0)
    with lmdb.open("db", map_size=1 << 28, sync=False) as database:
        for _ in range(3):  # Deletions and overwrites leave free pages, and either header in force.
            with database.begin(write=True) as transaction:
                for key in random.integers(0, 3000, 1500):
                    transaction.put(
                        b"k" * (key % 150) + b"%d" % key, random.bytes(random.choice([0, 9, 700, 9000]))
                    )
                for key, _ in list(transaction.cursor())[::7]:
                    transaction.delete(key)
            with database.begin() as transaction:
                expected = [value for _, value in transaction.cursor()]
            file = gather.File(Path("db/data.mdb"))
            assert [file.read(offset, size) for offset, size, _ in Lmdb(file)] == expected
        assert database.stat()["depth"] >= 3


def test_the_writers_agree_with_protobuf():
    raw, floats = CAFFE.Datum.FromString(datum(X[0], -2)), CAFFE.Datum.FromString(datum(X[0] / 2))
    assert (raw.channels, raw.height, raw.width, raw.label, raw.data) == (3, 6, 5, -2, X[0].tobytes())
    assert list(floats.float_data) == (X[0] / 2).ravel().tolist()
    record = SINGA.Record.FromString(singa_record(X[0], 4))
    assert (list(record.shape), record.label, record.pixel) == ([3, 6, 5], 4, X[0].tobytes())


def caffe(**fields):
    return CAFFE.Datum(channels=3, height=6, width=5, **fields).SerializeToString()


def packed(values):
    return b"\x32" + bytes([values.size * 4]) + values.astype("<f4").tobytes()


SPELLINGS = {
    "pixels": (lambda x, y: caffe(data=x.tobytes(), label=y), {}),
    "floats": (lambda x, y: caffe(float_data=x.ravel(), label=y), {}),
    "packed in pieces": (lambda x, y: caffe(label=y) + b"".join(map(packed, x)), {}),
    "unknown fields": (lambda x, y: b"\x62\x02ab" + datum(x, y) + b"\x69" + bytes(8), {}),
    "mixed": (lambda x, y: datum([x, x / 1, picture(x[::-1])][y % 3], y), {}),
    "png": (lambda x, y: datum(picture(x[::-1]), y), {}),
    "png as rgb": (lambda x, y: datum(picture(x), y), {"color": "rgb"}),
    "singa in lmdb": (singa_record, {"records": "singa"}),
    "kvfile": (singa_record, {"name": "a.bin"}),
    "kvfile of floats": (lambda x, y: singa_record(x / 1, y), {"name": "a.bin"}),
    "kvfile without shapes": (
        lambda x, y: SINGA.Record(pixel=x.tobytes(), label=y).SerializeToString(),
        {"name": "a.bin", "shape": [3, 6, 5]},
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_records(spelling):
    write, options = SPELLINGS[spelling]
    source = store((write(x, y - 1) for y, x in enumerate(X)), **options)
    data = sets_of(source)["train"]
    np.testing.assert_array_equal(prepared(data, [5, 0, 5]), X[[5, 0, 5]].astype("f4"), strict=True)
    assert everything(data, "label").ravel().tolist() == list(range(-1, 6))
    seen = glance(DataSpec(train=source), "train")
    assert (seen.forms["data"].stored, seen.samples in (6, 7)) == ((3, 6, 5), True)


@pytest.mark.parametrize("compiled", [False, True])
def test_large_records_are_read_on_threads_and_a_shrunken_file_is_an_error(compiled, monkeypatch):
    monkeypatch.setattr(gather, "_WORTH_COMPILING", 0 if compiled else 1 << 60)
    monkeypatch.setattr(gather, "_THREAD_BYTES", 1)
    x = pixels(9, 3, 64, 64)
    data, out = sets_of(datums(x))["train"], np.empty_like(x)
    data.read(np.arange(9)[::-1], {"data": out})
    np.testing.assert_array_equal(out, x[::-1])
    os.truncate("a_lmdb/data.mdb", 50_000)
    with pytest.raises(InputError, match="is truncated"):
        data.read(np.arange(9), {"data": out})


def test_an_index_is_kept_until_its_file_changes(monkeypatch):
    made, real = [], records._write_index
    monkeypatch.setattr(records, "_write_index", lambda *given: made.append(1) or real(*given))
    Path("set").mkdir()
    source = store(map(singa_record, X), "set/shard.dat") | {"path": "set", "format": "kvfile"}
    assert [len(sets_of(source)["train"]) for _ in range(2)] == [7, 7] and len(made) == 1
    os.truncate("set/shard.dat", os.path.getsize("set/shard.dat") - 3)
    assert len(sets_of(source)["train"]) == 6
    assert len(list(Path("cache/indexes").glob("*/[!.]*"))) == 1


@pytest.mark.parametrize("mean", ["m.binaryproto", "m.bin", "m.npy", "m.txt"])
def test_preparation(mean):
    values = pixels(3, 6, 5, seed=1) / 4
    if mean == "m.txt":
        Path(mean).write_text(",".join(map(str, values.ravel())) + "\r\n", "utf-8-sig")
    else:
        write_mean(mean, values)
    train = datums(mean=mean, std=[1, 2, 4], scale=0.5, crop=[4, 2], mirror=True)
    tests = {"val": {"path": "a_lmdb", "corner": "top_left", "samples": 3, "every": 9, "start": 2}}
    sets = sets_of(train, test={"path": "a_lmdb"}, tests=tests)
    expected = (X - values) / np.array([1, 2, 4])[:, None, None] * 0.5
    np.testing.assert_array_equal(everything(sets["test"]), expected[..., 1:5, 1:3])
    np.testing.assert_array_equal(everything(sets["val"]), np.roll(expected, -2, 0)[..., :4, :2])
    assert [data.forms["data"].random for data in sets.values()] == [True, False, False]
    val = sets["val"].source
    assert sets["train"].forms["data"].dtype == np.uint8
    assert (val.samples, val.batch, val.every, val.first) == (3, None, 9, None)
    assert not sets_of(train, holdout=0.3)["test"].forms["data"].random


def test_records_of_differing_sizes_are_cropped_all_over():
    images = [np.arange(h * w, dtype=np.uint8).reshape(1, h, w) for h, w in ((4, 6), (3, 3), (7, 4))]
    sets = sets_of(datums(images, crop=3), test={"path": "a_lmdb"})
    assert (sets["train"].varies, sets["test"].varies) == (True, False)
    assert everything(sets["test"])[:, 0, 0, 0].tolist() == [1, 0, 8]
    corners, out, alone = set(), np.empty((3, 1, 3, 3), np.uint8), np.empty((1, 1, 3, 3), np.uint8)
    for draw in range(60):
        sets["train"].read(np.arange(3), {"data": out}, draw)
        sets["train"].read(np.array([2]), {"data": alone}, draw)
        top, left = divmod(int(out[0, 0, 0, 0]), 6)
        assert (out[0] == images[0][:, top : top + 3, left : left + 3]).all() and (out[2] == alone).all()
        corners.add((top, left))
    assert len(corners) == 8


def edited(source, file, edit):
    Path(file).write_bytes(edit(Path(file).read_bytes()))
    return source


def folder(name, *files):
    Path(name).mkdir()
    for file in files:
        Path(name, file).touch()
    return {"path": name, "format": "lmdb"}


def mean(values, edit=bytes):
    write_mean("m.binaryproto", values)
    return edited(datums(mean="m.binaryproto"), "m.binaryproto", edit)


MDB, ODD = "a_lmdb/data.mdb", [X[0], X[1, :, :4]]


@pytest.mark.parametrize("record", [datum, singa_record])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_an_lmdb_tells_whose_records_it_holds(record, dtype):
    source = store(record(x, 1) for x in X.astype(dtype))
    assert np.array_equal(everything(sets_of(source)["train"]), X)


BAD = {
    "data.mdb is truncated": lambda: edited(datums(pixels(4, 3, 64, 64)), MDB, lambda b: b[:-6000]),
    "is not an LMDB": lambda: edited(datums(), MDB, lambda b: b"<html>" * 99),
    "is a LevelDB": lambda: folder("db", "CURRENT", "MANIFEST-000002"),
    "has no data.mdb": lambda: folder("db"),
    "holds no records": lambda: datums([]),
    "record 1 (counting from 0) has a field of 90 bytes": lambda: store([datum(X[0]), datum(X[1])[:-9]]),
    "has the shape [3, 6, 5] and 4 values": lambda: store([caffe(data=b"abcd")]),
    "set `records: singa`": lambda: store(map(singa_record, X)) | {"records": "caffe"},
    "record 0 (counting from 0), value 0: nan": lambda: datums(X * np.nan),
    "record 0 (counting from 0) is not an image": lambda: datums([b"%!PS-Adobe-3.0"]),
    "record 0 (counting from 0) is truncated": lambda: datums([picture(pixels(3, 99, 99), "JPEG")[:-900]]),
    "set `color`": lambda: datums([picture(X[0]), picture(X[0, :1])]),
    "record 1 (counting from 0) has the shape [3, 4, 5]": lambda: datums(ODD),
    "record 1 (counting from 0) is only 4": lambda: datums(ODD, crop=5),
    "resize: a_lmdb holds raw records": lambda: datums(resize=4),
    "a.bin is not a kvfile": lambda: edited(store([b"x"], "a.bin"), "a.bin", lambda b: b"\xff" * 99),
    "a value claims 1,099,511,627,776 bytes": lambda: edited(
        store(map(singa_record, X), "a.bin"), "a.bin", lambda b: b + struct.pack("<QcQ", 1, b"k", 2**40)
    ),
    "mean: m.binaryproto is truncated": lambda: mean(X[0], lambda b: b[:-5]),
    "mean: m.binaryproto has the shape [1, 6, 5, 3]": lambda: mean(X[0].transpose(1, 2, 0)),
    "mean: there are 2 values": lambda: datums(mean=[1, 2]),
    "extra.m: b_lmdb/data.mdb has 2 samples": lambda: datums(extra={"m": datums(X[:2], "b_lmdb")}),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_store_is_refused(message):
    assert message in objection(BAD[message]())


@pytest.mark.parametrize("name", ["a_lmdb", "a.bin"])
def test_random_damage_is_refused_or_harmless(name):
    write = datum if name == "a_lmdb" else singa_record
    source = store((write(x) for x in [*X, *(X / 2)] * 3), name)
    file, random = Path(MDB if name == "a_lmdb" else name), np.random.default_rng(0)
    sound, refused = file.read_bytes(), 0
    for _ in range(100):
        damaged = np.frombuffer(sound, np.uint8).copy()
        # The pages' heads are where the structure is.
        places = random.integers(0, len(sound), 8) // 4096 * 4096 + random.integers(0, 140, 8)
        damaged[places[: random.integers(1, 8)] % len(sound)] = random.integers(0, 256)
        file.write_bytes(damaged[: len(sound) if random.random() < 0.8 else random.integers(len(sound))])
        try:
            everything(sets_of(source)["train"])
        except InputError:
            refused += 1
    assert refused > 20
