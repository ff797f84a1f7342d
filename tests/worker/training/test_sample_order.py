from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pscluster.worker.data.samples.holdout import Holdout
from pscluster.worker.training.sample_order import BatchOrder


def epoch(order, number):
    return [order.indices(number * order.steps_per_epoch + step) for step in range(order.steps_per_epoch)]


@pytest.mark.parametrize(
    ("samples", "batch"), [(1, 4), (3, 4), (101, 25), (65536, 999), (65537, 999), (150_000, 20_000)]
)
def test_each_epoch_holds_every_sample_once(samples, batch):
    order = BatchOrder(samples, batch, 1, True)
    for number in (0, 3):
        batches = epoch(order, number)
        assert [len(part) for part in batches] == [
            min(batch, samples - at) for at in range(0, samples, batch)
        ]
        np.testing.assert_array_equal(
            np.sort(np.concatenate(batches)), np.arange(samples, dtype=np.int64), strict=True
        )


@pytest.mark.parametrize("samples", [500, 10**9])
def test_a_batch_depends_on_seed_and_step_alone(samples):
    order = BatchOrder(samples, 64, 7, True)
    for step in (900, 0, 901, 3, 900):
        batch = order.indices(step)
        np.testing.assert_array_equal(batch, BatchOrder(samples, 64, 7, True).indices(step))
        batch[:] = -1
    others = (order.indices(order.steps_per_epoch), BatchOrder(samples, 64, 8, True).indices(0))
    assert all((other != order.indices(0)).mean() > 0.9 for other in others)


def test_the_order_is_the_same_on_every_host():
    """A change here makes hosts of different releases, and resumed jobs, disagree about a step's samples."""
    assert BatchOrder(10, 64, 1, True).indices(2999)[:4].tolist() == [8, 7, 2, 0]
    assert BatchOrder(10**9, 64, 1, True).indices(2999)[:3].tolist() == [297204445, 216280027, 604582227]


def test_shuffles_are_even():
    order = BatchOrder(3, 3, 0, True)
    counts = Counter(tuple(order.indices(step)) for step in range(3000))
    assert len(counts) == 6 and min(counts.values()) > 430
    large = np.concatenate(epoch(BatchOrder(100_000, 5000, 0, True), 0))
    assert abs(np.corrcoef(large, np.arange(len(large)))[0, 1]) < 0.015
    assert abs(np.corrcoef(large[1:], large[:-1])[0, 1]) < 0.015


def test_without_shuffling_the_files_order_is_kept():
    assert [part.tolist() for part in epoch(BatchOrder(5, 2, 1, False), 1)] == [[0, 1], [2, 3], [4]]


@given(st.integers(1, 200), st.integers(1, 200))
def test_a_holdout_parts_the_rows_in_order(kept, held):
    split, rows = Holdout(kept + held, held), np.arange(kept + held)
    np.testing.assert_array_equal(split.test_rows(np.arange(held)), rows[split.is_held(rows)])
    np.testing.assert_array_equal(split.train_rows(np.arange(kept)), rows[~split.is_held(rows)])
