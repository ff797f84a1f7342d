"""The folder of downloaded and unpacked files, which the processes of a host share."""

import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

_LOCK_SECONDS = 6 * 3600.0


def cache_folder() -> Path:
    if folder := os.environ.get("PSCLUSTER_CACHE"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pscluster")


def make_once(target: Path, write: Callable[[BinaryIO], None]) -> None:
    """Creates `target` with `write`, unless it exists. Readers see all of it or nothing.

    Of several processes one writes and the rest wait. The lock dies with its holder, and the next
    writer overwrites whatever a killed one left. Raises OSError, or what `write` raised.
    """
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.parent / ".lock", "ab") as lock:
        _acquire(lock, target)
        if target.exists():
            return
        partial = target.parent / ".partial"
        try:
            with open(partial, "wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _acquire(lock: BinaryIO, target: Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has been writing {target} for hours") from None
            time.sleep(0.02)
