"""A member's process, from the fork to the exit."""

import contextlib
import importlib
import json
import logging
import mmap
import os
import signal
import sys
from typing import Any, NoReturn

from pscluster.common.errors import Ended, InputError, JobFailed
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.process.crash import Crashed, report
from pscluster.common.process.imports import never_collected
from pscluster.common.process.vigil import Vigil
from pscluster.common.protocol.view import Role
from pscluster.deploy.stop_signals import STOP_SIGNALS, die_with

log = logging.getLogger(__name__)

_MODULES = {
    "coordinator": "pscluster.psserver.coordinator.process",
    "server": "pscluster.psserver.shard.process",
    "worker": "pscluster.worker.main",
}
_VERDICT_BYTES, _LONGEST_REASON = 1 << 20, 50_000
NO_STEP, WITHOUT_STEPS = -1, -2


class Logbook:
    """How far one incarnation of a member has come, and how it has ended.

    The member writes it and its supervisor reads it, in memory that both share, so it outlasts any kill.
    """

    def __init__(self) -> None:
        self._step = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._step[0] = NO_STEP
        self._verdict = mmap.mmap(-1, _VERDICT_BYTES)
        self.vigil = Vigil()

    def note_step(self, step: int | None) -> None:
        self._step[0] = WITHOUT_STEPS if step is None else step

    def note_end(self, why: BaseException, **facts: object) -> None:
        self._verdict.write(json.dumps({"how": str(why)[:_LONGEST_REASON], **facts}).encode() + b"\0")

    def read(self) -> tuple[int, dict[str, Any]]:
        """Returns the last step, and the facts of the end. A member that was killed has left none."""
        try:
            return self._step[0], json.loads(self._verdict[: self._verdict.find(b"\0", 0)])
        except ValueError:
            return self._step[0], {}


def preload(role: Role) -> None:
    """Does in the supervisor, once, what each of its children would otherwise spend a second on."""
    if _MODULES[role] in sys.modules:
        return
    with never_collected():
        importlib.import_module(_MODULES[role])
        if role != "coordinator":
            importlib.import_module("numpy.ma")  # Numba would load it at a kernel's first call.
        if role != "server":
            from pscluster.common.spec.job import JobSpec

            JobSpec.model_rebuild()  # Pydantic would build the validator at its first use.


def _run(config: NodeConfig, on_progress: OnProgress) -> None:
    module = importlib.import_module(_MODULES[config.role])
    if config.role == "coordinator":
        module.CoordinatorProcess(config, on_progress).run()
    elif config.role == "server":
        module.ServerProcess(config, on_progress).run()
    else:
        module.run_worker(config, on_progress)


def _detach(config: NodeConfig, supervisor: int, output: int) -> None:
    """Leaves the child with its own process group, its pipe, and a life no longer than its parent's."""
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (*STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # A progress bar may have replaced them.
    die_with(supervisor, f"ps-{config.role}")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))


def live(config: NodeConfig, supervisor: int, output: int, logbook: Logbook) -> NoReturn:
    """Runs the member in a fresh fork, and exits."""
    status = 1
    try:
        _detach(config, supervisor, output)
        Vigil.own = logbook.vigil
        logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(message)s", force=True)
        logging.getLogger("pscluster").setLevel(logging.INFO)
        log.info("%s starts on %s as process %d", config.id, config.host, os.getpid())
        _run(config, logbook.note_step)
    except Ended as end:
        status = end.status
        log.info("%s", end)
        logbook.note_end(end, dismissed=not end.restart, planned=end.planned)
    except (InputError, JobFailed) as error:
        status = 2 if isinstance(error, InputError) else 1
        log.info("%s", error)
        logbook.note_end(error, gave_up=True)
    except BaseException as error:
        crash = error if isinstance(error, Crashed) else report(error)
        logbook.note_end(crash, mistake=crash.mistake, hopeless=crash.hopeless, early=crash.before_joining)
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
