"""Who has waited for whom, and the time left, from beats whose times are given."""

import itertools

import pytest

from pscluster.common.figures import figure, speed
from pscluster.common.model.tensors import Sync
from pscluster.common.protocol.messages import Beat, Spent, StepRecord, Use
from pscluster.common.protocol.view import Member, Seat, View
from pscluster.common.stored.run_events import seconds_so_far
from pscluster.common.stored.runfolder import RunFolder, append_line
from pscluster.psserver.monitor.history import History
from pscluster.psserver.monitor.pacing import Forecast, Pacing
from pscluster.worker.tools.terminal import named_figures


class Job:
    """Two workers, `a` and `b`, whose beats go to a `Pacing`."""

    def __init__(self, sync):
        self.pacing, self.now, self.step = Pacing(), 0.0, 0
        self.seconds = {name: [0.0] * len(Use) for name in "ab"}
        seats = [Seat(Member(name, name, "worker", "h", 1), 1, 8, group=at) for at, name in enumerate("ab")]
        self.pacing.follow(View(1, tuple(seats), tuple(seats), ((0,),), 1, "", sync=sync), 0.0)

    def spend(self, name, use, seconds, *, ends_step=False):
        own = self.seconds[name]
        own[use] += seconds
        record = StepRecord(1, self.step, 8, None, 0.0, seconds, 0.0, None, sum(own), own[Use.BLOCKED])
        spent = Spent(tuple(own), Use.COMPUTING if ends_step else use, 0)
        self.now = sum(own)
        self.pacing.hear(name, Beat("", self.step, (record,) * ends_step, spent=spent), self.now)

    def take_step(self, computing, exchange):
        for name, seconds in zip("ab", computing, strict=True):
            self.spend(name, Use.COMPUTING, seconds)
        self.step += 1
        for name, seconds in zip("ab", computing, strict=True):
            self.spend(name, Use.BLOCKED, max(computing) - seconds + exchange, ends_step=True)

    def clock(self, name, **options):
        return {
            part: size for part, size in self.pacing.clock(name, self.now, **options).items() if size > 1e-9
        }


def test_waiting_is_no_exchange_although_the_slowest_is_another_in_each_step():
    job = Job(Sync())
    for computing in itertools.islice(itertools.cycle([(0.01, 0.09), (0.09, 0.01)]), 400):
        job.take_step(computing, 0.01)
    expected = pytest.approx({"computing": 0.5, "exchanging": 0.1, "waiting": 0.4}, abs=0.01)
    assert job.clock("a") == expected
    assert job.clock("b", whole=True) == expected
    assert job.pacing.pace("a", job.now).samples_per_second == pytest.approx(80)


def test_the_whole_speed_counts_the_steps_of_a_worker_that_has_gone():
    job = Job(Sync())
    for _ in range(100):
        job.take_step((0.1, 0.1), 0)
    job.pacing.forget({"a"})
    for _ in range(100):
        job.spend("a", Use.COMPUTING, 0.02, ends_step=True)
    assert job.pacing.whole_speed == pytest.approx((100 * 16 + 100 * 8) / 12, rel=0.01)


def test_async_workers_without_a_bound_wait_for_nobody():
    job = Job(Sync("async"))
    for _ in range(100):
        job.take_step((0.02, 0.08), 0.02)
    assert job.clock("a") == pytest.approx({"computing": 0.2, "exchanging": 0.8})


def test_a_long_step_keeps_the_figures_until_it_is_overdue():
    job = Job(Sync())
    for _ in range(3):
        job.take_step((50, 50), 10)
    job.spend("a", Use.SCRIPT, 55)
    assert job.pacing.is_on_time(job.now) and job.clock("a")["computing"] == pytest.approx(5 / 6)
    assert job.pacing.pace("a", job.now).samples_per_second == pytest.approx(8 / 60)
    job.spend("a", Use.SCRIPT, 150)
    assert not job.pacing.is_on_time(job.now) and job.clock("a") == {"script": 1}
    assert job.pacing.pace("a", job.now).samples_per_second == 0


def test_the_time_between_two_views_is_waiting():
    job = Job(Sync())
    job.take_step((0.1, 0.1), 0)
    job.pacing.follow(None, job.now)
    for _ in range(80):
        job.spend("a", Use.BLOCKED, 0.5)
    assert job.clock("a") == {"waiting": 1}


def test_the_time_left_counts_down_then_grows_and_then_is_unknown():
    forecast = Forecast()
    assert forecast.seconds_for(100, 0) is None
    for step in range(11):
        forecast.note(step, 2.0 * step)
    left = [forecast.seconds_for(100, now) for now in (20, 21, 28, 30)]
    assert left[:2] == [200, 199] and left[2] > 250 and left[3] is None


def test_a_killed_part_of_a_run_counts_until_its_last_record(tmp_path):
    folder = RunFolder(tmp_path)
    for at, kind in [
        (100, "start"),
        (113, "end"),
        (150, "warning"),
        (200, "start"),
        (201, "view"),
        (300, "start"),
    ]:
        append_line(folder.events, {"time": at, "kind": kind, "text": ""})
    for at in (112, 214, 305):
        append_line(folder.metrics, {"time": at, "step": at, "loss": 1})
    assert seconds_so_far(folder) == 13 + 14 + 5
    history = History(folder)
    history.note("start", "")
    assert 32 <= history.seconds < 90


def test_an_accuracy_is_a_percentage_only_if_it_never_leaves_0_to_1(tmp_path):
    history = History(RunFolder(tmp_path))
    history.tested(1, {"samples": 1, "accuracy": 85, "top5_accuracy": 0.5, "recall": 0.5})
    history.tested(2, {"samples": 1, "accuracy": 0.85, "top5_accuracy": 0.75, "recall": 0.5})
    shown = named_figures(history.metrics, history.percentages)
    assert shown == ["test accuracy 0.8500", "test recall 0.5000", "test top5 accuracy 75.00%"]


def test_small_and_large_numbers_keep_their_digits():
    values = -1.25e-4, 0.00123, 0.5, 47_000, 1.25e15, None
    assert [*map(figure, values)] == ["-1.250e-04", "0.00123", "0.5000", "47000.0", "1.250e+15", "not finite"]
    assert [*map(speed, (0, 0.25, 53.04, 1868.2))] == ["0", "0.25", "53", "1,868"]
