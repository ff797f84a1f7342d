"""The coordinator of a job whose workers hold state or frozen tensors, one event at a time."""

import msgspec
import pytest
from msgspec.structs import replace

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import ENDLESS, MEAN, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import FROZEN
from pscluster.common.protocol.messages import COORDINATOR
from pscluster.common.protocol.view import Stamp
from pscluster.common.stored.checkpoint_format import WEIGHTS, Summary
from pscluster.psserver.coordinator import events as e
from tests.psserver.coordinator.rig import MODEL, Job, sent

BASE = (TensorSpec("base", (4,)),)
AVERAGED = replace(MODEL, rule=MEAN, worker_state=True)
WITH_BASE = replace(AVERAGED, frozen=BASE)
SUMMARY = msgspec.json.encode(Summary([], MEAN, open_ended=False))
AT_5 = Stamp(5, 1)


def activations(job):
    return {to: order for to, order, _ in sent(job.effects, m.Activate) if order.next == job.view}


def owners(order):
    return {owner for owner, _ in order.fetch}


def offer(job, step):
    """The chief offers a state without files, which is whole at once."""
    return job.hear("w0", m.Offered(job.view.number, step, (), SUMMARY))


def frozen_reads(effects):
    return [send for send in sent(effects, m.Read) if send.message.file == FROZEN]


def test_a_state_of_another_attempt_at_the_step_is_replaced():
    job = Job("w0", "w1", "s0", model=AVERAGED)
    job.break_link("w0", "s0")
    job.hear("w0", m.HoldsState(2, Stamp(5, 0), None))
    job.restore(AT_5)
    lacking, keeper = activations(job)["w0"], activations(job)["w1"]
    assert (owners(lacking), lacking.keeps, keeper.fetch, keeper.serves) == ({"w1"}, False, (), True)


def test_a_worker_that_has_pushed_finishes_its_step_and_fetches_nothing():
    job = Job("w0", "w1", "s0", model=AVERAGED)
    job.break_link("w0", "s0")
    job.hear("w1", m.HoldsState(2, Stamp(4, 1), AT_5))
    job.restore(AT_5)
    assert activations(job)["w1"] == m.Activate(job.view, AT_5, behind=("w1",))


@pytest.mark.parametrize("is_behind", [False, True])
def test_a_mean_is_copied_to_a_new_owner_only_for_a_worker_that_lacks_it(is_behind):
    job = Job("w0", "w1", "s0", model=AVERAGED)
    job.join("s1")
    job.wait(2.1)
    number, chunks = job.view.number, tuple(Plan(MODEL.tensors, job.view.chunk_values).chunks)
    job.hear("w1", m.HoldsState(number, Stamp(4, 1), AT_5) if is_behind else m.HoldsState(number, AT_5, None))
    job.hear("w0", m.HoldsState(number, AT_5, None))
    job.hear("s0", m.Holding(number, ((AT_5, chunks),)))
    orders = {to: order for to, order, _ in sent(job.hear("s1", m.Holding(number, ())), m.Restore)}
    assert (orders["s1"].stamp, orders["s1"].blank) == (AT_5, not is_behind)
    assert set(orders["s1"].sources.values()) == ({"s0"} if is_behind else set())


@pytest.mark.parametrize("checkpoint", [None, 0])
def test_at_the_start_only_workers_with_other_weights_fetch_the_chiefs(checkpoint):
    job = Job("w0", "w1", "w2", "w3", "s0", model=AVERAGED)
    job.break_link("w0", "s0")
    for worker, digest in {"w0": "seeded", "w1": "seeded", "w2": "other", "w3": ""}.items():
        job.hear(worker, m.HoldsState(2, None, None, initial=digest))
    job.all_servers_say(lambda number: m.Holding(number, ()))
    job.feed(e.Found(2, checkpoint))
    job.all_servers_say(m.Restored)
    fetching = {to for to, order in activations(job).items() if WEIGHTS in dict(map(reversed, order.fetch))}
    assert fetching == ({"w2", "w3"} if checkpoint is None else {"w0", "w1", "w2", "w3"})
    assert activations(job)["w1"].fetch, "the script's own state is read in any case"


@pytest.mark.parametrize("step_finishes", [True, False])
def test_a_returning_server_waits_a_while_for_the_step_that_its_death_has_cost(step_finishes):
    job = Job("w0", "s0", "s1", model=AVERAGED)
    job.kill("s1")
    job.restore(AT_5)
    job.join("s2")
    job.wait(1)
    assert not job.view.seat("s2")
    if step_finishes:
        job.hear("w0", m.Beat("computing", 6, (m.StepRecord(job.view.number, 6, 8, None, 1.0, 0.0, 0.0),)))
    job.wait(0.1 if step_finishes else 1.1)
    assert job.view.seat("s2")


def test_a_copy_that_has_drifted_is_not_passed_on_even_by_a_new_chief():
    job = Job("w0", "w1", "w2", "s0", model=AVERAGED)
    job.kill("w0")
    job.hear("w1", m.HoldsState(2, AT_5, None, drifted=True))
    job.restore(AT_5)
    assert owners(activations(job)["w1"]) == {"w2"}


def test_tensors_are_unfrozen_once_every_worker_has_asked():
    job, tensors = Job("w0", "w1", "s0", model=AVERAGED), (*MODEL.tensors, *BASE)
    job.hear("w0", m.Thaw(1, tensors))
    assert job.view.number == 1
    job.hear("w1", m.Thaw(1, tensors))
    assert job.view.tensors == tensors


