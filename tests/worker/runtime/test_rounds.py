"""A worker's overlapped steps, each case as a short list of tasks. The simulator has the longer ones."""

from concurrent.futures import Future

import numpy as np
import pytest
from msgspec.structs import replace

from pscluster.common.errors import Ended, JobFailed
from pscluster.common.model.plan import GRAIN
from pscluster.common.model.tensors import MEAN, Model, Sync, TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Stamp
from pscluster.common.spec.sync import Outer
from pscluster.common.tables.terms import Limits
from pscluster.worker.protocol import events as e
from pscluster.worker.runtime.buffers import HostMemory
from pscluster.worker.runtime.own_state import Snapshot
from pscluster.worker.runtime.rounds.rounds import Overlapping
from pscluster.worker.runtime.turns import Equipment, Turns
from tests.psserver.coordinator.rig import member, view_of

START = Stamp(0, 1)


class Worker:
    """It has begun view 1 with weights of zero. Its first round leaves at step 3.

    It is its own replica, to which each step adds `change`, and its own background thread.
    """

    weights = gradient = None

    def __init__(self, rule=MEAN, codec="none"):
        self.sync = Sync("overlap", codec, stride=3, staleness=20)
        model = Model((TensorSpec("w", (GRAIN,)),), rule, 100, 4, sync=self.sync, worker_state=rule == MEAN)
        self.values, self.change = np.zeros(GRAIN, np.float32), 1.0
        self.posted, self._me, self._has_state = [], member("w0"), model.worker_state
        overlapping = Overlapping(lambda: self, lambda *_: Outer("outer", (1.0,), None), self)
        equipment = Equipment(None, self._make_memory, None, Limits(), None, None, self, None, overlapping)
        self.turns = Turns(self._me, model, equipment, self.posted.append)
        self.ask(1)
        self.turn = self.enter(1, START)

    def _make_memory(self, payloads):
        self.memory = HostMemory(self._me, payloads, np.zeros(4 * GRAIN, np.float32), for_gpu=False)
        return self.memory

    def submit(self, job, *arguments):
        (future := Future()).set_result(job(*arguments))
        return future

    def step(self, hyper, absent):
        if is_finite := bool(np.isfinite(self.change).all()):
            self.values += self.change
        return is_finite

    def read(self, run, flat):
        flat[run] = self.values[run]

    def write(self, run, flat):
        self.values[run] = flat[run]

    def add(self, run, flat):
        self.values[run] += flat[run]

    def coarsen(self, flat):
        pass

    def snapshot(self, *, with_state, agreed=None):
        return Snapshot({"weights": self.values.copy()}, b"")

    def view(self, number):
        return replace(view_of(number, [self._me], [member("s0")], ((0,),)), sync=self.sync)

    def ask(self, number):
        """Returns what a worker with state says that it holds."""
        if not self._has_state:
            return None
        self.turns.do(e.TellState(self.view(number)))
        return self.posted[-1].sends[0].message

    def enter(self, number, stamp, values=0.0, **options):
        self.turns.do(e.Entering(m.Activate(self.view(number), stamp, **options)))
        self.turns.do(e.MapMemory(self.view(number)))
        self.arrive(number, stamp.step, values)
        return self.turns.take()

    def arrive(self, number, step, values):
        self.memory.buffers.version(step)[:] = values
        self.turns.do(e.Arrived(self.view(number), step, (0,), True))

    def take_steps(self, count):
        for _ in range(count):
            assert self.turns.tend("step", has_news=False)
            self.turns.finish(self.turn, 4, ((),))
            self.turn = self.turns.take()


def test_a_round_whose_replies_have_all_come_counts_before_it_is_due():
    """Otherwise a server's death would make this worker fetch the state of one that has merged it."""
    worker = Worker()
    worker.take_steps(4)
    worker.arrive(1, 3, 10.0)
    assert worker.ask(2) == m.HoldsState(2, Stamp(3, 1), None)
    assert set(worker.values) == {11.0}


def test_a_worker_keeps_the_agreed_weights_until_anothers_state_has_come():
    worker = Worker()
    worker.take_steps(4)
    worker.ask(2)
    worker.enter(2, Stamp(3, 2), keeps=False, fetch=(("w1", "model.safetensors"),))
    assert worker.ask(3).held == START
    assert worker.enter(3, Stamp(0, 3)).step == 4
    assert set(worker.turns.rounds.agreed()) == {0.0}


@pytest.mark.parametrize(("stamp", "step", "weight"), [(START, 2, 2.0), (Stamp(0, 2), 0, 7.0)])
def test_steps_from_a_rival_attempt_at_a_version_are_given_up(stamp, step, weight):
    """The next push would otherwise carry the difference between the two attempts."""
    worker = Worker("sgd_momentum")
    worker.take_steps(2)
    assert worker.enter(3, stamp, 0.0 if stamp == START else 7.0).step == step
    assert set(worker.values) == {weight}


def test_a_checkpoint_at_the_end_of_any_loop_has_the_agreed_weights():
    """The script may end there, and a checkpoint of a step that has one already is not written again."""
    worker = Worker()
    worker.turns.do(m.Arm(1, 3, with_state=True))
    worker.take_steps(3)
    assert worker.turns.tend("settle", has_news=False) is None
    worker.arrive(1, 3, 10.0)
    assert worker.turns.tend("settle", has_news=False)
    (shelved,) = (event for event in worker.posted if isinstance(event, e.Shelved))
    assert (shelved.step, set(shelved.files["weights"])) == (3, {10.0})


def test_what_a_codec_misses_stays_in_the_workers_weights():
    worker = Worker(codec="int4")
    worker.change = np.random.default_rng(0).normal(size=GRAIN).astype(np.float32)
    worker.take_steps(4)
    codec, pushed = worker.memory.payloads.codec, np.empty(GRAIN, np.float32)
    codec.decode(0, worker.memory.packed[codec.span(0)], pushed)
    assert np.abs(pushed - 3 * worker.change).max() > 0.1
    worker.arrive(1, 3, pushed)
    worker.ask(2)
    np.testing.assert_allclose(worker.values, 4 * worker.change, atol=1e-5)


def test_weights_that_are_not_finite_never_leave_their_worker():
    worker = Worker()
    worker.values[5] = np.inf
    with pytest.raises(Ended, match="not finite"):
        worker.take_steps(4)
    assert not any(isinstance(event, e.Computed) for event in worker.posted)


def test_too_many_steps_in_a_row_without_a_finite_gradient_fail_the_job():
    worker = Worker()
    for change, steps in ((np.nan, 4), (1.0, 1), (np.nan, 4)):
        worker.change = change
        worker.take_steps(steps)
    with pytest.raises(JobFailed, match="not finite at step 9"):
        worker.take_steps(1)
