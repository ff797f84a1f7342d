"""A worker's session that records, for a trace, when the worker computes and when it waits."""

import time

from pscluster.common import trace
from pscluster.worker.runtime.session import Session, Turn


class TracedSession(Session):
    _doing: tuple[str, float] | None = None
    _step = -1

    def begin(self, state: str) -> None:
        self._switch({"computing": "compute", "evaluating": "test"}.get(state, state))
        super().begin(state)

    def next_turn(self) -> Turn:
        doing, stopped, self._doing = self._doing, time.monotonic(), None
        turn = super().next_turn()
        step, self._step = self._step, turn.step
        if doing:
            if step < trace.STEPS.start < turn.step:  # A burst or a period holds the first traced step.
                step = trace.STEPS.start
            trace.add(*doing, stopped, step)
            trace.add("wait", stopped, time.monotonic(), step)
        trace.reach(turn.step)
        self._doing = "compute", time.monotonic()
        return turn

    def _switch(self, name: str) -> None:
        if self._doing:
            trace.add(*self._doing, time.monotonic(), self._step)
            self._doing = name, time.monotonic()
