"""Rows in memory and on disk, the frames that they travel in, and the memory that they may take."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Model, TableSpec, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Member, Seat, Stamp, View
from pscluster.common.stored import table_files as files
from pscluster.common.stored.table_files import BucketReader, StoredTable, TableWriter
from pscluster.common.tables import frames
from pscluster.common.tables.gradient import Gradient, KeyedRows, distinct
from pscluster.common.tables.table import RowTable
from pscluster.common.tables.terms import TableOptions, bucket_chunks, buckets_of, initial_rows, keys_of
from pscluster.psserver.coordinator.view_change import ViewChange
from pscluster.psserver.shard.machine import Shard

SPEC = TableSpec("t", 3, "sgd", 0.5, 1.0)
KEYS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-30, 30), max_size=40)


def subtract(table, keys, value):
    gradients = np.full((len(keys), table.spec.dim), value, np.float32)
    return table.update(keys, table.buckets_of(keys), gradients, TableOptions(1.0), 1, 1.0)


@given(st.lists(st.tuples(KEYS, st.booleans()), max_size=8))
def test_a_table_is_a_dictionary_whose_last_update_can_be_undone(steps):
    table, known = RowTable(SPEC, 7, 3), {}
    every = np.array([key for keys, _ in steps for key in keys], np.int64)
    first = dict(zip(every.tolist(), initial_rows(SPEC, 7, every), strict=True))
    for given_keys, undone in steps:
        keys, places = distinct(np.array(given_keys, np.int64))
        assert keys.tolist() == list(dict.fromkeys(given_keys)) and keys[places].tolist() == given_keys
        undo = subtract(table, keys, 0.25)
        if undone:
            table.undo(undo, range(3))
        else:
            known |= {key: known.get(key, first[key]) - np.float32(0.25) for key in keys.tolist()}
        assert table.read(every, table.buckets_of(every)).tolist() == [
            known.get(key, first[key]).tolist() for key in every.tolist()
        ]
        for bucket in range(3):
            assert set(buckets_of(keys_of(table.records(bucket)), 3)) <= {bucket}
        assert table.sizes.sum() == len(known)


def test_keys_whose_hashes_agree_keep_their_own_rows():
    """Of 400,000 keys in one bucket, some twenty pairs share all 32 bits that the index knows."""
    table, keys = RowTable(TableSpec("t", 1, "sgd", 0.0), 0, 1), np.arange(400_000) << 32
    for half in (keys[::2].copy(), keys):
        table.update(
            half, table.buckets_of(half), (half[:, None] >> 32).astype("f4"), TableOptions(1.0), 1, -1.0
        )
    assert np.array_equal(
        table.read(keys, table.buckets_of(keys))[:, 0], (keys >> 32) * np.resize([2, 1], len(keys))
    )
    assert table.sizes[0] == len(keys)
    table.clear(0)
    assert table.nbytes == 0


def test_first_values_are_near_normal_and_depend_on_seed_name_and_key():
    rows = initial_rows(SPEC, 0, np.arange(50_000))
    assert (rows.mean(), rows.std()) == pytest.approx((1.0, 0.5), abs=0.005)
    assert np.abs(np.corrcoef([*rows[1:].T, *rows[:-1].T]) - np.eye(6)).max() < 0.02
    for spec, seed in ((SPEC, 1), (TableSpec("u", 3, "sgd", 0.5, 1.0), 0)):
        assert (
            abs(np.corrcoef(rows.ravel(), initial_rows(spec, seed, np.arange(50_000)).ravel())[0, 1]) < 0.02
        )


def test_arrays_beyond_one_frame_travel_in_several(monkeypatch):
    monkeypatch.setattr(frames, "FRAME_VALUES", 4)
    rows = KeyedRows(np.array([-1, 2**63 - 1, 0x7FF0_0001_7F80_0001]), np.arange(9, dtype="f4").reshape(3, 3))
    sent = Gradient([rows], (tuple(TableOptions(1.0)),))
    arrays = [array.copy() for array in sent.frames()]
    assert list(map(len, arrays)) == [4, 2, 4, 4, 1]
    (found,) = Gradient.read([SPEC], sent.counts, sent.options, arrays).rows
    assert found.keys.tolist() == rows.keys.tolist() and found.values.tolist() == rows.values.tolist()


@pytest.fixture
def stored(tmp_path):
    spec = TableSpec("t", 2, "adam")
    table = RowTable(spec, 0, 2)
    subtract(table, np.arange(-50, 50), 1.0)
    writer = TableWriter(tmp_path, spec, 0, with_state=True)
    for bucket in range(2):
        writer.write(table.records(bucket))
    writer.finish()
    return table


def test_stored_rows_come_back_in_any_number_of_buckets(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SCANNED_KEYS", 16)
    reader, found = BucketReader(tmp_path, stored.spec, 7), []
    for bucket in range(7):
        start = 0
        while start is not None:
            records, start = reader.read(bucket, start, 70)
            assert len(records) <= 2 and set(buckets_of(keys_of(records), 7)) <= {bucket}
            found += map(bytes, records)
    assert sorted(found) == sorted(bytes(record) for own in range(2) for record in stored.records(own))
    keys = np.arange(-60, 60)
    assert np.array_equal(
        StoredTable(tmp_path / "t").lookup(keys), stored.read(keys, stored.buckets_of(keys))
    )


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("rows.npy", lambda data: data[:-4], "is damaged"),
        ("keys.npy", lambda data: b"", "is damaged"),
        ("table.json", lambda data: b"[]", "is damaged"),
        ("table.json", lambda data: data.replace(b"100", b"99"), "keys.npy does not fit"),
        ("table.json", lambda data: json.dumps({"format": 2}).encode(), "has format 2; .* Upgrade it"),
    ],
)
def test_a_damaged_export_is_refused(stored, tmp_path, name, damage, words):
    path = tmp_path / "t" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=words):
        StoredTable(tmp_path / "t")


MODEL = Model((TensorSpec("w", (4,)),), "sgd", 9, 1, tables=(SPEC,))


def view_of(placement):
    worker, *servers = (Seat(Member(n, n, "worker" if n == "w" else "server", "h", 0), 1, 1) for n in "wab")
    return View(1, (worker,), tuple(servers), placement, 1024, MODEL.digest)


def test_a_step_is_done_again_rather_than_a_bucket_copied():
    view = view_of(((0, 1), (1, 0)))
    first, second = bucket_chunks(MODEL, view)
    for lagging, step in (((first,), 4), ((), 5)):
        change = ViewChange(view, MODEL, Plan(MODEL.tensors, 1024))
        change.published()
        for server, lacks in (("a", ()), ("b", lagging)):
            newest = tuple({0, first, second} - set(lacks))
            versions = (Stamp(4, 1), (0, first, second)), (Stamp(5, 1), newest)
            change.holding(server, m.Holding(1, versions), halting=False)
        assert (change.stamp.step, change.copied) == (step, 0)


def test_a_server_refuses_rows_that_are_not_its_own_or_do_not_fit():
    view = view_of(((1,), (0,)))
    shard, keys = Shard(view.servers[0].member), np.arange(20)
    shard.handle(m.COORDINATOR, m.Prepare(view, MODEL), [])
    shard.handle(m.COORDINATOR, m.Restore(1, Stamp(0, 1), {}), [])
    own, options = keys[buckets_of(keys, 2) == 1][:2], (tuple(TableOptions(1.0)),)
    good = Gradient([KeyedRows(own, np.ones((2, 3), "f4"))], options).frames()
    for sender, message, arrays in [
        ("w", m.Lookup(1, 1, (20,)), frames.to_frames([keys])),
        ("w", m.Lookup(1, 1, (2**60,)), good[:1]),
        ("w", m.Lookup(1, 1, ()), []),
        ("b", m.Lookup(1, 1, (2,)), good[:1]),
        ("w", m.Scan(1, 1, 0, 0, 0), []),
        ("w", m.PushRows(1, 0, 1, (2,), options), good[:1]),
        ("w", m.PushRows(1, 0, 1, (2,), ((),)), good),
        ("w", m.PushRows(1, 1, 1, (2,), options), good),
        ("b", m.ForwardRows(1, 0, (2,), options, 1, ()), good),
        ("b", m.FetchRows(1, Stamp(0, 1), 1, 5, 0), []),
    ]:
        with pytest.raises(m.Refused):
            shard.handle(sender, message, arrays)
    assert [send.message.step for send in shard.handle("w", m.PushRows(1, 0, 1, (2,), options), good)] == [1]
    assert shard.keeper.figures()[0][0] == 2
