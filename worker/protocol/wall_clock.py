"""Accounts for every second of a worker's life in the job, as one of four parts."""

import time

from pscluster.common.protocol.messages import Spent, Use


class WallClock:
    """Owns the seconds that each part has had. The computing thread turns it, and the network thread reads.

    A reading includes the part that is under way, so it is true in the middle of a long step too.
    """

    def __init__(self) -> None:
        self._hands: tuple[list[float], Use, float] = [0.0] * len(Use), Use.COMPUTING, time.perf_counter()
        """Each part's finished seconds, the present part, and its start. It is replaced whole, so a reader
        needs no lock."""
        self._started: float | None = None
        self.local_samples = 0
        """The samples of all steps within local mode's periods."""

    def start(self) -> None:
        """The first call forgets the time before it, in which the worker was setting up."""
        if self._started is None:
            now = time.perf_counter()
            self._hands, self._started = ([0.0] * len(Use), Use.COMPUTING, now), now

    def turn_to(self, use: Use) -> Use:
        """Returns the part that has had the time until now."""
        seconds, earlier, since = self._hands
        if use is not earlier:
            now, seconds = time.perf_counter(), seconds.copy()
            seconds[earlier] += now - since
            self._hands = seconds, use, now
        return earlier

    def was_computing(self, use: Use, amount: float) -> float:
        """Corrects a finished part for time in which a GPU was still at work. Returns what it has moved."""
        seconds, present, since = self._hands
        seconds, amount = seconds.copy(), max(0.0, min(amount, seconds[use]))
        seconds[use] -= amount
        seconds[Use.COMPUTING] += amount
        self._hands = seconds, present, since
        return amount

    def seconds(self) -> list[float]:
        """Returns each part's seconds so far, in the order of `Use`."""
        seconds, present, since = self._hands
        seconds = seconds.copy()
        seconds[present] += time.perf_counter() - since
        return seconds

    def read(self) -> Spent | None:
        if self._started is None:
            return None
        loading, computing, blocked, script = self.seconds()
        return Spent((loading, computing, blocked, script), self._hands[1], self.local_samples)
