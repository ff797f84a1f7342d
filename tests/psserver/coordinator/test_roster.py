import pytest

from pscluster.common.protocol.messages import Ready
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.psserver.coordinator.roster import STRIKE_MEMORY, Roster
from tests.psserver.coordinator.rig import member

NAMES = ("w0", "w1", "s0", "s1")


@pytest.fixture
def roster():
    roster = Roster(ClusterSpec(stall_timeout=86400))
    roster.register(frozenset(NAMES))
    for name in NAMES:
        roster.greet(member(name), 0).ready = Ready()
    return roster


@pytest.mark.parametrize(
    ("reporter", "peer", "blamed"), [("w0", "s0", "w0"), ("s0", "w0", "w0"), ("s0", "s1", "s1")]
)
def test_a_second_stall_blames_the_worker_or_the_server_that_was_called(roster, reporter, peer, blamed):
    assert roster.strike(reporter, peer, 1, 0) == []
    assert roster.strike(reporter, peer, 2, 1)[0] == blamed


def test_both_ends_reporting_in_one_view_is_one_stall(roster):
    roster.strike("s0", "s1", 1, 0)
    assert roster.strike("s1", "s0", 1, 0) == []


def test_an_old_stall_is_forgotten(roster):
    roster.strike("w0", "s0", 1, 0)
    assert roster.strike("w0", "s0", 2, STRIKE_MEMORY + 1) == []


def test_a_member_with_several_bad_links_is_blamed_first(roster):
    roster.strike("w0", "s0", 1, 0)
    roster.strike("w1", "s0", 2, 0)
    assert roster.strike("w0", "s0", 3, 0) == ["s0", "w0"]


def test_a_link_to_a_member_that_has_gone_does_not_count(roster):
    roster.strike("w1", "s0", 1, 0)
    roster.entries["w1"].connected = False
    roster.strike("w0", "s0", 2, 0)
    assert roster.strike("w0", "s0", 3, 0) == ["w0", "s0"]


def test_each_ban_lasts_twice_as_long(roster):
    for began, seconds in ((0, 60), (1000, 120), (2000, 240)):
        roster.bar("w0", began)
        roster.lift_bans(began)
        assert roster.absence("w0", began + seconds - 1) == "its link stalled twice"
        assert roster.absence("w0", began + seconds) is None
