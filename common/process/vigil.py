"""Lets a supervisor end a worker that holds the GIL for ever. Such a worker cannot obey an order to exit."""

import mmap
import time
from typing import ClassVar

GRACE_SECONDS = 2.0
"""The coordinator gets so long to leave the worker out first, and to say why."""
LONGEST_LOOK = 2.0
"""No more of the time between two looks counts, since the supervisor may have been suspended too."""


class Vigil:
    """Owns a few bytes that a supervisor shares with one fork. The fork signs, and the supervisor looks."""

    own: ClassVar["Vigil | None"] = None
    """This process's, if it is a supervised member."""

    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("q")
        """How often the fork has signed, and the milliseconds that it may take to do so again."""
        self._signs, self._waited, self._looked_at = 0, 0.0, time.monotonic()

    @classmethod
    def sign(cls, seconds: float | None) -> None:
        """Promises another call within so many seconds. None makes no promise."""
        if cls.own:
            cls.own._shared[0] += 1
            cls.own._shared[1] = 0 if seconds is None else round((seconds + GRACE_SECONDS) * 1000)

    def is_overdue(self) -> bool:
        now, (signs, allowed) = time.monotonic(), self._shared
        self._waited = self._waited + min(now - self._looked_at, LONGEST_LOOK) if signs == self._signs else 0
        self._signs, self._looked_at = signs, now
        return 0 < allowed < self._waited * 1000
