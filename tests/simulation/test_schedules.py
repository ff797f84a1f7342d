import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator import planner
from tests.simulation.mutants import MUTANTS, mutated
from tests.simulation.oracle import Violation
from tests.simulation.round_mutants import OF_ROUNDS
from tests.simulation.schedule import KINDS, LAST_KINDS, schedule_of
from tests.simulation.world import World

SCHEDULES, SEEDS_FOR_A_MUTANT = 400, 4000
SEEDS_WITH_TABLES, SEEDS_WITH_STATE = range(200, 310), [*range(150), 16518]
"""In the last one, the first worker gets no share, and has frozen tensors of its own."""
CONSEQUENCES = (
    "view from checkpoint",
    "step redone",
    "chunks copied",
    "eviction",
    "message lost",
    "non_finite",
    "checkpoint",
    "finished",
    "interrupted",
    "team",
    "stale push",
    "local",
    "codec bf16",
)
OF_TABLES = (
    "view from checkpoint",
    "step redone",
    "chunks copied",
    "non_finite",
    "team",
    "stale push",
    "lookup asked again",
    "step waits for the disk",
    "failed",
)
OF_STATE = (
    "view from workers",
    "view from checkpoint",
    "state from a peer",
    "state from the disk",
    "checkpoint",
    "frozen fetched",
    "frozen stored",
    "drifted",
    "thawed",
    "extended",
    "packed mean",
    "own initial weights",
    "step redone",
    "eviction",
    "non_finite",
    "team",
    "codec bf16",
    "interrupted",
)
OF_OVERLAP = ("step between views", "patience ended", "checkpoint", "crash_worker", "crash_server")


def seen_in(seeds, **kind):
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed, **kind).run().seen
        except Exception as error:
            error.add_note(
                " ".join(["python -m tests.simulation", *map("--{}".format, kind), f"--trace {seed}"])
            )
            raise
    return seen


def test_no_schedule_violates_an_invariant():
    seen = seen_in(range(SCHEDULES))
    assert [name for name in (*KINDS, *LAST_KINDS, *CONSEQUENCES) if seen[name] < 5] == []


def test_no_schedule_violates_an_invariant_of_tables():
    seen = seen_in(SEEDS_WITH_TABLES, tables=True)
    assert [name for name in (*KINDS, *OF_TABLES) if not seen[name]] == []


def test_no_schedule_violates_an_invariant_of_workers_with_state():
    seen = seen_in(SEEDS_WITH_STATE, state=True)
    assert [name for name in (*KINDS, *LAST_KINDS, *OF_STATE) if seen[name] < 3] == []


@pytest.mark.parametrize("state", [False, True])
def test_no_schedule_violates_an_invariant_where_members_are_judged_by_their_pulses(state):
    seen = seen_in(range(80), state=state, pulses=True)
    assert [name for name in ("held the GIL", "suspect", "lose_host", "partition") if seen[name] < 3] == []


@pytest.mark.parametrize("state", [False, True])
def test_no_schedule_violates_an_invariant_of_overlapped_steps(state):
    seen = seen_in(range(30), state=state, overlap=True)
    assert [name for name in OF_OVERLAP if not seen[name]] == []


@pytest.mark.slow
@pytest.mark.parametrize(("state", "own"), [(False, "jumped"), (True, "place from a peer")])
def test_overlapped_steps_outlive_every_kind_of_fault(state, own):
    seen = seen_in(range(30, 600), state=state, overlap=True)
    expected = (*KINDS, *LAST_KINDS, *OF_OVERLAP, "step left out", "team", "resumed", own)
    assert [name for name in expected if not seen[name]] == []


@pytest.mark.parametrize("state", [False, True])
def test_workers_and_servers_follow_views_that_change_the_codec(state, monkeypatch):
    """Here every second view is made to go without the job's codec."""

    def alternating(number, *fields, sync, **others):
        sync = world.schedule.sync
        if number % 2 == 0:
            sync = replace(sync, codec="none")
        return View(number, *fields, sync=sync, **others)

    monkeypatch.setattr(planner, "View", alternating)
    switched = 0
    for seed in range(150):
        world = World(seed, state=state)
        if world.schedule.sync.codec != "none":
            switched += world.run().registry.view.number > 2
    assert switched >= 20


@pytest.mark.parametrize("seed", range(4))
def test_a_seed_gives_the_same_run_each_time(seed, capsys):
    traces = []
    for _ in range(2):
        World(seed, tracing=True).run()
        traces.append(capsys.readouterr().out)
    assert "Restored" in traces[0]
    assert traces[0] == traces[1]


def violation_of(seed, kind):
    try:
        World(seed, **kind).run()
    except Violation as violation:
        return violation.kind
    except Exception:
        return "crash"
    return None


@pytest.mark.parametrize("name", MUTANTS | OF_ROUNDS)
def test_each_rule_is_needed(name):
    shows, edits, first, tables, state, suits, overlap = (MUTANTS | OF_ROUNDS)[name]
    kind = {"tables": tables, "state": state, "overlap": overlap}
    suitable = (seed for seed in itertools.count(first) if suits(schedule_of(random.Random(seed), **kind)))
    with mutated(edits):
        seeds = itertools.islice(suitable, SEEDS_FOR_A_MUTANT)
        seed = next((seed for seed in seeds if violation_of(seed, kind) in shows), None)
    assert seed is not None, "no schedule misses this rule"
    assert violation_of(seed, kind) is None
