"""A worker's part in a job, as its computing thread sees it: wait for a turn, compute, push."""

import contextlib
import functools
import importlib
import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pscluster.common.errors import Ended
from pscluster.common.member_link import MemberLink
from pscluster.common.model.plan import Layout, Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.net import shm
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.payload import Payloads
from pscluster.common.protocol.view import Stamp, View
from pscluster.common.tables.memory import Allowance
from pscluster.common.tables.terms import Limits
from pscluster.worker.protocol.exchange import Exchange, seed
from pscluster.worker.runtime.buffers import HostMemory, reserve
from pscluster.worker.runtime.local_shard import Holder, MakeHolder, host_holder
from pscluster.worker.runtime.network import Arrived, Channel, Order
from pscluster.worker.runtime.step_stats import Loss, StepBook

if TYPE_CHECKING:
    from pscluster.common.codec.host import Encoder
    from pscluster.worker.runtime.tables import ServedTables, Tables

WINDOW_CHUNKS, ON_ONE_HOST = 2, 4
"""Pushes to one server that may be on their way at once, until the link shows that it needs more."""
ENCODED_AT_ONCE = 4
SUPERSEDED_SECONDS = 1.0


class Turn(NamedTuple):
    """One attempt at a step. If the view changes meanwhile, its pushes are dropped and a new turn comes."""

    view: View
    step: int
    weights: Any
    """Version `step` as a flat array, to be read only. It is on the host, unless the view is `solo`."""
    gradient: Any
    """The flat array to fill, in the same place as `weights`."""
    batch: int
    """The number of the batch to compute on. It is `step`, except in async mode."""
    upcoming: int | None = None
    """In async mode, the batch that will most likely follow."""

    @property
    def skipped(self) -> bool:
        """An earlier attempt was not finite, so this one must change nothing."""
        return self.batch in self.view.skipped


class Mirror(Protocol):
    """Keeps a device's copy of the weights. Its methods are called within `next_turn` and `absorb`."""

    def release(self) -> None:
        """The host's buffers are about to be mapped anew."""

    def attach(self, memory: HostMemory) -> None: ...

    def arrived(self, stamp: Stamp, chunks: Sequence[int], weights: Floats, form: m.Form) -> None:
        """`stamp` has the present view. If it changes, the version that was arriving stays incomplete.

        `weights` has the chunks whole. If they came packed, the memory's `changes` has that as well.
        """


