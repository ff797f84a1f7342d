"""The program that a launcher runs on each host: a supervisor that takes orders from standard input.

When that input ends, however the launcher went, or stays silent for longer than the launcher allowed, it
kills its members, tidies its work folder and exits. If it was told to outlast the launcher, it does so when
the job ends. The label of such a job is its argument, by which it finds an agent that is there already.
"""

import contextlib
import os
import signal
import sys

from pscluster.common.errors import InputError
from pscluster.deploy.membership import private_zookeeper
from pscluster.deploy.supervise.door import hand_over
from pscluster.deploy.supervise.orders import (
    Clear,
    Collect,
    Enter,
    Entered,
    Order,
    Outlast,
    RunZooKeeper,
    SentPiece,
    Signal,
    StartMembers,
)
from pscluster.deploy.supervise.uplink import UNSENT, Uplink
from pscluster.deploy.supervise.workfolder import WorkFolder, own_folders


class Agent:
    """Carries out a launcher's orders on one host. It owns the work folder and the ZooKeeper server there.

    A launcher that comes back repeats its first orders, so none of those is carried out twice.
    """

    def __init__(self) -> None:
        self._uplink = Uplink(self._take)
        self._supervisor = self._uplink.supervisor
        self._folder: WorkFolder | None = None
        self._started: set[str] = set()
        self._zookeeper: contextlib.ExitStack | None = None

    def run(self) -> None:
        uplink, supervisor = self._uplink, self._supervisor
        signal.signal(signal.SIGTERM, self._pass_on)
        try:
            while not uplink.over and (supervisor.restarts_allowed or supervisor.running):
                uplink.step()
                if self._folder and self._folder.replaced:
                    break
        finally:
            uplink.close()
            if self._zookeeper:
                self._zookeeper.close()
            if self._folder:
                self._folder.leave(job_ended=bool(uplink.verdict and uplink.verdict.ended))

    def _take(self, order: Order) -> None:
        folder = self._folder
        match order:
            case StartMembers(members):
                self._store(order)
                for config in members:
                    if config.name not in self._started and not (folder and folder.job_has_ended):
                        self._started.add(config.name)
                        self._supervisor.start(config)
            case Signal(name, number):
                self._supervisor.signal(name, number)
            case Enter() | SentPiece() | Outlast():
                self._store(order)
            case RunZooKeeper() if folder and not self._zookeeper and not folder.job_has_ended:
                self._run_zookeeper(order, folder)
            case Collect() if folder:
                self._supervisor.kill_all()
                for own in folder.take_over_earlier():
                    self._uplink.send_unsent(own / UNSENT)
                self._uplink.stream(folder.collect())
            case Clear(name) if folder:
                folder.clear(name)

    def _store(self, order: Enter | SentPiece | StartMembers | Outlast) -> None:
        try:
            if isinstance(order, Enter):
                self._folder = self._folder or WorkFolder(order.label)
                os.chdir(self._folder.path)
                for name in self._folder.names:
                    self._uplink.report(Entered(name))
            elif self._folder and isinstance(order, SentPiece):
                self._folder.add(order)
            elif self._folder and isinstance(order, Outlast):
                self._uplink.open_door(self._folder.own)
            elif self._folder:
                self._folder.seal()
        except OSError as error:
            sys.exit(
                f"cannot write the job's files: {error}; free some space, or send TMPDIR with cluster.env"
            )

    def _run_zookeeper(self, order: RunZooKeeper, folder: WorkFolder) -> None:
        self._zookeeper = contextlib.ExitStack()
        try:
            command = private_zookeeper.find()
            server = private_zookeeper.ensemble_server(command, order.ensemble, order.own, None, folder.own)
            self._zookeeper.enter_context(server)
        except (InputError, OSError) as error:
            print(f"its ZooKeeper server cannot start: {error}", file=sys.stderr, flush=True)

    def _pass_on(self, *_: object) -> None:
        """Tells the members to leave cleanly, since a SIGTERM means that the host is going down."""
        self._supervisor.stop_restarting()
        for name in self._supervisor.running:
            self._supervisor.signal(name, signal.SIGTERM)


def main() -> None:
    if not any(hand_over(own) for label in sys.argv[1:] for own in own_folders(label)):
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            Agent().run()
    os._exit(0)  # Tearing down Numba and NumPy takes longer than anything else that is left to do.


if __name__ == "__main__":
    main()
