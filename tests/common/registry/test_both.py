"""What every registry must do."""

import contextlib
import signal

import pytest

from pscluster.common.net.keys import Keys
from pscluster.common.registry.base import Deposed
from pscluster.common.registry.embedded import RegistryServer
from tests.common.registry.sessions import Job, candidate, leader_of, persist, view
from tests.conftest import ROOT
from tests.harness import Process


@pytest.fixture(params=["embedded", "zookeeper"])
def job(request):
    made = Job()
    with contextlib.ExitStack() as stack:
        if request.param == "embedded":
            made.address = stack.enter_context(contextlib.closing(RegistryServer(made.keys))).endpoint
        else:
            made.address = request.getfixturevalue("zookeeper").address
        stack.callback(made.close_all)
        yield made


@pytest.fixture
def elsewhere(job, started, tmp_path):
    def start(kind, name):
        started.append(Process(job.elsewhere(kind, name), tmp_path, {"PYTHONPATH": str(ROOT)}))
        return started[-1].process

    return start


def test_members_are_listed_until_they_close_and_learn_who_leads(job):
    early = job.member("early")
    leader = job.leader("c")
    late = job.member("late")
    job.until(leader, lambda s: s.members == {"early", "late"})
    for member in (early, late):
        job.until(member, lambda s: s.leader == candidate("c") and s.problem is None)
    job.close(early)
    job.until(leader, lambda s: s.members == {"late"})
    job.close(leader)
    assert not job.until(late, lambda s: s.leader is None).ended


def test_a_frozen_member_expires_and_comes_back_and_a_killed_one_expires(job, elsewhere):
    leader, process = job.leader("c"), elsewhere("member", "m")
    for number, listed in [
        (0, {"m"}),
        (signal.SIGSTOP, set()),
        (signal.SIGCONT, {"m"}),
        (signal.SIGKILL, set()),
    ]:
        process.send_signal(number)
        job.until(leader, lambda s, listed=listed: s.members == listed)


def test_a_frozen_leader_is_replaced_and_wakes_as_a_standby(job, elsewhere):
    process = elsewhere("candidate", "first")
    observer = job.until(job.member("m"), lambda s: leader_of(s) == "first")
    standby = job.standby("second")
    process.send_signal(signal.SIGSTOP)
    job.until(observer, lambda s: leader_of(s) == "second")
    job.until(standby, lambda s: leader_of(s) == "second" and s.members == {"m"})
    process.send_signal(signal.SIGCONT)
    job.close(standby)
    job.until(observer, lambda s: leader_of(s) == "first")


def test_one_of_several_candidates_leads_at_a_time(job):
    sessions = {name: job.open() for name in "abcd"}
    for name, session in sessions.items():
        session.campaign(candidate(name))
    while sessions:
        (chosen,) = {leader_of(job.until(s, lambda s: leader_of(s) in sessions)) for s in sessions.values()}
        job.close(sessions.pop(chosen))


def test_only_the_named_leader_is_replaced_at_once(job):
    first = job.leader("first")
    other = job.open()
    other.campaign(candidate("other"), replaces="somebody else")
    assert leader_of(job.until(other, leader_of)) == "first"
    persist(lambda: first.publish_view(view(1)))
    job.close(other)
    job.leader("second", replaces="first")
    job.until(first, lambda s: leader_of(s) == "second")


def test_views_are_stored_by_compare_and_set(job):
    first = job.leader("first")
    assert persist(first.read_view) is None
    persist(lambda: first.publish_view(view(1)))
    second = job.standby("second")
    assert persist(second.read_view) == view(1)
    persist(lambda: first.publish_view(view(2)))
    job.close(first)
    job.until(second, lambda s: leader_of(s) == "second")
    with pytest.raises(Deposed):
        persist(lambda: second.publish_view(view(2, "stale")))
    assert persist(second.read_view) == view(2)
    persist(lambda: second.publish_view(view(3)))
    job.close(second)

    unread = job.leader("third")
    with pytest.raises(Deposed):
        persist(lambda: unread.publish_view(view(1)))
    assert persist(unread.read_view) == view(3)


def test_a_deposed_leader_can_neither_publish_nor_remove_the_job(job):
    first = job.leader("first")
    persist(lambda: first.publish_view(view(1)))
    second = job.leader("second", replaces="first")
    with pytest.raises(Deposed):
        persist(lambda: first.publish_view(view(2)))
    persist(first.remove_job)
    assert persist(second.read_view) == view(1)
    persist(lambda: second.publish_view(view(2)))
    assert not second.ended


def test_all_learn_that_the_job_was_removed_and_no_standby_revives_it(job):
    leader, member, standby = job.leader("first"), job.member("m"), job.standby("second")
    job.until(leader, lambda s: s.members == {"m"})
    persist(leader.remove_job)
    persist(leader.remove_job)
    job.close(leader)
    job.until(member, lambda s: s.ended)
    assert leader_of(job.until(standby, lambda s: s.ended)) != "second"


def test_another_secret_gets_nowhere(job):
    leader = job.leader("c")
    stranger = job.member("stranger", keys=Keys("another secret", job.id))
    stranger.campaign(candidate("stranger"), replaces="c")
    job.member("m")
    job.until(leader, lambda s: s.members == {"m"})
    persist(lambda: leader.publish_view(view(1)))
    assert stranger.leader is None
    assert stranger.problem
