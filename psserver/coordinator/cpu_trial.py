"""Whether CPU workers really help GPU workers, found by timing steps with them and without.

A GPU's time hardly depends on a few samples more or less, and each further worker costs the servers
some. No estimate from the workers' own times shows that.
"""

import statistics
from collections.abc import Sequence

from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator.roster import RosterEntry

WINDOWS = 3
NEEDED_GAIN = 0.03
DOUBTFUL_PART = 1 / 3
"""CPU workers that get more than this part of the batch are kept without a trial."""
VERDICT_SECONDS = 1200.0


class CpuTrial:
    """Times some steps with the CPU workers and some without, and remembers the verdict.

    `Balancer` calls it.
    """

    def __init__(self) -> None:
        self._benched = False
        self._steps: list[float] = []
        self._with_them: float | None = None
        self._settled_until = 0.0

    def eligible(self, workers: Sequence[RosterEntry]) -> Sequence[RosterEntry]:
        on_gpus = [entry for entry in workers if entry.member.device != "cpu"]
        return on_gpus if self._benched and on_gpus else workers

    def window(self, view: View, step_seconds: float, now: float) -> bool:
        """Takes a window's typical step. Returns whether `eligible` has changed."""
        if now < self._settled_until:
            return False
        if self._benched and self._with_them is None:  # The verdict against them has run out.
            self._benched = False
            return True
        helped = sum(seat.share for seat in view.workers if seat.member.device == "cpu")
        if not self._benched and not 0 < helped < DOUBTFUL_PART * sum(seat.share for seat in view.workers):
            self._steps = []
            return False
        self._steps.append(step_seconds)
        if len(self._steps) < WINDOWS:
            return False
        typical, self._steps = statistics.median(self._steps), []
        if self._with_them is None:
            self._with_them, self._benched = typical, True
            return True
        self._benched = self._with_them > (1 - NEEDED_GAIN) * typical
        self._with_them, self._settled_until = None, now + VERDICT_SECONDS
        return not self._benched
