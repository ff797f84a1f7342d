"""The program that a launcher runs on each host: a supervisor that takes orders from standard input.

When that input ends, however the launcher went, or stays silent for longer than the launcher allowed, it
kills its members, tidies its work folder and exits.
"""

import contextlib
import os
import signal
import sys

from pscluster.deploy.framing import READ_BYTES, FrameDecoder, frame, write_all
from pscluster.deploy.supervise.orders import (
    Clear,
    Collect,
    Enter,
    Entered,
    Order,
    Ping,
    Pong,
    Report,
    SentPiece,
    Signal,
    StartMembers,
)
from pscluster.deploy.supervise.supervisor import Supervisor
from pscluster.deploy.supervise.workfolder import WorkFolder


def _report(report: Report) -> None:
    write_all(1, frame(report))


class Agent:
    """Carries out a launcher's orders on one host. It owns the supervisor and the work folder there."""

    def __init__(self) -> None:
        self._supervisor = Supervisor(_report)
        self._decoder = FrameDecoder(Order)
        self._folder: WorkFolder | None = None
        self._attached = True
        self._patience = 0.0

    def run(self) -> None:
        supervisor = self._supervisor
        signal.signal(signal.SIGTERM, self._pass_on)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # An alarm also ends a write that blocks because the link is down.
        for number in (signal.SIGHUP, signal.SIGALRM):
            signal.signal(number, lambda *_: sys.exit(1))
        supervisor.watch(0, self._read_orders)
        try:
            while self._attached and (supervisor.restarts_allowed or supervisor.running):
                supervisor.step()
                if self._folder and self._folder.replaced:
                    break
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGHUP, signal.SIGALRM))
            supervisor.kill_all()
            if self._folder:
                self._folder.leave()

    def _read_orders(self) -> None:
        data = os.read(0, READ_BYTES)
        self._attached = bool(data)
        for order in self._decoder.feed(data):
            if isinstance(order, Enter | Ping):
                self._patience = order.patience
            signal.setitimer(signal.ITIMER_REAL, self._patience)
            match order:
                case StartMembers(members):
                    self._store(order)
                    for config in members:
                        self._supervisor.start(config)
                case Signal(name, number):
                    self._supervisor.signal(name, number)
                case Ping():
                    _report(Pong())
                case Enter() | SentPiece():
                    self._store(order)
                case Collect() if self._folder:
                    self._supervisor.kill_all()
                    for report in self._folder.collect():
                        _report(report)
                        signal.setitimer(signal.ITIMER_REAL, self._patience)
                case Clear(folder) if self._folder:
                    self._folder.clear(folder)

    def _store(self, order: Enter | SentPiece | StartMembers) -> None:
        try:
            if isinstance(order, Enter):
                self._folder = WorkFolder(order.label)
                os.chdir(self._folder.path)
                _report(Entered(self._folder.name))
            elif self._folder and isinstance(order, SentPiece):
                self._folder.add(order)
            elif self._folder:
                self._folder.seal()
        except OSError as error:
            sys.exit(
                f"cannot write the job's files: {error}; free some space, or send TMPDIR with cluster.env"
            )

    def _pass_on(self, *_: object) -> None:
        """Tells the members to leave cleanly, since a SIGTERM means that the host is going down."""
        self._supervisor.stop_restarting()
        for name in self._supervisor.running:
            self._supervisor.signal(name, signal.SIGTERM)


def main() -> None:
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        Agent().run()
    os._exit(0)  # Tearing down Numba and NumPy takes longer than anything else that is left to do.


if __name__ == "__main__":
    main()
