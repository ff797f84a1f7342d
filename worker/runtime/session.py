"""A worker's part in a job, as its computing thread sees it: wait for a turn, compute, push."""

import contextlib
import functools
import importlib
import math
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pscluster.common.codec.registry import CODECS
from pscluster.common.errors import Ended
from pscluster.common.member_link import MemberLink
from pscluster.common.model.plan import Layout, Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.net import shm
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send, Use
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import View
from pscluster.common.tables.memory import Allowance
from pscluster.common.tables.terms import Limits
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.heartbeat import BeatNow, Doing
from pscluster.worker.protocol.shelf import File
from pscluster.worker.protocol.wall_clock import WallClock
from pscluster.worker.runtime.buffers import HostMemory, reserve
from pscluster.worker.runtime.interface import BaseSession
from pscluster.worker.runtime.local_shard import MakeHolder, host_holder
from pscluster.worker.runtime.network import NetworkThread
from pscluster.worker.runtime.own_state import StateSource
from pscluster.worker.runtime.pool.device import Pooling
from pscluster.worker.runtime.pool.pool import Pool
from pscluster.worker.runtime.rounds.rounds import Overlapping
from pscluster.worker.runtime.step_stats import Loss, StepStats
from pscluster.worker.runtime.turns import Aim, Equipment, Mirror, Turn, Turns

if TYPE_CHECKING:
    from pscluster.worker.runtime.tables import Tables

SUPERSEDED_SECONDS = 1.0
REJOIN_SECONDS = 10.0
"""A worker that wakes after it was left out hears of its next view within this time."""
SETTLED_TURN = 3
"""By this turn of a view, the copies of the state that a worker has lent or fetched for it are freed."""
_USES = {"computing": Use.COMPUTING, "waiting": Use.BLOCKED}
"""What a state's time goes to. That of all others is the script's, or the engine's for testing and saving."""


