"""What a worker's computing thread knows of its own state, each case as a short list of calls."""

from types import SimpleNamespace

import pytest

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Stamp
from pscluster.worker.protocol import events as e
from pscluster.worker.runtime.own_state import OwnState, Snapshot
from tests.psserver.coordinator.rig import member, view_of

AT_5, AT_6 = Stamp(5, 1), Stamp(6, 1)


def view(number):
    return view_of(number, [member("w0")], [member("s0")], ((0,),))


class Script:
    """It has begun the turn at version 5 in view 1. `posted` has what it has told the coordinator since."""

    def __init__(self):
        self.posted = []
        self.own = OwnState("w0", self, self._post)
        self.enter(1, AT_5, keeps=False)
        self.own.take(view(1), 5)
        self.posted.clear()

    def _post(self, event):
        self.posted += [event.offer] if isinstance(event, e.Shelved) else [s.message for s in event.sends]

    def snapshot(self, *, with_state):
        return Snapshot({}, b"")

    def enter(self, number, stamp, **options):
        self.own.tell(view(number))
        self.own.enter(m.Activate(view(number), stamp, **options))


@pytest.fixture
def script():
    return Script()


@pytest.mark.parametrize(
    ("stamp", "keeps", "how"),
    [(AT_6, True, "stepped"), (AT_5, True, "kept"), (Stamp(0, 2), True, "initial"), (AT_6, False, "fetched")],
)
def test_a_view_says_how_the_state_comes_to_its_version(script, stamp, keeps, how):
    script.own.finished(AT_6)
    script.enter(2, stamp, keeps=keeps)
    assert script.posted == [m.HoldsState(2, AT_5, AT_6)]
    assert script.own.take(view(2), stamp.step).how == how


def test_a_version_from_which_the_worker_has_pushed_is_missed(script):
    script.own.finished(AT_6)
    script.own.arm(m.Arm(1, 5, with_state=True))
    assert script.posted == [m.Missed(1, 5, 6)]


def test_a_version_that_the_loop_has_passed_without_lending_it_is_missed(script):
    """The coordinator would otherwise wait for it, and ask for no later checkpoint."""
    script.own.arm(m.Arm(1, 6, with_state=True))
    for step in (6, 7, 8):
        script.own.take(view(1), step)
    assert script.posted == [m.Missed(1, 6, 7)]


def test_a_version_is_offered_once_and_only_for_the_present_view(script):
    for number in (0, 1):
        script.own.arm(m.Arm(number, 5, with_state=True))
        script.own.lend()
    assert script.posted == [m.Offered(1, 5, (), b"")]


def test_an_earlier_views_files_and_release_count_for_nothing(script):
    script.enter(2, AT_6, fetch=(("w1", "a"),), frozen_unsaved=True)
    for number, counts in ((1, False), (2, True)):
        script.own.fetched(e.Fetched(number, {"a": bytearray()}))
        script.own.frozen_saved(m.Release(number, None))
        assert (script.own.is_complete, not script.own.frozen_unsaved) == (counts, counts)


def test_a_worker_names_its_initial_weights_only_until_its_first_turn():
    posted, both = [], [member("w0"), member("w1")]
    source = SimpleNamespace(digest=lambda: "seeded")
    own = OwnState("w1", source, lambda report: posted.append(report.sends[0].message.initial))
    for number in (1, 2, 3):
        own.tell(view_of(number, both, [member("s0")], ((0,),)))
        if number == 2:
            own.take(view(2), 0)
    assert posted == ["seeded", "seeded", ""]
