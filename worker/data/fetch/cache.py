"""The folder of downloads, unpacked files and indexes, which the processes of a host share."""

import contextlib
import fcntl
import hashlib
import json
import mmap
import os
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError

_LOCK_SECONDS = 6 * 3600.0
_VERSION = 1
"""The version of the indexes' layouts. It is part of their names, so that no release reads another's."""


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


def derived(
    kind: str, path: Path, options: object, state: object, write: Callable[[IO[bytes]], None]
) -> IO[bytes]:
    """Opens what `write` makes of `path`, which is made once for each host.

    A new `state` replaces the file of the last one.
    """
    folder = cache_folder() / kind / _digest((os.path.realpath(path), options))
    target = folder / _digest(state)
    # A read-only home is common in containers. Each process then makes a private copy.
    with contextlib.suppress(OSError):
        make_once(target, write)
        for outdated in folder.glob("[!.]*"):
            if outdated != target:
                outdated.unlink(missing_ok=True)
        return open(target, "rb")
    try:
        with tempfile.TemporaryFile() as private:
            write(private)
            private.flush()
            return open(os.dup(private.fileno()), "rb")
    except OSError as error:
        raise InputError(
            f"cannot unpack or index {path}: {error.strerror}; set PSCLUSTER_CACHE to a folder with room"
        ) from None


def index_file(
    path: Path, options: object, state: object, write: Callable[[IO[bytes]], Any], *, keep: bool = True
) -> tuple[IO[bytes], Any]:
    """Returns a file that begins with what `write` wrote, and what `write` returned, which must suit JSON."""

    def write_both(file: IO[bytes]) -> None:
        summary = json.dumps(write(file)).encode()
        file.seek(0, os.SEEK_END)
        file.write(summary + struct.pack("<Q", len(summary)))

    if keep:
        file = derived("indexes", path, options, (_VERSION, state), write_both)
    else:
        write_both(file := tempfile.TemporaryFile())  # noqa: SIM115
    file.seek(-8, os.SEEK_END)
    (size,) = struct.unpack("<Q", file.read())
    file.seek(-8 - size, os.SEEK_END)
    return file, json.loads(file.read(size))


def mapped(file: IO[bytes]) -> NDArray[np.uint8]:
    """Returns a file's bytes as a mapped array, and closes the file."""
    with file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
