"""The turn to download, which one of a job's workers on a host has at a time, and what they know of it."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import logging
import mmap
import os
import time
from pathlib import Path

from pscluster.common.node import NodeConfig

log = logging.getLogger(__name__)

ABANDONED_SECONDS = 600.0
"""A file that nobody uses is kept so long, since its worker may be about to start again."""
_USERS, _TURN = 0, 1
"""The bytes of the file that are locked: the first by all who use it, the second by whoever has the turn."""


class Record(ctypes.Structure):
    """What the workers share. Only the one that has the turn writes it."""

    _fields_ = (
        ("holder", ctypes.c_char * 256),  # The name of the last worker that took the turn.
        ("taken", ctypes.c_bool),  # It stays true if that worker dies.
        ("downloads", ctypes.c_uint32),  # How many turns have written files.
        ("done", ctypes.c_bool),  # Whether a worker has had the turn and has then joined the job.
        ("moved_at", ctypes.c_double),  # When the holder last made progress, by the monotonic clock.
        ("unfinished", ctypes.c_char * 4096),  # The path of a file that the holder is downloading to.
    )


class HostTurn:
    """Owns a small file in the host's temporary folder. `Downloads` calls it, from one thread at a time.

    The first worker that wants the turn makes the file, and the last of its users removes it. Its locks are
    POSIX locks, so they end with their process, and a fork does not inherit them.
    """

    def __init__(self, config: NodeConfig) -> None:
        self._name, self.is_mine = config.name, False
        self.record = Record()
        """It is this worker's own, and blank, until `look` has found the file."""
        key = hashlib.sha256(f"{config.secret} {config.job_id} {config.host}".encode()).hexdigest()[:24]
        self._stem = f"pscluster-turn-{os.getuid()}-"
        self._path = Path(os.environ.get("TMPDIR") or "/tmp", self._stem + key).absolute()
        self._file: int | None = None
        self._is_usable = True

    def look(self, *, create: bool) -> None:
        """Shares `record` with the other workers, if one of them has made the file or this one should."""
        if self._file is None and self._is_usable and (create or os.path.lexists(self._path)):
            try:
                self._open()
            except OSError as error:
                self._is_usable = False
                log.warning(
                    "cannot write %s (%s), so each worker of this host downloads for itself; set TMPDIR",
                    self._path.parent,
                    error.strerror,
                )

    def _open(self) -> None:
        for other in self._path.parent.glob(f"{self._stem}*"):  # Killed jobs leave theirs.
            with contextlib.suppress(OSError):
                if other != self._path and time.time() - other.stat().st_mtime > ABANDONED_SECONDS:
                    _close(other, os.open(other, os.O_RDWR | os.O_NOFOLLOW))
        while True:
            file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            if not (is_alone := _try_lock(file, _USERS)):
                fcntl.lockf(file, fcntl.LOCK_SH, 1, _USERS)  # Others exclude this only for an instant.
            if os.fstat(file).st_nlink:
                break
            os.close(file)
        try:
            if os.fstat(file).st_uid != os.getuid():
                raise PermissionError(errno.EPERM, "the job's file there belongs to another user")
            os.posix_fallocate(file, 0, ctypes.sizeof(Record))
            record = Record.from_buffer(mmap.mmap(file, ctypes.sizeof(Record)))
        except OSError:
            os.close(file)
            raise
        if is_alone:  # An earlier run of this name may have left the file.
            record.done = False
            if time.monotonic() - record.moved_at > ABANDONED_SECONDS:
                record.unfinished = b""
            fcntl.lockf(file, fcntl.LOCK_SH, 1, _USERS)
        self._file, self.record = file, record

    def take(self) -> bool:
        """Returns whether no other worker has the turn, so that this one has it now. It does not wait."""
        if self._file is None:
            return True
        if not _try_lock(self._file, _TURN):
            return False
        self._set_aside_unfinished()
        record, self.is_mine = self.record, True
        record.holder, record.moved_at, record.taken = self._name.encode()[:255], time.monotonic(), True
        return True

    def give_back(self) -> None:
        if self.is_mine and self._file is not None:
            self._set_aside_unfinished()
            self.is_mine = self.record.taken = False
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)

    def close(self) -> None:
        self.give_back()
        if self._file is not None:
            _close(self._path, self._file)
        self._file, self._is_usable = None, False

    def _set_aside_unfinished(self) -> None:
        """Renames the file in the middle of which a holder has died or failed, or it would pass for whole."""
        if path := self.record.unfinished:
            with contextlib.suppress(OSError):
                os.rename(path, path + b".unfinished")
                log.warning("a download was cut short, and is now %s.unfinished", os.fsdecode(path))
            self.record.unfinished = b""


def _try_lock(file: int, byte: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _close(path: Path, file: int) -> None:
    """Closes the file, and removes it if no other process uses it."""
    with contextlib.suppress(OSError):
        fcntl.lockf(file, fcntl.LOCK_UN, 1, _USERS)  # Or two that leave at once would each see the other.
        if _try_lock(file, _USERS) and os.fstat(file).st_nlink:
            path.unlink()
    os.close(file)
