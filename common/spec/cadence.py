"""The steps at which something recurs: a test, a checkpoint or a log line."""

from typing import NamedTuple


class Cadence(NamedTuple):
    """Stands for the steps `first`, `first + every`, `first + 2 * every`, and so on."""

    first: int
    every: int

    def passed(self, step: int) -> int:
        """Returns how many of its steps are at most `step`."""
        return max(0, (step - self.first) // self.every + 1)

    def falls(self, after: int, through: int) -> bool:
        return self.passed(through) > self.passed(after)

    def following(self, step: int) -> int:
        return self.first + self.passed(step) * self.every
