"""The program that stands in for a launcher, on one of its hosts. Its argument names its folder.

It keeps a copy of the run's folder. While the launcher is silent it runs a coordinator on that copy, which
leads once the registry has given up the launcher's own. So each folder only ever has one machine's
coordinators. A copy in which that coordinator has led stays until a launcher has fetched it.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from pscluster.common.errors import InputError
from pscluster.common.node import NodeConfig
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch import run_copy
from pscluster.deploy.launch.detach import findable
from pscluster.deploy.supervise import member
from pscluster.deploy.supervise.door import hand_over
from pscluster.deploy.supervise.orders import (
    Appended,
    Ask,
    Fetch,
    Fetched,
    Held,
    Order,
    Output,
    Relieved,
    Report,
    RunPiece,
    Standing,
    StartMembers,
    Whole,
)
from pscluster.deploy.supervise.uplink import Uplink

STANDING_SECONDS = 0.25
"""While orders come, the deputy says so often whether it has taken over."""


def copy_of(label: str) -> Path:
    """Returns where this host keeps a job's copy. Unlike a temporary folder, that outlasts a reboot."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "pscluster", label)


class Deputy:
    """Owns the copy of a run, and the standby coordinator while there is one."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._receiver = folder, run_copy.Receiver(folder, None)
        self._uplink = Uplink(self._take, self._log)
        self._supervisor = self._uplink.supervisor
        self._config: NodeConfig | None = None
        self._started = False
        """Whether a coordinator has been started since the launcher last had it stopped."""
        self._told_at = 0.0
        self._leaving = False

    @property
    def _has_led(self) -> bool:
        """A coordinator writes this file as soon as it leads, and the launcher never sends its own."""
        return self._folder.status_url.exists()

    def run(self) -> bool:
        """Returns whether the copy may be the only one of something, and so must stay."""
        uplink = self._uplink
        signal.signal(signal.SIGTERM, self._leave)
        with (
            contextlib.suppress(BrokenPipeError, ConnectionResetError, SystemExit),
            contextlib.closing(uplink),
        ):
            uplink.open_door(self._folder.logs)
            while not uplink.over and (self._supervisor.running or not self._leaving):
                uplink.step()
                if uplink.alone and not self._started and not self._folder.read_result():
                    self._stand_by()
        is_over = bool(self._folder.read_result() or (uplink.verdict and uplink.verdict.ended))
        return self._has_led or (uplink.alone and not is_over)

    def _stand_by(self) -> None:
        """Does nothing before the first copy has come. The run's history would be lost in a takeover."""
        if self._config and self._config.charter and not self._leaving and self._folder.job.exists():
            charter = replace(self._config.charter, out=str(self._folder.path), out_link="")
            self._supervisor.start(replace(self._config, charter=charter))
            self._started = True

    def _stop_coordinator(self) -> None:
        self._supervisor.kill_all()
        self._started = False

    def _take(self, order: Order) -> None:
        if self._started and not self._has_led:
            self._stop_coordinator()
        if time.monotonic() - self._told_at > STANDING_SECONDS:
            self._told_at = time.monotonic()
            self._uplink.report(Standing(self._has_led))
        match order:
            case StartMembers([config]):
                self._config = config
                member.preload("coordinator")
            case Appended() | RunPiece() | Whole() if not self._has_led:
                self._receiver.take(order)
            case Ask():
                held, problem = run_copy.holdings(self._folder), self._receiver.finish()
                place = os.fsencode(self._folder.path).decode(errors="replace")
                self._uplink.report(Held(self._has_led, held, place, problem))
            case Fetch():
                if order.last:
                    self._stop_coordinator()
                self._uplink.stream(self._send_home(order))
            case Relieved() if not self._started:
                self._folder.status_url.unlink(missing_ok=True)

    def _send_home(self, order: Fetch) -> Iterator[Report]:
        try:
            yield from run_copy.for_home(self._folder, order.held, last=order.last)
        except OSError as error:
            yield Fetched(order.last, error.strerror or str(error))
        else:
            yield Fetched(order.last)

    def _log(self, report: Report) -> None:
        if isinstance(report, Output):
            path = self._folder.logs / f"{run_copy.STANDBY}.log"
            with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {report.line}\n")

    def _leave(self, *_: object) -> None:
        """Takes a SIGTERM, as from `--stop` on this host. A coordinator that leads saves and ends the job."""
        self._leaving = True
        self._supervisor.stop_restarting()
        for name in self._supervisor.running:
            self._supervisor.signal(name, signal.SIGINT)


def main() -> None:
    folder = RunFolder(copy_of(sys.argv[1]))
    if hand_over(folder.logs):
        os._exit(0)
    try:
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.logs.mkdir(exist_ok=True)
        with findable(folder):
            stays = Deputy(folder).run()
    except (OSError, InputError) as error:
        sys.exit(f"cannot keep a copy of the run: {error}; make room, or list XDG_STATE_HOME in cluster.env")
    if not stays:
        shutil.rmtree(folder.path, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
