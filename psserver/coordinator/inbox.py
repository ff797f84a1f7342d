"""What reaches a coordinator's main thread from signals and from the disk's thread."""

import math
import signal
import time
from collections import deque

from pscluster.common.net.transport import Waker
from pscluster.psserver.coordinator.checkpoint_io import DiskAnswer
from pscluster.psserver.coordinator.events import Interrupt

LINGER_SECONDS = 2.0
"""A coordinator stays this long after SIGTERM: if all members have had that signal, it is needed to save."""


class Inbox:
    """Owns the process's signal handlers. Any thread may `post`, and the main thread takes the `items`.

    SIGINT saves a checkpoint and ends the job, SIGUSR1 does so as a failure, and SIGTERM only leaves.
    """

    def __init__(self) -> None:
        self.waker = Waker()
        self.items: deque[DiskAnswer | Interrupt] = deque()
        self.leave_at = math.inf
        signal.signal(signal.SIGINT, lambda *_: self.post(Interrupt()))
        signal.signal(signal.SIGUSR1, lambda *_: self.post(Interrupt("a member could not be kept running")))
        signal.signal(signal.SIGTERM, self._leave)

    @property
    def leaving(self) -> bool:
        return self.leave_at < math.inf

    def post(self, item: DiskAnswer | Interrupt) -> None:
        self.items.append(item)
        self.waker.wake()

    def _leave(self, *_: object) -> None:
        self.leave_at = min(self.leave_at, time.monotonic() + LINGER_SECONDS)
        self.waker.wake()
