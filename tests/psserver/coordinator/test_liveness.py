import pytest

from pscluster.common.net.connection import Facts
from pscluster.common.protocol import messages as m
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.liveness import Liveness
from tests.psserver.coordinator.rig import Job


class Watch:
    """Looks at two members ten times a second, after a second of quick steps. Only `a` has trouble."""

    def __init__(self, session=4.0, trip=0.001, running=False, steps=True):
        self.judge = Liveness(session, lambda _: running, 0.0)
        self.now, self.step, self.trip, self.steps = 0.0, 0, trip, steps
        self.packets = {"a": 1, "b": 1}
        self.beat(1)

    def look(self, silent="", seconds=0.1):
        self.now, self.step = self.now + seconds, self.step + (self.steps and not silent)
        self.packets = {own: count + (own not in silent) for own, count in self.packets.items()}
        trip = round(self.trip * 1e6)
        facts = {own: Facts(0, trip, 0, 0, 0, 0, 0, count) for own, count in self.packets.items()}
        return self.judge.judge(facts, self.step, self.now)

    def beat(self, seconds):
        for _ in range(round(seconds * 10)):
            assert self.look() == {"a": True, "b": True}

    def silence(self, seconds):
        """Returns after how long `a` was suspected, or None. It comes back in the end."""
        alive = [self.look("a")["a"] for _ in range(round(seconds * 10))]
        self.beat(1)
        return None if all(alive) else (alive.index(False) + 1) / 10


def about(seconds):
    return pytest.approx(seconds + 0.05, abs=0.06)


@pytest.mark.parametrize(
    ("situation", "seconds"),
    [
        ({}, 0.7),
        ({"trip": 0.2}, 1.6),
        ({"trip": 3}, 4),
        ({"steps": False}, 4),
        ({"running": True}, 4),
        ({"session": 0.5}, 0.5),
        ({"session": 9}, 9),
    ],
    ids=str,
)
def test_how_long_a_silence_may_last(situation, seconds):
    assert Watch(**situation).silence(20) == about(seconds)


def test_a_gap_makes_the_judge_patient_for_some_minutes():
    watch = Watch()
    assert watch.silence(0.6) is None
    assert watch.silence(10) == about(1.75)
    watch.beat(300)
    assert watch.silence(10) == about(0.7)


def test_a_link_with_short_outages_costs_two_suspicions_an_hour():
    watch = Watch()
    assert [watch.silence(1.5) for _ in range(4)] == [about(0.7), about(0.7), None, None]
    watch.beat(3600)
    assert watch.silence(1.5) == about(0.7)


def test_outages_that_no_timeout_would_cover_teach_nothing():
    watch = Watch()
    assert [watch.silence(5) for _ in range(4)] == [about(0.7)] * 4


def test_a_silence_as_long_as_a_step_is_waited_out():
    watch = Watch()
    watch.look(seconds=2.5)
    assert watch.silence(10) == about(2.5)


def test_the_time_in_which_the_judge_stood_still_does_not_count():
    assert Watch().look("ab", seconds=60) == {"a": True, "b": True}


def test_members_that_fall_silent_together_get_one_verdict():
    watch = Watch()
    watch.look("a")
    assert {tuple(watch.look("ab").values()) for _ in range(10)} == {(True, True), (False, False)}


def test_a_kernel_that_counts_no_packets_vouches_for_nobody():
    assert Liveness(4, lambda _: False, 0).judge({"a": Facts(*[0] * 8)}, 0, 0.1) == {}


def go_mute(job, name, seconds):
    """Time passes in which this member has a pulse, but no session and no beats."""
    everyone = dict.fromkeys(job.registered | {name}, True)
    job.feed(e.Tick(pulses=everyone))
    job.register(job.registered - {name})
    for _ in range(seconds):
        job.now += 1
        for other in job.registered:
            job.hear(other, m.Beat("waiting"))
        job.feed(e.Tick(pulses=everyone))


def test_a_mute_worker_stays_until_the_step_timeout():
    job = Job("w0", "w1", "s0", step_timeout=200)
    go_mute(job, "w1", 199)
    assert job.view.number == 1 and job.machine.waiting_for().startswith("w1 to return from a call")
    go_mute(job, "w1", 3)
    assert list(job.view.members) == ["w0", "s0"]


def test_a_mute_server_stays_until_the_stall_timeout():
    job = Job("w0", "s0", "s1", replicas=2)
    go_mute(job, "s1", 29)
    assert job.view.number == 1
    go_mute(job, "s1", 3)
    assert list(job.view.members) == ["w0", "s0"]


def test_a_mute_worker_is_not_taken_into_a_view():
    job = Job("w0", "s0")
    job.feed(e.Disconnected("s0"))
    job.join("w1")
    go_mute(job, "w1", 3)
    job.join("s0")
    assert job.view.number == 2 and list(job.view.members) == ["w0", "s0"]


def test_nobody_is_blamed_for_the_links_that_a_mute_lead_does_not_accept():
    job = Job("w0", "w1", "s0")
    go_mute(job, "w0", 3)
    for _ in range(40):
        job.break_link("w1", "w0")
    assert job.view.number == 41 and len(job.view.workers) == 2 and not job.machine.ended
