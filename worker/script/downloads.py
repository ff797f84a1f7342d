"""Makes a script's downloads happen once a host, at no cost to a script that has none.

Most libraries look whether a file is there, and download it if not, without a lock. Python reports no such
look, but it does report connections and opened files (`sys.addaudithook`). So, until the script joins:

- The first worker of a host that connects anywhere takes the host's turn, and keeps it until it joins.
- The others wait when they next connect or touch a file.
- Once the first has written a file, what the others have seen may be out of date or half of a file. They
  start their scripts again, after it has joined. Waiting there, they hold no lock that it might need.
"""

import contextlib
import functools
import logging
import os
import re
import socket
import stat
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Literal

from pscluster.common.errors import Ended, JobFailed
from pscluster.common.node import NodeConfig
from pscluster.common.protocol.messages import AWAITING_DOWNLOAD, DOWNLOADING
from pscluster.worker.runtime.session import Session
from pscluster.worker.script.host_turn import HostTurn, Record
from pscluster.worker.script.traffic import Traffic, is_open

log = logging.getLogger(__name__)

POLL_SECONDS, MEASURE_SECONDS = 0.02, 0.25
MOVING_BYTES = 2048
"""So many bytes between two measurements are progress. A worker's own messages come to fewer."""
STILL_SECONDS = 2.0
"""After so long without progress, a worker no longer says that it is downloading."""
FRESH_SECONDS = 1.0
"""An empty file that is so new may have been opened for a download that is about to connect."""
UNWIND_SECONDS = 10.0
"""A script that must start again is ended by force if it has not let the exception through by then."""

_READS = ("open", "os.listdir", "os.scandir")
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
_COMMANDS = {"subprocess.Popen": 1, "os.system": 0}
"""For each event, which of its arguments is the command."""
_EVENTS = frozenset((*_READS, *_CHANGES, *_COMMANDS, "socket.connect"))
_FETCHER = re.compile(
    r"\b(wget|curl|aria2c|gdown|gsutil|kaggle|rclone|rsync|scp|s3\W+(cp|sync)|git\W+clone)[\s'\"]"
)
_NOT_DATA = ("/proc/", "/sys/", "/dev/null", "/dev/tty", sysconfig.get_path("stdlib") + "/")
_LOCKS_ITSELF = "huggingface_hub"
"""It asks its server even about a file that it has, so a turn for it would delay every start."""

Take = Literal["never", "first", "always"]
"""Whether a worker keeps the turn. With `first` it does, unless another has had it and has joined."""


