"""What stands in for a job when a script is run with plain `python`: one process, and no network."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from pscluster.common.errors import JobFailed
from pscluster.common.model.plan import Layout, Plan
from pscluster.common.model.tensors import ENDLESS, Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Member, Seat, Stamp, View
from pscluster.common.tables.memory import Allowance
from pscluster.common.tables.terms import Limits
from pscluster.worker.protocol.exchange import seed
from pscluster.worker.protocol.shelf import File
from pscluster.worker.protocol.wall_clock import WallClock
from pscluster.worker.runtime.interface import BaseSession
from pscluster.worker.runtime.local_shard import Holder, MakeHolder, host_holder
from pscluster.worker.runtime.own_state import Handover, StateSource
from pscluster.worker.runtime.pool.device import Pooling
from pscluster.worker.runtime.rounds.rounds import Overlapping
from pscluster.worker.runtime.step_stats import Loss
from pscluster.worker.runtime.turns import Mirror, Turn

if TYPE_CHECKING:
    from pscluster.worker.runtime.tables import Tables

log = logging.getLogger(__name__)

BUCKETS = 16
"""A table is cut into so many buckets. Their indexes grow one by one, so no step waits for a large one."""


class OfflineSession(BaseSession):
    """Owns the model's holder, and plays the coordinator for it. The script's training loop calls it.

    As in a job, a step whose gradient is not finite changes nothing, and several in a row are a failure.
    """

    _plan: Plan
    _view: View
    _holder: Holder
    _max_skipped: int
    """These four are set by `join`."""

    def __init__(self) -> None:
        self.me = Member("alone", "alone", "worker", "localhost", os.getpid())
        self.clock = WallClock()
        self._skipped = 0
        self._last: int | None = None
        """The step of the last turn."""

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
        model = ready.model
        assert model is not None
        self._plan = Plan(model.tensors, Layout(model.tensors).size)
        seats = (Seat(self.me, 1, model.batch),)
        self._view = View(1, seats, seats, ((0,),) * BUCKETS, self.plan.values, model.digest)
        self._holder, self._max_skipped = holder(self.me.id, model, self.plan), model.max_skipped
        self._holder.keep_tables(model, self._view, Limits(Allowance()))
        self._holder.handle(m.Prepare(self._view, model), [])
        self._holder.handle(m.Restore(1, Stamp(0, 1), {}, model.updates_on_workers), [])
        if not model.updates_on_workers:
            for _, part, arrays in seed(self._view, self.plan, initial()):
                self._holder.handle(part, list(arrays))

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def tables(self) -> "Tables":
        assert self._holder.tables is not None, "the model has no tables"
        return self._holder.tables

    def next_turn(self) -> Turn:
        if not self._holder.may_go_on:
            raise JobFailed(
                "the tables have filled this machine's memory; spread them over servers with ps-launch"
            )
        assert self._holder.stamp is not None
        step = self._holder.stamp.step
        how: Any = "initial" if self._last is None else "kept" if step == self._last else "stepped"
        self._last = step
        return Turn(
            self._view, step, self._holder.weights, self._holder.gradient, step, None, Handover(how, {})
        )

    def begin(self, state: str) -> None:
        """Does nothing: without a launcher there is no coordinator to report to."""

    def goes_on(self, turn: Turn, step: int, samples: int = 0) -> bool:
        return True

    def log(self, step: int, figures: dict[str, float]) -> None:
        print(f"step {step}: {', '.join(f'{name} {value:.6g}' for name, value in figures.items())}")

    def report_steps(self, *, wait: bool) -> None:
        """Does nothing: without a launcher there is no coordinator to report to."""

    def report(self, message: m.Message) -> None:
        """Only lets the job go on after its planned end, since no other worker waits for this one."""
        if isinstance(message, m.Extend):
            self._view = replace(self._view, end=ENDLESS)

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
        """Does nothing: there are no servers, and `finish` applies the gradient."""

    def finish(
        self,
        turn: Turn,
        samples: int,
        loss: Loss,
        hyper: Hyper,
        absent: Sequence[int] = (),
        weight: float | None = None,
    ) -> None:
        everything = range(len(self.plan.tensors))
        if self._holder.step(hyper, absent if samples else everything)[0]:
            self._skipped = 0
            return
        self._skipped += 1
        if self._skipped >= self._max_skipped:
            raise JobFailed(f"the gradient was not finite in {self._skipped} steps in a row; lower the rate")
        log.warning("the gradient was not finite at step %d, so that step changes nothing", turn.step)
        self._holder.step(hyper, everything)
