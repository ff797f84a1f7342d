"""Whether a job has been told to stop, why, and when it is killed if it does not."""

import math
import signal
import time

from pscluster.deploy.stop_signals import ECHO_SECONDS

STOP_SECONDS = 7.0
"""A stopping job is killed when its coordinator has not said for so long that it is at work on that."""


class Stopping:
    """The state of a job's stop. The monitor owns it, and sends the signals."""

    def __init__(self) -> None:
        self.kill_at: float | None = None
        """Once the job has been told to stop, the time at which it is killed."""
        self.due_at: float | None = None
        """If the user's stop has to wait for the job to be led from here again, until when at most."""
        self.signal = signal.SIGINT
        """What tells a coordinator to stop."""
        self.failure: str | None = None
        self.hurried = False
        """Whether the user has asked twice to stop."""
        self._signalled_at = -math.inf

    @property
    def under_way(self) -> bool:
        return self.kill_at is not None

    def is_new_signal(self) -> bool:
        """Notes a signal of the user's. Returns False if it is only an echo of the last one."""
        now = time.monotonic()
        if is_new := now - self._signalled_at >= ECHO_SECONDS:
            self._signalled_at = now
        return is_new

    def begin(self, failure: str | None) -> None:
        self.failure, self.signal = failure, signal.SIGUSR1 if failure else signal.SIGINT
        self.extend()

    def extend(self) -> None:
        self.kill_at = time.monotonic() + STOP_SECONDS

    def put_off(self) -> None:
        """Takes back a stop that went to a coordinator which no longer led. The user's own stays due."""
        if self.under_way:
            self.due_at = None if self.failure else math.inf
            self.kill_at = self.failure = None