class Downloads:
    """Watches a script from its top until it joins. It owns the audit hook, the turn and a measuring thread.

    `run_script` calls the methods, and the hook runs in any of the script's threads. Both raise `Ended` to
    start the script again, and JobFailed when another's download has stood still for `cluster.start_timeout`.
    """

    def __init__(self, session: Session, config: NodeConfig, has_started: Callable[[], bool]) -> None:
        """Once the job `has_started`, no worker needs to know of this one's turn."""
        self._session, self._patience, self._has_started = session, config.start_timeout, has_started
        self._turn, self._traffic = HostTurn(config), Traffic()
        self._hook = functools.partial(self._hear)
        self._pid = os.getpid()
        self._exempt = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        """The worker's own threads, and those that are inside the hook."""
        self._waiting: set[int] = set()
        self._known = 0
        """The record's count of downloads, as far as the script can have taken them into account."""
        self._connected = self._wrote = self._told = False
        self._created = ""
        """The last file that the script has created."""
        self._outdated_at: float | None = None
        self._watching, self._closing = True, threading.Event()
        self._lock = threading.Lock()
        """It guards the turn, and keeps the measuring thread from reporting after the script has joined."""
        self._thread = threading.Thread(target=self._measure, name="downloads", daemon=True)

    @property
    def _record(self) -> Record:
        return self._turn.record

    def begin(self) -> None:
        """Waits for a download that is under way, and then begins to watch."""
        self._thread.start()
        self._exempt.add(self._thread.ident)
        self._wait(at_top=True)
        os.register_at_fork(after_in_child=self._unhook)
        sys.addaudithook(self._hook)

    def take_turn(self) -> bool:
        """Takes the host's turn, as a download would. Returns False if another has had it and has joined."""
        thread = threading.get_ident()
        self._exempt.add(thread)
        try:
            self._wait(take="first")
        finally:
            self._exempt.discard(thread)
        return self._turn.is_mine or not self._watching

    def finish(self, *, joining: bool) -> None:
        """Stops watching, since the script joins or has ended, and lets the host's other workers go on.

        If another worker's download has overlapped the script, and so may have misled it, it starts again.
        """
        if not self._watching or os.getpid() != self._pid:
            return
        self._unhook()
        self._wait()
        with self._lock:
            self._watching = False
            if joining and self._turn.is_mine:
                self._record.done, self._record.unfinished = True, b""
            self._turn.give_back()

    def close(self) -> None:
        self._unhook()
        self._outdated_at = None
        self._closing.set()
        self._thread.join()

    def _unhook(self) -> None:
        """An audit hook cannot be removed. This turns it into a builtin, so that it slows no step."""
        self._hook.__setstate__(({}.get, (), {}, None))  # type: ignore[attr-defined]

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (thread := threading.get_ident()) in self._exempt:
            return
        self._exempt.add(thread)
        try:
            if event == "socket.connect":
                self._on_connect(args[0])
            elif event in _COMMANDS:
                if _FETCHER.search(repr(args[_COMMANDS[event]])):
                    self._connected = True
                    self._wait(take="first")
                    self._note_write()
            elif isinstance(args[0], str | bytes | os.PathLike):
                path = os.fsdecode(args[0])
                if not (path.startswith(_NOT_DATA) or "__pycache__" in path or "-packages" in path):
                    self._on_file(event, path, args[2] if event == "open" else 0)
        finally:
            self._exempt.discard(thread)

    def _on_connect(self, connection: socket.socket) -> None:
        if (
            connection.family not in (socket.AF_INET, socket.AF_INET6)
            or connection.type != socket.SOCK_STREAM
        ):
            return
        stack = traceback.walk_stack(sys._getframe())
        callers = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack}
        if "kazoo" in callers:  # This is the worker's own connection to ZooKeeper.
            return
        self._traffic.watch(connection)
        self._connected = True
        if _LOCKS_ITSELF not in callers:
            self._wait(take="first")
            if _size(self._created) == 0 and is_open(self._created):
                self._note_write(self._created)

    def _on_file(self, event: str, path: str, flags: int) -> None:
        size = _size(path)
        if event == "os.remove" and size == 0:
            return  # A script that starts again may tidy up, but must not remove the other's download.
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._wait()
            # A script that downloads without looking writes over the file, which another may be reading.
            if self._record.done and self._connected and size and flags & os.O_TRUNC:
                self._wait(take="always")
            is_new = not os.path.lexists(path)
            self._created = os.path.abspath(path) if is_new else self._created
            self._note_write(self._created if is_new and self._traffic.open_connections() else "")
            return
        if size == 0 and not path.endswith(".py") and os.path.abspath(path) != self._created:
            with contextlib.suppress(OSError):
                while _size(path) == 0 and -1 < time.time() - os.stat(path).st_mtime < FRESH_SECONDS:
                    time.sleep(POLL_SECONDS)
                    self._wait()
        self._wait()
        if self._turn.is_mine and self._record.unfinished == os.fsencode(os.path.abspath(path)):
            self._record.unfinished = b""  # The script goes on to use the file.
        if event in _CHANGES:
            self._note_write()

    def _note_write(self, download: str = "") -> None:
        """`download` is a new file that seems to be filled from a connection."""
        if not self._turn.is_mine:
            return
        if not (self._wrote or self._record.done):
            self._wrote = True
            self._known = self._record.downloads = self._known + 1
        if download and len(path := os.fsencode(download)) < Record.unfinished.size:
            with self._lock:
                self._record.unfinished = path

    def _wait(self, *, take: Take = "never", at_top: bool = False) -> None:
        """Returns when no other worker has the turn."""
        try:
            while not self._may_go_on(take, at_top):
                self._waiting.add(threading.get_ident())
                self._pause()
        finally:
            self._waiting.discard(threading.get_ident())

    def _may_go_on(self, take: Take, at_top: bool) -> bool:
        with self._lock:
            turn = self._turn
            if turn.is_mine or not self._watching:
                return True
            turn.look(create=take != "never")
            record = turn.record
            if at_top:
                self._known = record.downloads
            is_free = (take == "never" and not record.taken) or turn.take()
            is_outdated = record.downloads != self._known
            if is_outdated or take == "never" or (take == "first" and record.done):
                turn.give_back()
            if is_outdated and not at_top:
                self._outdated_at = self._outdated_at or time.monotonic()
                raise Ended(1, "another worker began a download for this host", restart=True, planned=True)
            if not is_free:
                self._session.raise_if_ended()
            return is_free and not is_outdated

    def _pause(self) -> None:
        holder = self._record.holder.decode(errors="replace")
        if self._known and not self._told:  # A newer download restarts this worker, which says so then.
            self._told = True
            print(f"waiting for {holder}, which downloads for this host", flush=True)
        time.sleep(POLL_SECONDS)
        if self._record.taken and time.monotonic() - self._record.moved_at > self._patience:
            raise JobFailed(
                f"it waited for {holder}, which downloads for this host, but for {self._patience:g} s that "
                "has neither received anything nor joined; check the network, or raise cluster.start_timeout"
            )

    def _measure(self) -> None:
        """Tells the coordinator and the waiting workers of a download's progress."""
        shown, moved_at = "starting", -STILL_SECONDS
        while not self._closing.wait(MEASURE_SECONDS) and (self._watching or not self._has_started()):
            with self._lock:
                if not self._watching:
                    continue
                now = time.monotonic()
                if self._connected and self._traffic.new_bytes() >= MOVING_BYTES:
                    moved_at = now
                    if self._turn.is_mine:
                        self._record.moved_at = now
                path = self._record.unfinished
                if self._turn.is_mine and path and os.path.lexists(path) and not is_open(os.fsdecode(path)):
                    self._record.unfinished = b""
                state = DOWNLOADING if now - moved_at < STILL_SECONDS else "starting"
                if (state := AWAITING_DOWNLOAD if self._waiting else state) != shown:
                    self._session.begin(shown := state)
                if self._outdated_at and now - self._outdated_at > UNWIND_SECONDS:
                    log.error("its script must start again after another worker's download, and did not end")
                    os._exit(1)
        with self._lock:
            self._watching = False
            self._turn.close()


def _size(path: str) -> int | None:
    """Returns None unless the path is that of a regular file."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((facts := os.stat(path)).st_mode):
            return facts.st_size
    return None
