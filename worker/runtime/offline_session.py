"""What stands in for a job when a script is run with plain `python`: one process, and no network."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pscluster.common.errors import JobFailed
from pscluster.common.model.plan import Layout, Plan
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Member, Seat, Stamp, View
from pscluster.common.tables.memory import Allowance
from pscluster.common.tables.terms import Limits
from pscluster.worker.protocol.exchange import seed
from pscluster.worker.runtime.local_shard import MakeHolder, host_holder
from pscluster.worker.runtime.session import Mirror, Turn
from pscluster.worker.runtime.step_stats import Loss

if TYPE_CHECKING:
    from pscluster.worker.runtime.tables import Tables

log = logging.getLogger(__name__)

BUCKETS = 16
"""Of tables. Each one's index grows by itself, so that no step waits for a large one."""


class Alone:
    """Has the methods of `Session` that a training loop uses, and treats a non-finite gradient alike."""

    def __init__(self) -> None:
        self.me = Member("alone", "alone", "worker", "localhost", os.getpid())
        self._skipped = 0

    def join(
        self,
        ready: m.Ready,
        initial: Callable[[], Floats],
        *,
        mirror: Mirror | None = None,
        holder: MakeHolder = host_holder,
    ) -> None:
        model = ready.model
        assert model is not None
        self.plan = Plan(model.tensors, Layout(model.tensors).size)
        seats = (Seat(self.me, 1, model.batch),)
        self._view = View(1, seats, seats, ((0,),) * BUCKETS, self.plan.values, model.digest)
        self._solo, self._max_skipped = holder(self.me.id, model, self.plan), model.max_skipped
        self._solo.keep_tables(model, self._view, Limits(Allowance()))
        self._solo.handle(m.Prepare(self._view, model), [])
        self._solo.handle(m.Restore(1, Stamp(0, 1), {}), [])
        for _, part, arrays in seed(self._view, self.plan, initial()):
            self._solo.handle(part, list(arrays))

    @property
    def tables(self) -> "Tables":
        assert self._solo.tables is not None, "the model has no tables"
        return self._solo.tables

    def next_turn(self) -> Turn:
        if not self._solo.may_go_on:
            raise JobFailed(
                "the tables have filled this machine's memory; spread them over servers with ps-launch"
            )
        assert self._solo.stamp is not None
        step = self._solo.stamp.step
        return Turn(self._view, step, self._solo.weights, self._solo.gradient, step)

    def begin(self, state: str) -> None:
        """Nobody is told."""

    def goes_on(self, turn: Turn, step: int) -> bool:
        return True

    def log(self, step: int, figures: dict[str, float]) -> None:
        print(f"step {step}: {', '.join(f'{name} {value:.6g}' for name, value in figures.items())}")

    def report_steps(self, *, wait: bool) -> None:
        """Nobody is told."""

    def push(
        self, turn: Turn, chunks: Sequence[int], weight: float, hyper: Hyper, absent: Sequence[int] = ()
    ) -> None:
        """There are no servers: `finish` applies the gradient."""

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
        if self._solo.step(hyper, absent if samples else everything)[0]:
            self._skipped = 0
            return
        self._skipped += 1
        if self._skipped >= self._max_skipped:
            raise JobFailed(f"the gradient was not finite in {self._skipped} steps in a row; lower the rate")
        log.warning("the gradient was not finite at step %d, so that step changes nothing", turn.step)
        self._solo.step(hyper, everything)
