import numpy as np

from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Stamp
from pscluster.psserver.coordinator import events as e
from tests.psserver.coordinator.rig import MODEL, Job, sent

START, FINAL = Stamp(0, 1), Stamp(MODEL.steps, 1)


def send_parts(job, stamp, chunks=(0, 1)):
    """A lone server has the model in two chunks."""
    effects = []
    for chunk in chunks:
        part = m.Part(job.view.number, stamp, chunk, (1,))
        effects += job.hear(job.view.owners(chunk)[0], part, [np.zeros(job.view.chunk_values, np.float32)])
    return effects


def break_twice(job, reporter, peer):
    job.break_link(reporter, peer)
    job.restore(START)
    job.break_link(reporter, peer)


def test_a_second_stall_leaves_out_the_worker():
    job = Job("w0", "w1", "s0", "s1")
    break_twice(job, "w1", "s0")
    assert list(job.view.members) == ["w0", "s0", "s1"]


def test_the_only_worker_stays_and_the_server_goes():
    job = Job("w0", "s0", "s1", replicas=2)
    break_twice(job, "w0", "s0")
    assert list(job.view.members) == ["w0", "s1"]


def test_the_only_copy_is_given_up_only_when_no_step_finishes():
    job = Job("w0", "s0", "s1", replicas=1)
    for step in range(1, 6):
        record = m.StepRecord(job.view.number, step, 8, 0.0, 0.1, 0.1, 0.0)
        job.hear("w0", m.Beat("waiting", step, (record,)))
        job.break_link("w0", "s0")
        job.restore(Stamp(step, 1))
        assert job.machine.views.active and job.machine.views.obstacle is None
    for _ in range(3):
        job.break_link("w0", "s0")
    job.wait(31)
    assert list(job.view.members) == ["w0", "s1"]


def test_the_source_of_an_unfinished_copy_is_not_blamed():
    job = Job("w0", "s0", replicas=2)
    job.join("s1")
    job.wait(1)
    assert all(len(row) == 2 for row in job.view.placement)
    job.break_link("s1", "s0")
    job.break_link("s1", "s0")
    assert list(job.view.members) == ["w0", "s0"]


def test_the_source_of_an_unfinished_copy_is_waited_for():
    job = Job("w0", "s0", replicas=2)
    job.join("s1")
    job.wait(1)
    job.register({"w0", "s1"})
    assert job.view.seat("s0")
    assert job.machine.waiting_for() == "s0 to come back with the only copy of some chunks"


def test_a_ban_is_lifted_when_no_other_worker_is_left():
    job = Job("w0", "w1", "s0")
    break_twice(job, "w1", "s0")
    job.feed(e.Disconnected("w0"))
    assert list(job.view.members) == ["w1", "s0"]


def test_a_link_that_broke_while_its_end_was_suspected_changes_the_view():
    job = Job("w0", "s0")
    job.register({"w0"})
    job.break_link("w0", "s0")
    assert job.view.number == 1
    job.register({"w0", "s0"})
    assert job.view.number == 2


def test_an_earlier_views_commit_does_not_close_this_views_snapshot():
    job = Job("w0", "s0")
    assert e.Commit(FINAL) in send_parts(job, FINAL)
    job.break_link("w0", "s0")
    job.restore(FINAL)
    send_parts(job, FINAL, [0])
    job.feed(e.Committed(FINAL, "No space left on device"))
    assert e.Commit(FINAL) in send_parts(job, FINAL, [1])
    job.hear("w0", m.Evaluated(2, FINAL.step, {}))
    assert job.machine.ended is None
    job.feed(e.Committed(FINAL))
    assert job.machine.ended == e.End("finished")


def test_a_retry_of_the_final_save_that_stalls_changes_the_view():
    job = Job("w0", "s0")
    send_parts(job, FINAL)
    job.feed(e.Committed(FINAL, "No space left on device"))
    assert sent(job.wait(2), m.Arm)
    job.wait(31)
    assert (job.view.number, job.machine.ended) == (2, None)


def test_a_disk_that_stays_full_fails_the_job():
    job = Job("w0", "s0", recovery_timeout=10)
    job.wait(1)
    for _ in range(7):
        send_parts(job, FINAL)
        job.feed(e.Committed(FINAL, "No space left on device"))
        job.wait(2)
    assert job.machine.ended.outcome == "failed"
    assert "No space left on device" in job.machine.ended.reason


def test_a_slow_commit_does_not_use_up_an_interrupts_patience():
    job = Job("w0", "s0", every=10)
    send_parts(job, Stamp(10, 1))
    job.feed(e.Interrupt())
    job.wait(20)
    job.feed(e.Committed(Stamp(10, 1)))
    job.wait(1)
    assert job.machine.ended is None


def test_after_the_last_step_no_restarted_worker_comes_in_while_an_old_one_is_left():
    """Each old worker that becomes the chief starts again. That ends, since a new chief need not."""
    job = Job("w0", "w1", "s0")
    job.kill("w0")
    job.restore(FINAL)
    job.join("w2")
    job.wait(1)
    assert list(job.view.members) == ["w1", "s0"]
    job.break_link("w1", "s0")
    assert list(job.view.members) == ["w1", "s0"]
    job.kill("w1")
    job.restore(FINAL)
    job.join("w00")
    job.wait(1)
    assert list(job.view.members) == ["w2", "s0"]


def test_the_chief_is_the_worker_that_has_been_there_longest():
    job = Job("w1", "s0")
    job.join("w0")
    job.wait(1)
    assert list(job.view.members) == ["w1", "w0", "s0"]


def test_five_non_finite_steps_in_a_row_fail_the_job():
    job = Job("w0", "s0")
    for step in range(5):
        assert job.machine.ended is None
        assert job.view.skipped == tuple(range(step))
        job.hear("s0", m.NonFinite(job.view.number, step, ("w0",)))
    assert job.machine.ended.outcome == "failed"
    assert "the gradient of w0 was not finite" in job.machine.ended.reason
