"""The figures that scripts log, gathered into one point for each step."""

from collections import defaultdict
from collections.abc import Sequence

from pscluster.common.protocol.messages import Logged

MAX_OPEN_STEPS = 100_000


class UserMetrics:
    """Holds the figures of each step until every worker has gone past that step. `History` calls it."""

    def __init__(self) -> None:
        self._open: dict[int, dict[str, dict[str, float]]] = {}

    def add(self, worker: str, logs: Sequence[Logged]) -> None:
        for logged in logs:
            if logged.step in self._open or len(self._open) < MAX_OPEN_STEPS:
                figures = self._open.setdefault(logged.step, defaultdict(dict))
                for name, value in logged.figures.items():
                    figures[name][worker] = value

    def roll_back(self, step: int) -> None:
        self._open = {earlier: figures for earlier, figures in self._open.items() if earlier <= step}

    def close(self, before: float) -> list[tuple[int, dict[str, float]]]:
        """Removes and returns the steps below `before` in order, with the workers' mean of each figure."""
        steps = sorted(step for step in self._open if step < before)
        return [
            (step, {name: sum(each.values()) / len(each) for name, each in self._open.pop(step).items()})
            for step in steps
        ]
