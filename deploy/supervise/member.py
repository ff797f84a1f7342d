"""A member's process, from the fork to the exit."""

import contextlib
import ctypes
import gc
import importlib
import json
import logging
import os
import signal
import sys
from typing import NoReturn

from pscluster.common.crash import Crashed, report
from pscluster.common.errors import Ended, InputError, JobFailed
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.protocol.view import Role

log = logging.getLogger(__name__)

_MODULES = {
    "coordinator": "pscluster.psserver.coordinator.process",
    "server": "pscluster.psserver.shard.process",
    "worker": "pscluster.worker.main",
}
_SET_PARENT_DEATH_SIGNAL, _SET_NAME = 1, 15
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
"""These are held back across a fork, or the child might spend one on its parent's handler."""


def preload(role: Role) -> None:
    """Imports in the supervisor, once, what each of its children would otherwise spend a second on.

    The result is frozen: a child's garbage collector would walk all of it, and so copy its pages.
    """
    if _MODULES[role] in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module(_MODULES[role])
        gc.freeze()
    finally:
        gc.enable()


def _run(config: NodeConfig, on_progress: OnProgress) -> None:
    module = importlib.import_module(_MODULES[config.role])
    if config.role == "coordinator":
        module.CoordinatorProcess(config, on_progress).run()
    elif config.role == "server":
        module.ServerProcess(config, on_progress).run()
    else:
        module.run_worker(config, on_progress)


def die_with(parent: int, name: str) -> None:
    """Makes a fresh fork end when its parent does, and makes `ps` list it under `name`."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        libc.prctl(_SET_NAME, name.encode())
    if os.getppid() != parent:
        os._exit(1)


def _detach(config: NodeConfig, supervisor: int, output: int, verdict: int) -> None:
    """Leaves the child with its own process group, its two pipes, and a life no longer than its parent's."""
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # A progress bar may have replaced them.
    die_with(supervisor, f"ps-{config.role}")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.closerange(3, verdict)
    os.closerange(verdict + 1, os.sysconf("SC_OPEN_MAX"))


def live(config: NodeConfig, supervisor: int, output: int, verdict: int, on_progress: OnProgress) -> NoReturn:
    """Runs in a fresh fork. Tells the supervisor through `verdict` how it ends."""
    status = 1

    def tell(**facts: object) -> None:
        with contextlib.suppress(OSError):
            os.write(verdict, json.dumps(facts).encode() + b"\n")

    try:
        _detach(config, supervisor, output, verdict)
        logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(message)s", force=True)
        logging.getLogger("pscluster").setLevel(logging.INFO)
        log.info("%s starts on %s as process %d", config.id, config.host, os.getpid())
        _run(config, on_progress)
    except Ended as end:
        status = end.status
        log.info("%s", end)
        tell(how=str(end), dismissed=not end.restart)
    except (InputError, JobFailed) as error:
        status = 2 if isinstance(error, InputError) else 1
        log.info("%s", error)
        tell(how=str(error), gave_up=True)
    except BaseException as error:
        crash = error if isinstance(error, Crashed) else report(error)
        tell(how=str(crash), mistake=crash.mistake, hopeless=crash.hopeless)
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
