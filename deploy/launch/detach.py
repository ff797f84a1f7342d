"""`--detach` and `--stop`: a launcher that outlives its terminal, and how to find it again."""

import contextlib
import fcntl
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.status.client import EventTail
from pscluster.worker.tools.terminal import plain

POLL_SECONDS = 0.05


def _record(folder: RunFolder) -> Path:
    return folder.logs / "launcher.pid"


@contextlib.contextmanager
def findable(folder: RunFolder) -> Iterator[None]:
    """Records this process in the run's folder for the block, so that `--stop` finds it.

    The record is locked while this process lives, so a stale one never names a stranger.
    """
    try:
        record = _record(folder).open("wb", buffering=0)
        fcntl.flock(record, fcntl.LOCK_EX)  # `stop` holds it only for an instant.
        record.write(f"{os.getpid()} {socket.gethostname()}\n".encode())
    except OSError as error:
        raise folder.cannot_write(error) from None
    with record:
        try:
            yield
        finally:
            _record(folder).unlink(missing_ok=True)


def detach(folder: RunFolder, seconds: float) -> int | None:
    """Forks. Returns None in the child, and in the parent an exit status once the job has a status URL."""
    log = folder.logs / "launcher.log"
    sys.stdout.flush()
    with log.open("ab") as output:
        start, child = output.tell(), os.fork()
        if not child:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            return None
    deadline = time.monotonic() + seconds
    try:
        while not (url := folder.read_status_url()) and time.monotonic() < deadline:
            pid, status = os.waitpid(child, os.WNOHANG)
            if pid:
                print(plain(log.read_bytes()[start:].decode(errors="replace")), end="", file=sys.stderr)
                return code if (code := os.waitstatus_to_exitcode(status)) >= 0 else 1
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        os.kill(child, signal.SIGTERM)
        raise
    if not url:
        os.kill(child, signal.SIGTERM)
        raise JobFailed(f"no coordinator started within {seconds:g} s, so the job is stopped; see {log}")
    path = shlex.quote(str(folder.path))
    print(plain(f"the job runs as process {child}; its status is at {url}, and its output in {log}"))
    print(plain(f"to follow it: ps-status {path} --watch\nto end it: ps-launch --stop {path}"))
    return 0


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def launcher_of(folder: RunFolder, option: str) -> int | None:
    """Returns the process id of the run's launcher, if one lives. Raises InputError, naming the `option`."""
    try:
        with _record(folder).open() as record:
            pid, _, host = record.read().strip().partition(" ")
            locked = _is_locked(record.fileno())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _not_ours(option, folder, error) from None
    if host and host != socket.gethostname() and (locked or not folder.record.exists()):
        raise InputError(f"{option} {folder.path}: the job was launched on {host}; run this command there")
    return int(pid) if pid.isdigit() and locked else None


def _not_ours(option: str, folder: RunFolder, error: OSError) -> InputError:
    return InputError(f"{option} {folder.path}: {error.strerror}; run this as the user who launched it")


def is_left_running(path: Path) -> bool:
    """Returns whether the job in this folder has lost its launcher, and may be going on without."""
    return os.path.exists(RunFolder(path).record) and not launcher_of(RunFolder(path), "--stop")


def stop(path: Path) -> int:
    """Ends the job as Ctrl-C does, and returns when its launcher is done. Raises InputError or JobFailed."""
    folder, verdict = RunFolder(path), f"no job is running in {path}"
    if not folder.is_run():
        raise InputError(f"--stop {path}: this is not a run's folder; name the one that --detach printed")
    events = EventTail(folder)
    try:
        if pid := launcher_of(folder, "--stop"):
            os.kill(pid, signal.SIGTERM)
            verdict = "the job has stopped"
            while launcher_of(folder, "--stop") == pid:  # The launcher keeps the deadlines.
                for event in events.read():
                    if event.get("kind") == "waiting":
                        print(plain(f"{event['text']}; a second --stop ends the job at once"), flush=True)
                time.sleep(POLL_SECONDS)
    except ProcessLookupError:
        pass
    except OSError as error:
        raise _not_ours("--stop", folder, error) from None
    if folder.record.exists():
        raise JobFailed(f"the launcher could not reach the job's hosts; once it can, repeat --stop {path}")
    result = folder.read_result()
    print(plain(f"{verdict}: {result.get('state')} at step {result.get('steps')}" if result else verdict))
    return 0