class Session:
    """Waits end with `Ended` when the job does, and with `JobFailed` when its coordinator stays away."""

    def __init__(self, config: NodeConfig, on_progress: OnProgress = lambda _: None) -> None:
        shm.keep_freed_memory()
        self._attendance = MemberLink(config)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: self._attendance.leave())
        self._channel = Channel(self._attendance)
        self.me = self._attendance.member
        self._plan: Plan | None = None
        self._handout: m.Handout | None = None
        self._encoder: Encoder | None = None
        self._memory: HostMemory | None = None
        self._solo: Holder | None = None
        self._served: ServedTables | None = None
        self._allowance = Allowance()
        self._view: View | None = None
        self._due: int | None = None
        self._first_step = math.inf
        self._put_off: Order | None = None
        self._book = StepBook(self._channel, on_progress)

    def welcome(self) -> m.Welcome:
        while True:
            news = self._next_news()
            if isinstance(news, Order) and isinstance(news.message, m.Welcome):
                self._allowance.set_limit(news.message.job)
                return news.message

    def join(
        self,
        ready: m.Ready,
        initial: Callable[[], Floats],
        *,
        mirror: Mirror | None = None,
        holder: MakeHolder = host_holder,
    ) -> None:
        """`initial` gives version 0 as a flat array; only the worker that the coordinator picks is asked."""
        assert ready.model is not None
        self._model: Model = ready.model
        self._initial, self._mirror, self._holder = initial, mirror, holder
        self._own = reserve(Layout(ready.model.tensors).size, self._attendance.segment)
        if ready.model.sync.codec != "none":
            importlib.import_module("pscluster.common.codec.host")  # Compiles now, while nobody waits.
        if ready.model.tables:
            from pscluster.worker.runtime import tables

            self._served = tables.ServedTables(ready.model, self._channel)
        self._channel.announce_each = mirror is not None
        self._channel.state = "waiting"

        def declare() -> list[Send]:
            self._attendance.declare(ready)
            return []

        self._channel.post(declare)

    @property
    def plan(self) -> Plan:
        assert self._plan is not None, "there is no plan before the first turn"
        return self._plan

    @property
    def tables(self) -> "Tables":
        tables = self._solo.tables if self._solo else self._served
        assert tables is not None, "the model has no tables"
        return tables

    @property
    def has_news(self) -> bool:
        return self._put_off is not None or not self._channel.inbox.empty()

    def next_turn(self) -> Turn:
        """Waits for the version after the last push; or, after a view change, for the one to go on from."""
        channel = self._channel
        channel.state = "waiting"
        while self._due is None or self.has_news or (self._solo and not self._solo.may_go_on):
            news, self._put_off = self._put_off or self._next_news(), None
            if isinstance(news, Order):
                self._obey(news.message, news.arrays)
            else:
                self._take(news)
        assert self._view is not None
        step, self._due = self._due, None
        self._book.reached(self._view, step, asynchronous=self._model.sync.mode == "async")
        channel.step, self._first_step = step, min(step, self._first_step)
        self.begin("computing")
        if self._view.solo and self._solo:
            return Turn(self._view, step, self._solo.weights, self._solo.gradient, step)
        assert self._memory is not None
        weights, given = self._memory.buffers.version(step), self._handout
        batch, upcoming = (given.batch, given.upcoming) if given and given.batch is not None else (step, None)
        return Turn(self._view, step, weights, self._memory.gradient, batch, upcoming)

    def goes_on(self, turn: Turn, step: int) -> bool:
        """Shows progress within a period. If the view has changed, the rest is in vain."""
        self._channel.step = step
        return self._channel.newest_view == turn.view.number and self._channel.running

    def superseded(self, turn: Turn) -> bool:
        """Whether a new view has come, in which the turn's weights may be gone. It waits a little for one."""
        deadline = time.monotonic() + SUPERSEDED_SECONDS
        while self._channel.newest_view == turn.view.number and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._channel.newest_view != turn.view.number

    def absorb(self) -> None:
        """Gives the mirror the replies that have come so far."""
        while self._put_off is None and not self._channel.inbox.empty():
            news = self._next_news()
            if isinstance(news, Order):
                self._put_off = news
            else:
                self._take(news)

    def begin(self, state: str) -> None:
        """Says what this worker does now, so that it is not taken for a stall. Restarts the step's clock."""
        self._channel.state = state
        self._book.start_clock()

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
        """Lends finished chunks of the gradient until the next turn. One thread at a time may call it.

        If the step has a codec, they are packed here, unless a GPU has `packed` them already.
        """
        exchange, memory, view = self._channel.exchange, self._memory, turn.view.number
        if not chunks or not exchange or not memory or turn.view.solo:
            return
        codec = memory.payloads.packer(turn.step) if weight and not packed else None
        size = ENCODED_AT_ONCE if codec else len(chunks)
        for some in (chunks[start : start + size] for start in range(0, len(chunks), size)):
            if codec:
                self._encoder = self._encoder or codec.encoder()
                for chunk in some:
                    values, out = memory.gradient[self.plan.span(chunk)], memory.packed[codec.span(chunk)]
                    self._encoder.encode(view, chunk, values, absent, out)
            self._channel.post(functools.partial(exchange.push, view, turn.step, some, weight, hyper, absent))

    def finish(
        self,
        turn: Turn,
        samples: int,
        loss: Loss,
        hyper: Hyper,
        absent: Sequence[int] = (),
        weight: float | None = None,
    ) -> None:
        """Ends a turn whose gradient is complete and, if there are servers, is being pushed.

        `weight` is what `loss` is the mean over, if not the samples.
        """
        if turn.view.solo and self._solo:
            applied, sends = self._solo.step(hyper, absent if samples else range(len(self._model.tensors)))
            self._due = turn.step + 1 if applied else None
            self._tell(sends)
        elif self._served:
            self._served.end_turn(turn.view, turn.step)
        self._book.pushed(
            turn.view, self._model.after(turn.step), samples, loss, weight, skipped=turn.skipped
        )

    def finish_burst(self, turn: Turn, steps: Sequence[tuple[int, float]], *, halted: bool) -> None:
        """Ends a lone worker's turn in which it has applied several steps, each with its samples and loss.

        If it has `halted`, the gradient of the next one was not finite.
        """
        assert self._solo is not None
        self._tell(self._solo.advance(len(steps), halted=halted))
        self._due = None if halted else turn.step + len(steps)
        self._book.burst(turn.view, turn.step, steps)

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._channel.logs.append(m.Logged(step, figures))

    def report_steps(self, *, wait: bool) -> None:
        """Passes on the finished steps whose loss is known; with `wait`, all of them."""
        self._book.report(wait=wait)

    def evaluated(self, turn: Turn, totals: dict[str, float], failure: str = "") -> None:
        """At the job's last step, every worker must call this, if only with no totals."""
        self.report_steps(wait=True)
        report = Send(COORDINATOR, m.Evaluated(turn.view.number, turn.step, totals, failure))
        self._channel.post(lambda: [*self._channel.flush(), report])

    def quit(self, turn: Turn) -> None:
        """Ends the whole job early, at this turn's version."""
        self.report_steps(wait=True)
        report = Send(COORDINATOR, m.Quit(turn.view.number, turn.step))
        self._channel.post(lambda: [*self._channel.flush(), report])

    def rescue(self) -> None:
        """After an exception, a lone worker has the only copy of the model. It leaves once that is saved."""
        solo = self._solo
        if solo and solo.stamp and solo.stamp.step > self._first_step and not solo.torn:
            self._attendance.leave()
            with contextlib.suppress(Exception, Ended):  # The device may be past use.
                self.report_steps(wait=True)
                while True:
                    self._due = None
                    self.next_turn()

    def close(self) -> None:
        self._channel.close()
        self._book.close()

    def _next_news(self) -> Arrived | Order:
        news = self._channel.inbox.get()  # The channel keeps the deadlines, and reports when one passes.
        if isinstance(news, BaseException):
            self._channel.inbox.put(news)
            raise news
        return news

    def _take(self, news: Arrived) -> None:
        if self._view and self._memory and news.view == self._view.number:
            if self._mirror:
                weights = self._memory.buffers.version(news.step)
                self._mirror.arrived(Stamp(news.step, news.view), news.chunks, weights, news.form)
            self._due, self._handout = news.step if news.complete else None, news.handout

    def _tell(self, sends: Sequence[Send]) -> None:
        if self._solo and self._solo.tables:
            self._channel.tables = self._solo.tables.keeper.figures()
            if any(isinstance(send.message, m.RowsSaved) for send in sends):
                self._channel.post(self._channel.flush)  # The last status then has the final figures.
        if sends:
            self._channel.post(lambda: sends)

    def _obey(self, message: m.Message, arrays: list[Floats]) -> None:
        if isinstance(message, m.Prepare | m.Seed | m.Activate):
            self._plan = self._plan or Plan(self._model.tensors, message.next.chunk_values)
            self._view, self._due = None, None
        if isinstance(message, m.Prepare) and not self._solo:
            self._solo = self._channel.solo = self._holder(self.me.id, self._model, self.plan)
            self._solo.keep_tables(self._model, message.next, Limits(self._allowance))
        if isinstance(message, m.Activate):
            self._activate(message)
        elif isinstance(message, m.Seed):
            self._seed(message.next)
        elif self._solo:
            self._tell(self._solo.handle(message, arrays))

    def _seed(self, view: View) -> None:
        parts = seed(view, self.plan, self._initial())
        if view.solo and self._solo:
            return self._tell([s for _, part, arrays in parts for s in self._solo.handle(part, list(arrays))])

        def send() -> list[Send]:
            self._channel.peers.enter(view)
            return parts

        self._channel.post(send)

    def _activate(self, order: m.Activate) -> None:
        view = order.next
        if view.solo:
            self._view, self._due = view, order.stamp.step
            return
        self._solo = self._channel.solo = None
        if self._served:
            self._served.buckets = len(view.placement)
        fresh = self._memory is None
        if self._memory is None:
            payloads, for_gpu = Payloads(self._model, self.plan), self.me.device != "cpu"
            self._memory = HostMemory(self.me, payloads, self._own, for_gpu=for_gpu)
            chunks = WINDOW_CHUNKS if len({own.host for own in view.members.values()}) > 1 else ON_ONE_HOST
            window = chunks * 4 * (payloads.codec or self.plan).length(0)
            self._channel.exchange = Exchange(self.me, payloads, self._memory.buffers, window, time.monotonic)
        if len(view.team(self.me)) > 1:
            importlib.import_module(
                "pscluster.worker.protocol.relay"
            )  # Here, since its kernels take time to load.
        stale = self._memory.stale(view)
        if stale or fresh:
            if self._mirror:
                self._mirror.release()
            unreachable = self._memory.remap(stale)
            if self._mirror:
                self._mirror.attach(self._memory)
            if unreachable:
                return self._tell([Send(COORDINATOR, m.Broken(view.number, unreachable.id))])
        self._view = view
        self._channel.post(lambda: self._channel.activate(order))
