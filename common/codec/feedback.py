"""When a sender's residual counts. The residual is what its earlier pushes have missed."""

from typing import NamedTuple


class Attempt(NamedTuple):
    """Names the attempt at a step that a push belongs to."""

    view: int
    step: int
    skipped: tuple[int, ...] = ()
    """The view's steps that were not finite."""


class Ledger:
    """Says which of two arrays has each chunk's residual. The CPU's encoder and the GPU's each own one.

    A push reads one array and writes the other, which takes its place only with the next step. A step that
    is packed twice thus adds nothing twice. A sender that never `repeats` a step has one array for both.
    """

    def __init__(self, *, repeats: bool) -> None:
        self.arrays = 2 if repeats else 1
        self._attempt: Attempt | None = None
        self._last: dict[int, tuple[int, int]] = {}
        """For each chunk, the step for which it was last packed, and the array that was read."""

    def must_forget(self, attempt: Attempt) -> bool:
        """Returns whether the first array must be zeroed, as a view change has undone what it counts as sent.

        With two arrays, that is so only if the job has gone back, or if a gradient was not finite.
        """
        last, self._attempt = self._attempt, attempt
        if last and last.view == attempt.view:
            return False
        if last and self.arrays > 1 and last.step <= attempt.step and last.skipped == attempt.skipped:
            return False
        self._last = {}
        return True

    def sides(self, attempt: Attempt, chunk: int) -> tuple[int, int]:
        """Returns the numbers of the arrays to read and to write."""
        step, side = self._last.get(chunk, (attempt.step, 0))
        side = side if step == attempt.step else (side + 1) % self.arrays
        self._last[chunk] = attempt.step, side
        return side, (side + 1) % self.arrays
