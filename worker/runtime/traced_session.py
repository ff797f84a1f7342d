"""A worker's session that records, for a trace, when the worker computes and when it waits."""

import time

from pscluster.common import trace
from pscluster.worker.runtime.session import Session
from pscluster.worker.runtime.turns import Turn


class TracedSession(Session):
    """Adds a span to the trace each time that the worker turns to something else."""

    _span: tuple[str, float] | None = None
    """What the worker is doing, and since when."""
    _step = -1

    def begin(self, state: str) -> None:
        self._switch({"computing": "compute", "evaluating": "test"}.get(state, state))
        super().begin(state)

    def next_turn(self) -> Turn:
        doing, stopped, self._span = self._span, time.monotonic(), None
        turn = super().next_turn()
        step, self._step = self._step, turn.step
        if doing:
            if step < trace.STEPS.start < turn.step:  # A burst or a period holds the first traced step.
                step = trace.STEPS.start
            trace.add(*doing, stopped, step)
            trace.add("wait", stopped, time.monotonic(), step)
        trace.reach(turn.step)
        self._span = "compute", time.monotonic()
        return turn

    def _switch(self, name: str) -> None:
        if self._span:
            trace.add(*self._span, time.monotonic(), self._step)
            self._span = name, time.monotonic()