def test_only_a_scripts_own_end_overrules_another_loop():
    job = Job("w0", "w1", "s0", model=AVERAGED)
    job.hear("w0", m.Extend(1))
    job.hear("w1", m.Quit(job.view.number, 100, final=False))
    assert job.view.end == ENDLESS
    job.hear("w1", m.Quit(job.view.number, 120))
    job.hear("w0", m.Extend(job.view.number))
    assert job.view.end == 120


@pytest.mark.parametrize("suspected", [False, True])
def test_the_last_worker_stays_until_its_state_is_saved_even_if_it_has_reported_no_step(suspected):
    job = Job("w0", "s0", model=AVERAGED)
    job.register({"s0"} if suspected else job.registered)
    job.hear("w0", m.Leave())
    job.register({"w0", "s0"})
    job.restore(AT_5)
    assert e.Commit(AT_5) in offer(job, 5) and not sent(job.effects, m.Dismiss)
    assert sent(job.feed(e.Committed(AT_5)), m.Dismiss)


def test_a_stopping_job_waits_while_its_worker_copies_the_state():
    job = Job("w0", "s0", model=AVERAGED)
    job.feed(e.Interrupt())
    job.restore(AT_5)
    for _ in range(5):
        job.now += 4
        job.hear("w0", m.Beat("saving"))
        job.feed(e.Tick())
    assert job.machine.ended is None
    job.wait(6)
    assert "no checkpoint could be taken" in job.machine.ended.reason


def test_figures_are_computed_again_when_the_job_has_gone_back():
    job, question = Job("w0", "s0", model=AVERAGED), m.Evaluate("at 9", 1, 1, {})
    job.hear("w0", m.Beat("waiting", 9, (m.StepRecord(1, 9, 8, 0.0, 0.1, 0.1, 0.0),)))
    job.hear("w0", replace(question, sums={0: {"loss": 1.0}}))
    for stamp, batches in ((Stamp(9, 1), ()), (AT_5, (0,))):
        job.break_link("w0", "s0")
        job.restore(stamp)
        assert job.hear("w0", question)[0].message.batches == batches


def test_scripts_stay_in_their_loops_and_no_checkpoint_counts_until_the_frozen_tensors_are_stored():
    job = Job("w0", "s0", model=WITH_BASE, every=5)
    assert activations(job)["w0"].frozen_unsaved
    assert e.Commit(AT_5) not in offer(job, 5)
    assert job.feed(e.FrozenStored(1, "base")) == [m.Send("w0", m.Release(1, None)), e.Commit(AT_5)]
    assert not frozen_reads(job.feed(e.Committed(AT_5)))


def test_frozen_tensors_that_found_no_room_are_stored_after_the_next_checkpoint():
    job = Job("w0", "s0", model=WITH_BASE, every=5)
    assert sent(job.feed(e.FrozenStored(1, "base", "No space left on device")), m.Release)
    assert e.Commit(AT_5) in offer(job, 5)
    assert frozen_reads(job.feed(e.Committed(AT_5)))


def test_frozen_tensors_that_are_lost_before_the_first_step_give_way_to_others():
    """The servers have version 0, so this view does not come from the start."""
    job = Job("w0", "w1", "s0", model=replace(MODEL, frozen=BASE), frozen={"w1": "other"})
    job.kill("w0")
    job.restore(Stamp(0, 1))
    assert (job.machine.ended, job.view.frozen) == (None, "other")
    job.feed(e.FrozenStored(1, "base"))
    job.restore(Stamp(0, 1))
    assert frozen_reads(job.effects)[-1].to == "w1"


def test_reads_and_blocks_are_passed_between_workers():
    job, read = Job("w0", "w1", "s0", model=AVERAGED), m.Read(1, "w0", "w1", 0, WEIGHTS, 0)
    block = m.Block(1, read, 1, b"x")
    assert job.hear("w1", read) + job.hear("w0", block) == [m.Send("w0", read), m.Send("w1", block)]


@pytest.mark.parametrize(
    ("sender", "message"),
    [
        ("w1", m.Read(1, "w0", "w0", 0, WEIGHTS, 0)),
        ("w1", m.Read(1, "s0", "w1", 0, WEIGHTS, 0)),
        ("s0", m.Read(1, "w0", "s0", 0, WEIGHTS, 0)),
        ("w1", m.Read(1, "nobody", "w1", 0, WEIGHTS, 0)),
        ("w1", m.Read(1, COORDINATOR, "w1", 0, FROZEN, 0)),
        ("w1", m.Block(1, m.Read(1, "w0", "w1", 0, WEIGHTS, 0), 1, b"x")),
        ("w0", m.Block(1, m.Read(1, "w0", "s0", 0, WEIGHTS, 0), 1, b"x")),
        ("w0", m.Block(1, m.Read(1, "w0", COORDINATOR, 0, FROZEN, 7), 8, b"x")),
        ("w0", m.Block(1, m.Read(1, "w0", COORDINATOR, 0, FROZEN, 0), 8, b"x")),
        ("w1", m.Offered(1, 5, (WEIGHTS,), SUMMARY)),
        ("w0", m.Offered(1, 5, ("../elsewhere",), SUMMARY)),
        ("w0", m.Offered(1, 5, (WEIGHTS, WEIGHTS), SUMMARY)),
        ("w0", m.Offered(1, 5, (WEIGHTS,), b"\xff")),
    ],
)
def test_bad_reads_blocks_and_offers_are_refused(sender, message):
    job = Job("w0", "w1", "s0", model=WITH_BASE, every=5)
    with pytest.raises(m.Refused):
        job.hear(sender, message)
