"""The costs of an exchange, and the setting that follows from them."""

import itertools

import pytest
from msgspec.structs import replace

from pscluster.common.codec.registry import CODECS
from pscluster.common.codec.runs import PackedLayout
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import TensorSpec
from pscluster.psserver.coordinator.auto.costs import packed_bytes
from pscluster.psserver.coordinator.auto.ladder import (
    EXACT,
    FEWEST_ROUNDS,
    LADDER,
    Situation,
    choose,
    in_words,
    rung_of,
)
from tests.psserver.coordinator.auto.rig import GPT, costs_of, link

SIZE = 4 * 10_800_000
SYNC_ONLY = tuple(rung for rung in LADDER if rung.mode == "sync")


def chosen(link, compute=0.1, steps=2400, ladder=LADDER, model=GPT):
    return choose(Situation(costs_of(model), link, compute, steps, ladder))


@pytest.mark.parametrize(
    ("layout", "codec", "models"),
    [
        ({}, "none", 2 * 3 / 4),
        ({"hosts": 8}, "bf16", 7 / 8),
        ({"apart": 4}, "none", 1),
        ({"apart": 2}, "none", 2),
        ({"copies": 2}, "none", 2 * 3 / 4 + 1 / 4),
        ({"copies": 2}, "bf16", 3 / 4 + 1.5 / 4),
        ({"hosts": 1}, "none", 0),
    ],
)
def test_the_busiest_card_carries_what_the_docs_say(layout, codec, models):
    assert costs_of(**layout).card_bytes[codec] == pytest.approx(models * SIZE)


@pytest.mark.parametrize("codec", [name for name, codec in CODECS.items() if codec.packs])
def test_the_packed_size_is_near_the_real_one(codec):
    tensors = TensorSpec("a", (900, 700)), TensorSpec("b", (700,)), TensorSpec("c", (9000,), "buffer")
    real = 4 * PackedLayout(Plan(tensors, 1 << 17), codec).offsets[-1]
    assert packed_bytes(tensors, codec) == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize(("slow", "least"), [(link(100, 20), 0.92), (link(10, 50), 0.8)])
def test_a_slow_link_gets_the_shortest_period_that_hides(slow, least):
    sync, reason, computing = chosen(slow)
    seconds = costs_of().exchange(sync.codec, slow)
    assert sync.mode == "overlap" and computing >= least
    assert seconds <= 0.1 * sync.stride < seconds + 0.1
    assert str(slow) in reason and f"behind {sync.stride} steps" in reason


def test_longer_steps_allow_a_more_exact_setting():
    found = [in_words(chosen(link(1000), compute).sync) for compute in (6, 3, 1.5, 0.5)]
    assert found[:3] == ["sync, exact", "sync, bf16", "sync, int8"]
    assert found[3].startswith("local, overlapped, period 4")


def test_a_slower_link_never_gets_a_more_exact_setting():
    syncs = [chosen(link(1e5 / 1.2**power)).sync for power in range(70)]
    ranks = [(rung_of(sync), sync.stride) for sync in syncs]
    assert syncs[0] == EXACT and all(a <= b for a, b in itertools.pairwise(ranks))


def test_a_small_model_on_a_lan_stays_exact_however_short_its_steps_are():
    small = replace(GPT, tensors=(TensorSpec("weight", (50_000,)),))
    assert chosen(link(10_000), compute=1e-4, model=small).sync == EXACT


def test_no_codec_is_taken_where_packing_costs_more_than_it_saves():
    assert chosen(link(22_000), ladder=SYNC_ONLY, compute=0.01).sync == EXACT
    assert chosen(link(1000, 900), ladder=SYNC_ONLY, compute=9).sync == EXACT


def test_a_job_that_cannot_overlap_goes_no_further_than_int8():
    choice = chosen(link(10, 50), ladder=SYNC_ONLY)
    assert in_words(choice.sync) == "sync, int8" and choice.reason.endswith("does better")


@pytest.mark.parametrize("steps", [10, 200, 2400])
def test_a_period_stays_small_against_the_job(steps):
    sync = chosen(link(1, 50), steps=steps).sync
    assert sync.mode == "sync" if steps == 10 else sync.stride == steps // FEWEST_ROUNDS > sync.staleness


def test_the_first_choice_is_exact_on_a_fast_link_and_costs_no_long_step_on_a_slow_one():
    huge = replace(GPT, tensors=(TensorSpec("weight", (10**9,)),))
    assert chosen(link(1000), None, model=huge).sync == EXACT
    assert chosen(link(300), None).sync.mode == "sync"
    assert chosen(link(10, 50), None).sync.mode == "overlap"
