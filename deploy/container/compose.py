"""The entry point of compose.yaml's members: it gives up root, and becomes the `ps-node` of its service."""

import fcntl
import itertools
import os
import shlex
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from pscluster.common.errors import InputError
from pscluster.common.spec.bundled import bundled_jobs
from pscluster.deploy.cli import run
from pscluster.deploy.placement import devices
from pscluster.deploy.stop_signals import exit_on_stop_signals

PROJECT, JOB_FOLDER, STATE = Path("/project"), Path("/job"), Path("/state")
RUNS = PROJECT / "runs"
IMAGE_USER = 10001
STARTING_WORKERS = 2


def _user() -> tuple[int, int]:
    """Returns the user and group that own the checkout, or the image's own user if that is root."""
    owner = (PROJECT / "compose.yaml").stat()
    return (owner.st_uid, owner.st_gid or IMAGE_USER) if owner.st_uid else (IMAGE_USER, IMAGE_USER)


def _hand_over(uid: int, gid: int) -> None:
    """Gives the user the folders that Docker made for root. Earlier runs keep their owners."""
    try:
        if RUNS.stat().st_uid == 0:
            os.chown(RUNS, uid, gid)
    except OSError as error:
        raise InputError(f"runs/ cannot be given to user {uid}: {error.strerror}; make it yourself") from None
    if STATE.stat().st_uid != uid:
        for path in (*STATE.rglob("*"), STATE):
            os.chown(path, uid, gid, follow_symlinks=False)


def _coordinator() -> list[str]:
    given = os.environ["JOB"]
    inside = JOB_FOLDER / PurePosixPath(given).name
    if "/" in given and not os.path.exists(inside):
        raise InputError(f"JOB={given} cannot be found; give a path from the folder of compose.yaml")
    try:
        extra = shlex.split(os.environ["ARGS"])
    except ValueError as error:
        raise InputError(f"ARGS cannot be split into words: {error}") from None
    job = given if given in bundled_jobs() or not os.path.exists(inside) else str(inside)
    # The services decide how many members there are, whatever the job file says.
    fixed: dict[str, object] = {
        "workers": STARTING_WORKERS,
        "servers": 2,
        "cpu_workers": 0,
        "zookeeper": "null",
    }
    fixed |= {"address": "null", "status_address": "0.0.0.0", "status_port": 8080}
    return ["coordinator", job, *(f"--set=cluster.{key}={value}" for key, value in fixed.items()), *extra]


def take_turn(folder: Path) -> int:
    """Returns the lowest number that no living worker has. The process keeps it, also across `exec`."""
    for number in itertools.count():
        lock = os.open(folder / f"worker-{number}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            os.set_inheritable(lock, True)
            break
    return number


def _arguments(service: str) -> list[str]:
    match service:
        case "prepare":
            if not os.access(RUNS, os.W_OK | os.X_OK):
                raise InputError(f"user {os.getuid()} cannot write to runs/; change its owner, or move it")
            return [*_coordinator(), "--dry-run"]
        case "coordinator":
            print(f"the dashboard is at http://127.0.0.1:{os.environ['PORT']}; {RUNS} is runs/ on the host")
            return _coordinator()
        case "worker":
            return ["worker", f"--threads={max(1, (devices.usable_cores() - 1) // STARTING_WORKERS)}"]
        case "gpu-worker":
            gpus = [gpu.index for gpu in devices.look().gpus] or [0]
            return ["worker", f"--gpu={gpus[take_turn(STATE) % len(gpus)]}"]
    return [service]


def command(
    service: Annotated[str, typer.Argument(help="prepare, coordinator, server, worker or gpu-worker")],
) -> None:
    """Start one service of compose.yaml."""
    exit_on_stop_signals()
    uid, gid = _user()
    if service == "prepare":
        _hand_over(uid, gid)
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)
    # The default secret and the caches lie in the home, which all members share. The user has no account.
    os.environ.update(HOME=str(STATE), USER="pscluster")
    os.execvp("ps-node", ["ps-node", *_arguments(service)])


if __name__ == "__main__":
    run(command)
