"""A coordinator under `auto` follows the link, and nothing else."""

import pytest
from msgspec.structs import replace

from pscluster.common.model.tensors import Sync, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.auto.ladder import EXACT, in_words
from tests.psserver.coordinator.auto.rig import LONG, Played, link
from tests.psserver.coordinator.rig import sent

FAST, SLOW, SLOWEST = link(100_000), link(100, 20), link(10, 50)
SMALL = replace(LONG, tensors=(TensorSpec("weight", (100_000,)),))


def test_a_fast_link_is_probed_once_and_stays_exact():
    job = Played(FAST).run(60)
    assert [own["step"] for own in job.choices] == [0] and job.view.number == 1 and job.sync == EXACT
    assert len(sent(job.effects, m.Probe)) == 4


def test_one_host_is_exact_without_a_probe():
    job = Played(SLOWEST, host="here").run(200)
    assert job.sync == EXACT and not sent(job.effects, m.Probe)
    assert [own["reason"] for own in job.choices] == ["no gradient crosses a network"]


def test_a_probe_without_answers_delays_the_start_only_so_long():
    class Deaf(Played):
        def _answer_probes(self):
            if self._probes:
                self._probes = []
                assert self.wait(1) == [] and self.machine.waiting_for() == "the link to be measured"
                self.wait(15)

    assert [own["reason"] for own in Deaf(SLOW).choices] == ["the link could not be measured"]


@pytest.mark.parametrize("slow", [SLOW, SLOWEST])
def test_a_slow_link_takes_no_exact_step(slow):
    job = Played(slow).run(300)
    assert [(own["step"], own["overlap"]) for own in job.choices] == [(0, True)]


@pytest.mark.parametrize("compute", [0.03, 0.4])
def test_a_wrong_guess_at_the_step_is_put_right(compute):
    job = Played(SLOW, compute=compute)
    guess = job.sync
    assert job.run(20).sync != guess
    assert job.run(300).choices[-1]["step"] * compute < 20


@pytest.mark.parametrize(("model", "slow"), [(LONG, SLOW), (SMALL, link(40, 1))])
def test_it_follows_a_link_that_is_slowed_and_then_freed(model, slow):
    job = Played(FAST, model).run(30)
    job.link = slow
    assert job.run(15).sync != EXACT
    job.run(100).link = FAST
    assert job.run(15).sync == EXACT
    assert len(job.choices) == 3


def test_one_step_of_a_minute_is_enough():
    job = Played(FAST).run(30)
    job.link = SLOWEST
    job.exchange()
    assert job.sync.mode == "overlap"


@pytest.mark.parametrize(
    ("megabits", "compute"), [(10, 0.1), (40, 0.1), (100, 0.1), (250, 1), (1500, 1), (5000, 1)]
)
def test_noise_never_makes_it_flap(megabits, compute):
    job = Played(link(megabits, 5), compute=compute)
    job.noise = 0.2
    settled = len(job.run(120).choices)
    assert len(job.run(600).choices) <= settled + 1


def test_a_link_that_keeps_changing_is_followed_ever_more_slowly():
    job = Played(FAST, SMALL)
    for _ in range(20):
        job.run(15).link = link(5)
        job.run(15).link = FAST
    assert 3 <= len(job.choices) <= 12


def test_a_straggler_is_no_slow_link():
    job = Played(FAST)
    job.straggling = 8
    assert len(job.run(200).choices) == 1


def test_a_stall_is_no_slow_link():
    job = Played(FAST).run(10)
    job.exchange(stall=20)
    assert len(job.run(10).choices) == 1


def test_a_checkpoint_that_fills_the_link_is_no_slow_link():
    job = Played(FAST).run(10)
    job.link = SLOW
    block = m.Block(job.view.number, m.Read(job.view.number, "w0", "w1", 0, "file", 0), 0, bytes(8 << 20))
    for _ in range(10):
        job.hear("w0", block)
        job.exchange()
    job.run(60).link = FAST  # Meanwhile the launcher has copied it to the standby's host.
    assert len(job.run(70).choices) == 1
    job.link = SLOW
    assert len(job.run(15).choices) == 2


def test_cores_that_are_slow_to_answer_are_no_slow_link():
    job = Played(FAST, SMALL)
    job.cores = 0.2
    assert len(job.run(240).choices) == 1
    assert 2 <= len(sent(job.effects, m.Probe)) / 4 <= 7


def test_a_codec_that_saves_no_time_is_given_up():
    job = Played(FAST, lockstep="its script says so")
    job.cores, job.packing = 0.5, 0.7
    assert job.run(120).sync == EXACT
    tried = len(job.choices)
    assert "with int8, and 600 ms before" in " ".join(own["reason"] for own in job.choices)
    assert len(job.run(200).choices) == tried


def test_a_worker_that_cannot_overlap_keeps_the_job_in_sync_mode():
    job = Played(SLOW, lockstep="its script says so").run(60)
    assert in_words(job.sync) == "sync, int8" and not any(own["overlap"] for own in job.choices)


def test_a_new_coordinator_goes_on_from_the_last_choice():
    job = Played(SLOW, compute=0.03).run(30)
    before, told = job.sync, len(job.choices)
    job.take_over()
    assert job.run(60).sync == before and len(job.choices) == told
    job.link = FAST
    assert job.run(30).sync == EXACT


def test_a_choice_outlasts_a_death_during_its_view_change():
    job = Played(FAST).run(10)
    job.link, enter = SLOWEST, job._enter_view
    job._enter_view = lambda: None
    job.exchange()
    job.kill("w3")
    enter()
    assert len(job.view.workers) == 3 and job.choices[-1]["overlap"]


def test_an_exact_job_is_neither_probed_nor_changed_but_learns_what_auto_would_gain():
    job = Played(SLOW, replace(LONG, sync=Sync())).run(60)
    choice, gain = job.machine.views.proposer.tuner.advice()
    assert choice.startswith("local, overlapped") and gain == pytest.approx(55, rel=0.05)
    assert job.view.number == 1 and not sent(job.effects, m.Probe)
    assert not any(isinstance(own, e.Note) and own.kind == "choice" for own in job.effects)
