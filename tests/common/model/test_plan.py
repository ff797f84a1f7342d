import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pscluster.common.model.plan import GRAIN, LINE, MAX_CHUNKS, Layout, Plan, Readiness
from pscluster.common.model.tensors import TensorSpec
from pscluster.common.protocol.view import Seat, cut
from tests.psserver.coordinator.rig import member

shapes = st.lists(st.lists(st.integers(0, 40), max_size=3).map(tuple), min_size=1, max_size=6)


def tensors_of(shapes):
    return [TensorSpec(f"t{index}", shape) for index, shape in enumerate(shapes)]


@given(shapes)
def test_segments_cover_each_value_once(shapes):
    plan = Plan(tensors_of(shapes), GRAIN)
    flat = np.arange(plan.size)
    pieces = [[] for _ in shapes]
    for chunk in plan.chunks:
        for segment in plan.segments[chunk]:
            assert segment.start % LINE == 0 and segment.padded_stop <= plan.length(chunk)
            assert segment.offset == len(pieces[segment.tensor])
            pieces[segment.tensor] += flat[plan.span(chunk)][segment.start : segment.stop].tolist()
    assert pieces == [view.ravel().tolist() for view in plan.split(flat)]
    assert sum(map(plan.length, plan.chunks)) == plan.size


@given(shapes, st.randoms())
def test_each_chunk_is_ready_once_after_its_last_tensor(shapes, random):
    plan = Plan(tensors_of([*shapes, (1,)]), GRAIN)
    readiness, finished, ready = Readiness(plan), set(), []
    for tensor in random.sample(range(len(plan.tensors)), len(plan.tensors)):
        finished.add(tensor)
        for chunk in readiness.finish(tensor):
            assert {segment.tensor for segment in plan.segments[chunk]} <= finished
            ready.append(chunk)
    assert sorted(ready) == list(plan.chunks)


def test_empty_and_scalar_tensors():
    plan = Plan(tensors_of([(0, 3), (), (2,)]), GRAIN)
    assert [view.shape for view in plan.split(np.zeros(plan.size))] == [(0, 3), (), (2,)]
    assert [(s.tensor, s.stop - s.start) for s in plan.segments[0]] == [(1, 1), (2, 2)]
    assert [list(chunks) for chunks in plan.chunks_of] == [[], [0], [0]]


def test_a_5_gb_tensor_is_planned_without_being_allocated():
    tensors = tensors_of([(50_000, 25_000), (10,)])
    tracemalloc.start()
    try:
        plan = Plan(tensors, Layout(tensors).chunk_values(4, 256 << 10))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    assert len(plan.chunks) <= MAX_CHUNKS and plan.values % GRAIN == 0
    assert sum(s.stop - s.start for segments in plan.segments for s in segments) == 1_250_000_010


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(sum), st.integers(0, 300))
def test_cuts_tile_the_batch_in_proportion(shares, count):
    seats = [Seat(member(f"w{index}"), 1, share) for index, share in enumerate(shares)]
    parts = [cut(seats, seat.member.id, count) for seat in seats]
    assert [position for part in parts for position in part] == list(range(count))
    assert all(
        abs(len(part) - count * seat.share / sum(shares)) < 1 for part, seat in zip(parts, seats, strict=True)
    )
    assert [len(cut(seats, seat.member.id, sum(shares))) for seat in seats] == shares
    assert not cut(seats, "a stranger", count)
