"""A worker that trains alone holds the whole model on its device and updates it there, with no round trip.

To the coordinator it is the view's only server, so view changes and checkpoints work as ever.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.snapshot import WINDOW, SnapshotQueue
from pscluster.common.protocol.view import Stamp, View
from pscluster.common.tables.terms import Limits
from pscluster.worker.runtime.flat_optimizer import FlatOptimizer, HostArithmetic

if TYPE_CHECKING:
    from pscluster.worker.runtime.tables import OwnTables


class Holder(ABC):
    """Answers the coordinator as a server would. A subclass owns the one version, and updates it in place.

    `Turns` and `OfflineSession` call it, on the computing thread.
    """

    weights: Any = None
    gradient: Any = None
    """These two are flat arrays on the device, or None if the holder keeps separate tensors."""
    tables: "OwnTables | None" = None
    """If the model has tables, `_apply` must count their gradient in its norm and its check for NaN."""

    def __init__(self, member_id: str, plan: Plan) -> None:
        self._id, self._plan = member_id, plan
        self.stamp: Stamp | None = None
        self.torn = False
        """True while the version is being changed. If an exception leaves it so, there is nothing to save."""
        self._view = 0
        self._target: Stamp | None = None
        """The version that is being restored."""
        self._lacking: set[int] = set()
        self._fetches: deque[Send] = deque()
        self._armed: dict[int, bool] = {}
        """The versions that the coordinator wants to save, and whether with the optimiser's state."""
        self.snapshots = SnapshotQueue()

    @abstractmethod
    def _apply(self, hyper: Hyper, absent: Collection[int]) -> bool:
        """Returns False, with nothing changed, if the gradient is not finite."""

    @abstractmethod
    def _load(self, chunk: int, counts: tuple[int, ...], arrays: list[Floats]) -> None:
        """Takes one chunk of the version to go on from. In the last call, `_lacking` is empty."""

    @abstractmethod
    def _export(self, with_state: bool) -> tuple[Sequence[Floats], Sequence[int]]:
        """Returns the weights and the state's rows, flat and on the host, and each tensor's update count."""

    def keep_tables(self, model: Model, view: View, limits: Limits) -> None:
        """Makes the model's tables, if it has any. Call it once, before the first `Prepare`."""
        if model.tables:
            from pscluster.worker.runtime import tables

            self.tables = tables.OwnTables(self._id, model, view, limits)

    def _enter(self, view: int) -> None:
        self._view, self._target = view, None
        self._lacking, self._fetches, self._armed = set(), deque(), {}
        self.snapshots = SnapshotQueue(self.tables.keeper.next_part) if self.tables else SnapshotQueue()

    def handle(self, message: m.Message, arrays: list[Floats]) -> list[Send]:
        if isinstance(message, m.Prepare):
            self._enter(message.next.number)
            held = ((self.stamp, tuple(self._plan.chunks)),) if self.stamp else ()
            if self.tables:
                self.tables.keeper.enter(message.next)
                return [Send(COORDINATOR, m.Holding(self._view, held + self.tables.keeper.holdings()))]
            return [Send(COORDINATOR, m.Holding(self._view, held))]
        if not isinstance(message, m.InView) or message.view != self._view:
            return []
        match message:
            case m.Restore(view, stamp, sources, blank):
                if blank:
                    self.stamp = stamp
                elif stamp != self.stamp:
                    self.stamp, self._target, self._lacking = None, stamp, set(self._plan.chunks)
                    dense = (chunk for chunk in sources if chunk in self._plan.chunks)
                    self._fetches.extend(Send(COORDINATOR, m.Fetch(view, stamp, chunk)) for chunk in dense)
                sends = self.tables.keeper.restore(message) if self.tables else []
                return sends + self._go_on_restoring(WINDOW)
            case m.RowPart() if self.tables:
                return self.tables.keeper.receive(COORDINATOR, message, arrays) + self._go_on_restoring(0)
            case m.Part(_, stamp, chunk, counts) if stamp == self._target and chunk in self._lacking:
                self._lacking.remove(chunk)
                self._load(chunk, counts, arrays)
                return self._go_on_restoring(1)
            case m.Arm(view, step, with_state) if self.stamp:
                if step < self.stamp.step:
                    return [Send(COORDINATOR, m.Missed(view, step, self.stamp.step))]
                self._armed[step] = with_state
                return self._snapshot(self.stamp)
            case m.Stored():
                return self.snapshots.stored()
        return []

    def step(self, hyper: Hyper, absent: Collection[int]) -> tuple[bool, list[Send]]:
        """Applies the gradient. Returns False, with nothing changed, if that is not finite."""
        self.torn = True
        applied = self._apply(hyper, absent)
        sends = self.tables.end_step(applied) if self.tables else []
        return applied, sends + self.advance(int(applied), halted=not applied)

    @property
    def may_go_on(self) -> bool:
        return self.tables is None or self.tables.keeper.may_go_on

    @property
    def armed(self) -> Collection[int]:
        """The versions that are to be saved. A burst of steps must stop at each."""
        return self._armed.keys()

    def advance(self, steps: int, *, halted: bool) -> list[Send]:
        """Notes that so many steps were applied. If the worker has `halted`, the next one was not finite."""
        assert self.stamp is not None
        self.torn = False
        if steps:
            self.stamp = Stamp(self.stamp.step + steps, self._view)
        fault = [Send(COORDINATOR, m.NonFinite(self._view, self.stamp.step, (self._id,)))] if halted else []
        return (self._snapshot(self.stamp) if steps else []) + fault

    def _go_on_restoring(self, fetches: int) -> list[Send]:
        if self._lacking or (self.tables and self.tables.keeper.restoring):
            return [self._fetches.popleft() for _ in range(min(fetches, len(self._fetches)))]
        self.stamp = self.stamp or self._target
        return [Send(COORDINATOR, m.Restored(self._view))]

    def _snapshot(self, stamp: Stamp) -> list[Send]:
        if stamp.step not in self._armed:
            return []
        with_state = self._armed.pop(stamp.step)
        rows, counts = self._export(with_state)
        sends = []
        for chunk in self._plan.chunks:
            own = tuple(counts[segment.tensor] for segment in self._plan.segments[chunk])
            part = m.Part(self._view, stamp, chunk, own)
            sends += self.snapshots.add(part, [row[self._plan.span(chunk)] for row in rows])
        if self.tables:
            self.tables.keeper.save(stamp.step, with_state)
        return sends + self.snapshots.release()


