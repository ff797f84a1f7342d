"""What the coordinator's thread shares with the thread that serves the status."""

import threading
import time
from collections.abc import Callable
from typing import Any


class StatusBoard:
    """Holds the newest snapshot of the job. The coordinator calls `show`, and the HTTP handlers read it.

    `status` and `history` are replaced whole and never edited, so the readers need no lock.
    """

    def __init__(self, address: str, on_loopback: bool) -> None:
        self.address, self.on_loopback = address, on_loopback
        """Where the status is served, which decides the `Host` headers that are accepted."""
        self.status: dict[str, Any] = {}
        self.history: dict[str, list[Any]] = {}
        self.run: dict[str, str] = {}
        """The run's `id`, which a resume keeps so that an open page can follow it, and its `report`."""
        self.shown_at = time.monotonic()
        self.final = False
        """Whether the snapshot is the job's last."""
        self.unwatched = threading.Event()
        """This is set while no stream is open."""
        self.unwatched.set()
        self._on_final: Callable[[], object] = lambda: None

    def show(self, status: dict[str, Any], history: dict[str, list[Any]]) -> None:
        self.status, self.history, self.shown_at = status, history, time.monotonic()

    def when_final(self, callback: Callable[[], object]) -> None:
        self._on_final = callback

    def finish(self, seconds: float) -> None:
        """Sends the present snapshot to every open stream as its last. With none, it returns at once."""
        self.final = True
        self._on_final()
        self.unwatched.wait(seconds)