class Session(BaseSession):
    """Owns the network thread, and does all the waiting for it. The training loop calls it.

    Waits end with `Ended` when the job does, and with `JobFailed` when its coordinator stays away.
    """

    _model: Model
    _turns: Turns
    _reserved: Floats
    """These three are set by `join`."""

    def __init__(self, config: NodeConfig, on_progress: OnProgress = lambda _: None) -> None:
        shm.keep_freed_memory()
        self._member_link = MemberLink(config)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: self._member_link.leave())
        self._network = NetworkThread(self._member_link)
        self._post = self._network.post
        self.me = self._member_link.member
        self._allowance = Allowance()
        self.clock = WallClock()
        self._post(self.clock)
        self._stats = StepStats(self._post, on_progress, self.clock)
        self._put_off: deque[e.Task | BaseException] = deque()
        """Tasks that were taken from the queue in the middle of a turn, and must wait for its end."""
        self._state, self._step = "starting", 0
        self._first_step = math.inf
        self._last_view = self._turns_in_view = 0
        self._turn_times = deque([0.0], maxlen=2)
        """When the last two turns were taken."""
        self._asking = threading.Lock()  # Without it, a script's threads would get each other's rows.

    def welcome(self) -> m.Welcome:
        """Waits for the coordinator to say what the job is."""
        while not isinstance(task := self._next_task(), m.Welcome):
            pass
        self._allowance.set_limit(task.job)
        return task

    def join(
        self,
        ready: m.Ready,
        initial: Callable[[], Floats],
        *,
        mirror: Mirror | None = None,
        holder: MakeHolder = host_holder,
        state: StateSource | None = None,
        frozen: File | None = None,
        pooling: Pooling | None = None,
        overlapping: Overlapping | None = None,
    ) -> None:
        assert ready.model is not None
        self._model = model = ready.model
        self._reserved = reserve(Layout(model.tensors).size, self._member_link.segment)
        if CODECS[model.sync.codec].packs or model.sync.auto:
            importlib.import_module("pscluster.common.codec.host")  # It compiles now, while nobody waits.
        served = None
        if model.tables:
            from pscluster.worker.runtime import tables

            served = tables.ServedTables(model, self._post, self._ask)
        limits, form_pool = Limits(self._allowance), pooling and functools.partial(self._form_pool, pooling)
        equipment = Equipment(
            initial, self._make_memory, holder, limits, mirror, served, state, form_pool, overlapping
        )
        self._turns = Turns(self.me, model, equipment, self._post)
        self._show("waiting")
        ready = replace(ready, pools=pooling is not None)
        wants_chunks = self.me.device != "cpu" or not model.updates_on_workers
        self._post(e.Joined(ready, mirror is not None and wants_chunks, frozen))

    def _make_memory(self, payloads: Payloads) -> HostMemory:
        if payloads.plan.tensors != self._model.tensors:  # The script has unfrozen some.
            self._reserved = reserve(payloads.plan.size, self._member_link.segment)
            self._reserved[: payloads.stride] = 0
        return HostMemory(self.me, payloads, self._reserved, for_gpu=self.me.device != "cpu")

    def _form_pool(self, pooling: Pooling, view: View, plan: Plan) -> Pool | None:
        pool = Pool(self.me, view, plan, pooling, self._post, self._network.tasks.put)
        return pool if pool.form(self._stays_in_view) else None

    @property
    def plan(self) -> Plan:
        assert self._turns.plan is not None, "there is no plan before the first turn"
        return self._turns.plan

    @property
    def tables(self) -> "Tables":
        tables = self._turns.tables
        assert tables is not None, "the model has no tables"
        return tables

    @property
    def has_news(self) -> bool:
        """Whether a task waits, which the next call of `next_turn` will do."""
        return bool(self._put_off) or not self._network.tasks.empty()

    def next_turn(self) -> Turn:
        while (self.has_news and not self._turns.is_urgent) or (turn := self._turns.take()) is None:
            self._do_next_task()
        self.clock.start()
        self._stats.reached(turn.view, turn.step)
        self._turns_in_view = self._turns_in_view + 1 if turn.view.number == self._last_view else 1
        self._last_view = turn.view.number
        self._turn_times.append(time.monotonic())
        if self._turns_in_view == SETTLED_TURN:
            shm.return_freed_memory()
        self._first_step = min(turn.step, self._first_step)
        self._step = turn.step
        self.begin("computing")
        return turn

    def check(self, *, leaving: bool = False) -> bool:
        own = self._turns.own
        if self._turns.rounds:
            return self._tend_rounds("leave" if leaving else "step")
        while self.has_news or (leaving and own.frozen_unsaved):
            if not self.has_news:
                self._show("waiting")
            task = self._next_task()
            if isinstance(task, e.NewView):
                self._put_off.appendleft(task)
                return False
            self._turns.do(task)
        own.lend()
        return True

    def settle(self) -> bool:
        return not self._turns.rounds or self._tend_rounds("settle")

    def _tend_rounds(self, aim: Aim) -> bool:
        """Is `check` where the exchange overlaps the steps."""
        state, began = self._state, time.perf_counter()
        while (goes_on := self._turns.tend(aim, has_news=self.has_news)) is None:
            if not self.has_news:
                self._show("waiting")
            self._turns.do(self._next_task())
        self._stats.waited(time.perf_counter() - began)
        if goes_on:
            self.begin(state)
        return goes_on

    def lend(self) -> None:
        self._turns.own.lend()

    def report(self, message: m.Message) -> None:
        if isinstance(message, m.Drifted):
            self._turns.own.drifted = True
        self._report_after_steps(message)

    def raised(self, exception: str, traceback: str) -> None:
        """Tells the coordinator of a script's exception. It reads no loss, as the device may be past use."""
        self._post(e.Report([Send(COORDINATOR, m.Raised(exception, traceback))]))

    def adopt_frozen(self, digest: str) -> None:
        self._post(e.Redeclared(digest))

    def assignment(self, request: m.Evaluate) -> m.Assignment:
        """Waits for the coordinator's answer. It asks again every second, since a new one may lead."""
        with self._blocked():
            while True:
                self._post(e.Report([Send(COORDINATOR, request)]))
                with contextlib.suppress(queue.Empty):
                    while not isinstance(answer := self._network.assignments.get(timeout=1), BaseException):
                        if answer.key == request.key:
                            return answer
                    self._network.assignments.put(answer)
                    raise answer

    def begin(self, state: str) -> None:
        leaves_loop = state == "finishing" != self._state
        self._show(state)
        if leaves_loop:  # The coordinator has other deadlines for this state.
            self._network.beat_now()
        self._stats.start_clock()

    def goes_on(self, turn: Turn, step: int, samples: int = 0) -> bool:
        if samples:
            self._stats.stepped_locally(samples)
        self._step = step
        self._post(Doing(self._state, step))
        return self._stays_in_view()

    def _stays_in_view(self) -> bool:
        while not self._network.tasks.empty():
            self._put_off.append(self._network.tasks.get())
        return not any(isinstance(task, e.NewView | BaseException) for task in self._put_off)

    def raise_if_ended(self) -> None:
        """Ends a wait for something outside the job in the way that the session's own waits end."""
        while not self._network.tasks.empty():
            self._put_off.append(self._network.tasks.get())
        for task in self._put_off:
            if isinstance(task, BaseException):
                raise task

    def superseded(self, turn: Turn) -> bool:
        """Whether a new view has come, in which the turn's weights may be gone. It waits a little for one."""
        return self.sees_new_view(SUPERSEDED_SECONDS)

    def sees_new_view(self, seconds: float) -> bool:
        """Waits so long for a new view. All tasks are left for `next_turn`."""
        deadline = time.monotonic() + seconds
        while not any(isinstance(task, e.NewView) for task in self._put_off):
            try:
                self._put_off.append(self._network.tasks.get(timeout=max(0, deadline - time.monotonic())))
            except queue.Empty:
                return False
        return True

    def was_left_out(self, view: View) -> bool:
        """Whether the job has gone on from this view while the worker was frozen. All tasks are left.

        The last version that it has read from shared memory may then have been overwritten.
        """

        def is_return(task: e.Task | BaseException) -> bool:
            later = task.order.next if isinstance(task, e.Entering) else getattr(task, "view", None)
            seat = later.seat(self.me.id) if isinstance(later, View) else None
            return seat is not None and seat.since > view.number

        if view.solo or not self._network.stood_still_since(self._turn_times[0]):
            return False
        deadline = time.monotonic() + REJOIN_SECONDS
        while not any(map(is_return, self._put_off)):
            self.raise_if_ended()
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True

    def absorb(self) -> None:
        """Gives the mirror the replies that have come so far."""
        while self.has_news:
            task = self._next_task()
            if not isinstance(task, e.Arrived):
                return self._put_off.appendleft(task)
            self._turns.do(task)

    def push(
        self,
        turn: Turn,
        chunks: Sequence[int],
        weight: float,
        hyper: Hyper,
        absent: Sequence[int] = (),
        *,
        packed: bool = False,
    ) -> None:
        self._turns.push(turn, chunks, weight, hyper, absent, packed=packed)

    def finish(
        self,
        turn: Turn,
        samples: int,
        loss: Loss,
        hyper: Hyper,
        absent: Sequence[int] = (),
        weight: float | None = None,
    ) -> None:
        self._turns.finish(
            turn, weight if weight is not None and turn.view.overlaps else samples, hyper, absent
        )
        step = self._model.after(turn.step)
        self._stats.pushed(turn.view, step, samples, loss, weight, skipped=turn.skipped)

    def finish_burst(self, turn: Turn, steps: Sequence[tuple[int, float]], *, halted: bool) -> None:
        """Ends a lone worker's turn in which it has applied several steps, each with its samples and loss.

        If it has `halted`, the gradient of the next one was not finite.
        """
        self._turns.finish_burst(turn, len(steps), halted=halted)
        self._stats.burst(turn.view, turn.step, steps)

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._post(m.Logged(step, figures))

    def expect(self, horizon: m.Horizon) -> None:
        self._post(horizon)

    def report_steps(self, *, wait: bool) -> None:
        self._stats.report(wait=wait)

    def evaluated(self, turn: Turn, totals: dict[str, float], failure: str = "") -> None:
        """Reports test results. At the job's last step every worker must, if only with no totals."""
        self._report_after_steps(m.Evaluated(turn.view.number, turn.step, totals, failure))

    def rescue(self, *, always: bool = False) -> None:
        """After an exception, this worker may have the only copy of the model, so it leaves in order."""
        if self._first_step == math.inf:
            return
        holder, held = self._turns.holder, self._turns.own.held
        stamp = holder.stamp if holder else held if self._model.worker_state else None
        if (always or (stamp and stamp.step > self._first_step)) and not (
            self.torn or (holder and holder.torn)
        ):
            self._member_link.leave()
            with contextlib.suppress(Exception, Ended):  # The device may be past use.
                self.report_steps(wait=True)
                while True:
                    self._do_next_task()

    def close(self) -> None:
        self._network.close()
        self._stats.close()

    def _show(self, state: str) -> None:
        """Sets the state that the worker's beats carry."""
        self._state = state
        self.clock.turn_to(_USES.get(state, Use.SCRIPT))
        self._post(Doing(state, self._step))

    @contextlib.contextmanager
    def _blocked(self) -> Iterator[None]:
        """Surrounds a wait after which the worker goes on with whatever it was doing."""
        state, use = self._state, self.clock.turn_to(Use.BLOCKED)
        self._show("waiting")
        yield
        self._show(state)
        self.clock.turn_to(use)

    def _report_after_steps(self, message: m.Message) -> None:
        """Sends a message that may end the job, so the coordinator must have heard of all steps before it."""
        self.report_steps(wait=True)
        self._post(BeatNow())
        self._post(e.Report([Send(COORDINATOR, message)]))

    def _do_next_task(self) -> None:
        if self._state != "waiting":
            self._show("waiting")
        task = self._next_task()
        if isinstance(task, m.Arm):  # Copying a large state takes longer than a stopping job would wait.
            self._show("saving")
        self._turns.do(task)

    def _next_task(self) -> e.Task:
        """Waits for a task. The network thread keeps the deadlines, and sends an error when one passes."""
        task = self._put_off.popleft() if self._put_off else self._network.tasks.get()
        if isinstance(task, BaseException):
            self._put_off.appendleft(task)  # Every later wait must end in the same way.
            raise task
        return task

    def _ask(self, question: e.Question) -> e.Answered:
        """Waits for rows of the servers' tables. After a view change the machine asks for them again."""
        with self._asking, self._blocked():  # A lost reply then shows as a stall.
            self._post(e.Asked(question))
            answer = self._network.answers.get()
        if isinstance(answer, BaseException):
            self._network.answers.put(answer)
            raise answer
        return answer
