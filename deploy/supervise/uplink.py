"""A host's end of its connection to the launcher, which decides how long the program there lives.

At first the program is tied to the launcher: it ends when its input does, or is silent for too long. Between
the orders `Outlast` and `Tie` it lives as long as the job does, and never waits for the launcher.
"""

import contextlib
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pscluster.deploy.framing import READ_BYTES, FrameDecoder, frame, write_all
from pscluster.deploy.supervise.door import Door
from pscluster.deploy.supervise.lookout import Lookout, Verdict
from pscluster.deploy.supervise.orders import (
    Enter,
    Order,
    Outlast,
    Outlasting,
    Output,
    Ping,
    Pong,
    Report,
    Tie,
)
from pscluster.deploy.supervise.supervisor import Supervisor

UNSENT = "unsent"
"""The file that holds the members' output while the launcher is away."""
MAX_UNSENT_BYTES = 64 << 20
"""Further output is dropped."""
_LOOK_SECONDS = 0.1


class Uplink:
    """Owns a program's standard input and output, its supervisor, and the lookout while it has one.

    The agent or the deputy calls `step` in a loop until the link is `over`, and gets the orders in `take`.
    """

    def __init__(self, take: Callable[[Order], None], on_report: Callable[[Report], None] | None = None):
        """The supervisor's reports go to `on_report`, or else to the launcher."""
        self._take, self.supervisor = take, Supervisor(on_report or self.report)
        self._decoder = FrameDecoder(Order)
        self._patience, self._heard_at = 0.0, time.monotonic()
        self._open, self._waits_for_room = True, False
        self._queue = bytearray()
        self._recent = bytearray()
        """The output since the launcher's last word, which may never have arrived."""
        self._stream: Iterator[Report] = iter(())
        self._terms: Outlast | None = None
        self._door: Door | None = None
        self._unsent: Path | None = None
        self._lookout: Lookout | None = None
        self.verdict: Verdict | None = None
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, lambda *_: self._terms or sys.exit(1))
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))  # It also ends a write on a link that is down.
        self.supervisor.watch(0, self._read)

    @property
    def tied(self) -> bool:
        return self._terms is None

    @property
    def alone(self) -> bool:
        """Whether the launcher is away, and the program goes on without it."""
        if self._terms is None:
            return False
        return not self._open or time.monotonic() - self._heard_at > self._terms.silence

    @property
    def over(self) -> bool:
        return self.verdict is not None or (self.tied and not self._open)

    def open_door(self, folder: Path) -> None:
        """Lets later connections take this one's place, and keeps unsent output in that private folder."""
        if self._door is None:
            self._door, self._unsent = Door(folder), folder / UNSENT
            self.supervisor.watch(self._door.descriptor, self._admit)

    def step(self) -> None:
        self.supervisor.step(1.0 if self.tied else _LOOK_SECONDS)
        if self._terms and self.alone and not self.verdict:
            self._lookout = self._lookout or Lookout(self._terms)
            try:
                self.verdict = self._lookout.poll()
            except ChildProcessError:
                self._lookout = None

    def report(self, report: Report) -> None:
        if self.tied:
            write_all(1, frame(report))
        elif isinstance(report, Output) and self.alone:
            self._keep(frame(report))
        elif self._open and (len(self._queue) < MAX_UNSENT_BYTES or not isinstance(report, Output)):
            self._queue += (data := frame(report))
            if isinstance(report, Output):
                self._recent += data
            self._flush()

    def _keep(self, frames: bytes) -> None:
        if self._unsent:
            with contextlib.suppress(OSError), self._unsent.open("ab") as file:
                if file.tell() < MAX_UNSENT_BYTES:
                    file.write(frames)

    def _keep_recent(self) -> None:
        """Puts what was sent to a connection that has turned out to be dead before the unsent output."""
        recent, self._recent = self._recent, bytearray()
        if recent and self._unsent:
            with contextlib.suppress(OSError):
                self._keep(b"")
                self._unsent.write_bytes(recent + self._unsent.read_bytes())

    def stream(self, reports: Iterator[Report]) -> None:
        """Sends many reports, and takes each only when there is room for it."""
        if self.tied:
            for report in reports:
                self.report(report)
                self._wind_alarm()
        else:
            self._stream = reports
            self._flush()

    def send_unsent(self, path: Path) -> None:
        """Sends the output that is kept in this file, if there is one, and removes it."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            data = path.read_bytes()
            path.unlink()
            for report in FrameDecoder(Output).feed(data):
                if isinstance(report, Output):
                    self.report(report)

    def close(self) -> None:
        """Kills every member. No signal of the connection's cuts short what the caller does next."""
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGALRM))
        self.supervisor.kill_all()
        self._keep_recent()

    def _read(self) -> None:
        try:
            data = os.read(0, READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionResetError:
            data = b""
        if not data:
            return self._hang_up()
        self._heard_at = time.monotonic()
        self._recent.clear()
        if self._lookout:
            self._lookout.close()
            self._lookout = None
        if self._unsent:
            self.send_unsent(self._unsent)
        for order in self._decoder.feed(data):
            if isinstance(order, Enter | Ping):
                self._patience = order.patience
            elif isinstance(order, Outlast | Tie):
                self._set_terms(order if isinstance(order, Outlast) else None)
            self._wind_alarm()
            if isinstance(order, Ping):
                self.report(Pong())
            self._take(order)
            if isinstance(order, Outlast):
                self.report(Outlasting())
        self._heard_at = time.monotonic()

    def _wind_alarm(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._patience if self.tied else 0)

    def _set_terms(self, terms: Outlast | None) -> None:
        self._terms = terms
        for descriptor in (0, 1):
            os.set_blocking(descriptor, self.tied)
        if self.tied:
            self._wind_alarm()
            write_all(1, bytes(self._queue))
            self._drop_queue()

    def _flush(self) -> None:
        try:
            if not self._queue and (report := next(self._stream, None)):
                self._queue += frame(report)
            more = bool(self._queue)
            del self._queue[: os.write(1, self._queue) if more else 0]
        except BlockingIOError:
            more = True
        except (BrokenPipeError, ConnectionResetError):
            return self._drop_queue()  # The input ends too.
        self._wait_for_room(more)

    def _wait_for_room(self, wanted: bool) -> None:
        if wanted and not self._waits_for_room:
            self.supervisor.watch(1, self._flush, selectors.EVENT_WRITE)
        elif self._waits_for_room and not wanted:
            self.supervisor.unwatch(1)
        self._waits_for_room = wanted

    def _drop_queue(self) -> None:
        self._queue, self._stream = bytearray(), iter(())
        self._wait_for_room(False)

    def _hang_up(self) -> None:
        self._open = False
        self.supervisor.unwatch(0)
        self._drop_queue()
        if self._door:
            self._door.see_off()

    def _admit(self) -> None:
        if self._door and self._door.admit():
            self._keep_recent()
            self._drop_queue()
            if not self._open:
                self.supervisor.watch(0, self._read)
            self._open, self._decoder = True, FrameDecoder(Order)
            self._set_terms(self._terms)