class Solo(Holder):
    """Runs the servers' update rule on flat arrays."""

    def __init__(self, member_id: str, plan: Plan, optimizer: FlatOptimizer) -> None:
        super().__init__(member_id, plan)
        self._arithmetic, self._optimizer = optimizer.arithmetic, optimizer
        self.version = self._optimizer.version
        self.weights, self.gradient = self.version.weights, self._optimizer.gradient

    def _apply(self, hyper: Hyper, absent: Collection[int]) -> bool:
        applied = self._optimizer.apply(hyper, absent, self.tables.squares if self.tables else 0.0)
        if self.tables and len(absent) < len(self._plan.tensors):
            self.tables.factor = self._optimizer.factor
        return applied

    def _load(self, chunk: int, counts: tuple[int, ...], arrays: list[Floats]) -> None:
        span = self._plan.span(chunk)
        for index, row in enumerate([self.version.weights, *self.version.state]):
            self._arithmetic.upload(
                arrays[index] if index < len(arrays) else np.zeros_like(arrays[0]), row[span]
            )
        for segment, count in zip(self._plan.segments[chunk], counts, strict=True):
            self.version.counts[segment.tensor] = count

    def _export(self, with_state: bool) -> tuple[Sequence[Floats], Sequence[int]]:
        on_device = [self.version.weights, *(self.version.state if with_state else ())]
        return [self._arithmetic.download(row) for row in on_device], self.version.counts


MakeHolder = Callable[[str, Model, Plan], Holder]
"""Makes a holder for the member with that id. It is called only if the worker comes to train alone."""


def host_holder(member_id: str, model: Model, plan: Plan) -> Holder:
    return Solo(member_id, plan, FlatOptimizer(model, HostArithmetic()))
