"""The parts of local and async mode that need no process."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Model, Sync, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Seat, View
from pscluster.common.spec.load import load_job
from pscluster.common.spec.sync import SyncSpec
from pscluster.psserver.shard.async_order import AsyncOrder
from pscluster.worker.protocol.window import Window
from pscluster.worker.runtime.flat_optimizer import FlatOptimizer, HostArithmetic
from pscluster.worker.runtime.session import Turn
from pscluster.worker.training.batch_split import BatchSplit
from tests.psserver.coordinator.rig import member

MODEL = Model((TensorSpec("w", (), lr_mult=3),), "sgd", 50, 30)


def view_of(shares, grouped=False):
    seats = tuple(Seat(member(f"w{i}"), 1, share, group=i * grouped) for i, share in enumerate(shares))
    return View(1, seats, (Seat(member("s0"), 1),), ((0,),), 1024, "")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, [0.55, 0.025]), ({"nesterov": False}, [0.7, 0.25]), ({"outer": "average"}, [0.7, 0.4])],
)
def test_the_published_example_of_block_momentum(keys, expected):
    sync = SyncSpec(mode="local", **keys)
    outer = FlatOptimizer(sync.declare(MODEL), HostArithmetic())
    outer.version.weights[0], outer.gradient[0] = 1, (0.2 + 0.4) / 2
    for value in expected:
        outer.apply((sync.outer_step(2).options,), ())
        assert outer.version.weights[0] == pytest.approx(value, abs=1e-6)


@given(
    shares=st.lists(st.integers(1, 20), min_size=1, max_size=5),
    period=st.integers(1, 60),
    short=st.booleans(),
)
def test_every_sample_of_a_period_is_used_once(shares, period, short):
    model, view = replace(MODEL, sync=Sync("local", period=period)), view_of(shares)
    count, used = 2 if short else 30, Counter()
    turn = Turn(replace(view, sync=model.sync), 0, None, None, 0)
    for seat in view.workers:
        work = BatchSplit(model, seat.member.id, lambda view: list(view.workers), lambda *_: count)
        used.update((own.batch, at) for own in [*work.of(turn), *work.after(turn)] for at in own.positions)
    assert used == Counter((batch, at) for batch in range(50) for at in range(count))


def test_a_slower_worker_takes_fewer_steps_of_the_same_size():
    model, view = replace(MODEL, sync=Sync("local", period=10)), view_of([14, 14, 2])
    works = [BatchSplit(model, f"w{i}", lambda view: list(view.workers), lambda *_: 30) for i in range(3)]
    pieces = [work.of(Turn(replace(view, sync=model.sync), 20, None, None, 20)) for work in works]
    assert [len(own) for own in pieces] == [14, 14, 2]
    assert {len(piece.positions) for own in pieces for piece in own} == {10}


@given(groups=st.integers(1, 6), bound=st.none() | st.integers(0, 3), random=st.randoms())
def test_every_batch_is_applied_once_in_any_order_and_across_views(groups, bound, random):
    model, view = replace(MODEL, sync=Sync("async", staleness=bound)), view_of([30] * groups, grouped=True)
    applied, pending, sequencer = [], (), None
    while len(applied) < model.steps:
        if sequencer is None or random.random() < 0.1:
            sequencer, clocks = AsyncOrder(model, view, len(applied), pending), Counter()
            working = {handout.group: handout.batch for handout in sequencer.handouts}
        group = random.choice(sorted(working))
        assert bound is None or clocks[group] - min(clocks[other] for other in working) <= bound
        order = sequencer.offer("s0", m.Offer(1, group, 0.0))
        assert sequencer.applied("s0", m.Applied(1, order.step)) is None
        applied.append(working.pop(group))
        clocks[group] += 1
        pending = order.pending
        working |= {handout.group: handout.batch for handout in order.handouts}
    assert sorted(applied) == list(range(model.steps))
    assert working == dict.fromkeys(range(groups)), "every group gets the last version"


@pytest.mark.parametrize(("round_trip", "low", "high"), [(0.0002, 1, 1.01), (0.02, 2.7, 6), (0.1, 12.7, 26)])
def test_the_window_grows_to_fill_a_long_link_and_no_further(round_trip, low, high):
    window, size, rate = Window(1 << 20), 1 << 18, 125e6
    push, now, free_at, credits = m.Send("s", None, [np.empty(size // 4, np.float32)]), 0.0, 0.0, []
    released = sum(len(window.add(push, now)) for _ in range(1000))
    while released or credits:
        for _ in range(released):
            free_at = max(free_at, now) + size / rate
            credits.append(free_at + round_trip)
        now = credits.pop(0)
        released = len(window.credit(size, now))
    assert low <= window.size / 2**20 <= high
    assert now < 1000 * size / rate + 6 * round_trip


REFUSED = {
    "sync.period=8": "sync.period: belongs to `mode: local`",
    "sync.mode=local sync.staleness=2": "sync.staleness: in local mode it needs `overlap: true`",
    "sync.overlap=true": "sync.overlap: belongs to `mode: local`",
    "sync.mode=local sync.overlap=true sync.outer=elastic": "elastic averaging cannot overlap",
    "sync.mode=local sync.overlap=true sync.reset_momentum=true": "never reset",
    "sync.mode=local sync.outer=average sync.outer_momentum=0.5": "has no outer_momentum",
    "sync.mode=local sync.outer=elastic sync.outer_lr=2": "at most 1",
    "sync.mode=local sync.period=0": "sync.period",
    "sync.exact_steps=10": "every step is exact without a codec",
    "sync.codec=onebit sync.exact_steps=800": "would never be used",
    "sync.mode=local sync.period=500 sync.codec=bf16 sync.exact_steps=600": "would never be used",
    "sync.mode=local sync.period=800 sync.codec=onebit": "sync.period: 800 steps are a single push",
    "sync.codec=1bit": "onebit",
    "sync.codec=bf16 cluster.workers=1 cluster.servers=0": "nobody to sync with",
    "sync.mode=async cluster.balance=on": "own pace",
    "sync.mode=async data.local=true": "use `mode: local`",
    "sync.mode=async sync.group_size=65": "shares one batch",
}


@pytest.mark.parametrize("settings", REFUSED)
def test_a_combination_that_makes_no_sense_is_refused(settings):
    with pytest.raises(InputError, match=REFUSED[settings]):
        load_job("digits", settings.split())
