"""The process that leads to a shell on a host, from its start to its end.

An sshd that is in the middle of 10 logins drops further connections at random (its `MaxStartups`), and all
hosts behind one gateway share that allowance. So only a few logins are under way at a time, and one that was
dropped all the same, because others use the gateway too, is tried again.
"""

import contextlib
import os
import random
import re
import selectors
import signal
import subprocess
import threading
import time
from typing import IO

from pscluster.deploy.hosts.remote import SHELL, HostRoute

LOGINS_AT_ONCE = 8
TURN_SECONDS = 2.0
"""A slower login goes on, but lets the next one begin, so that dead hosts do not hold up the others."""
RETRY_SECONDS = 20.0
"""For so long, a dropped login is tried again."""
_KEPT_BYTES = 1 << 16
_LOGGED_IN = b"pscluster-logged-in\n"
_GREETING = b"echo " + _LOGGED_IN.strip() + b"; " + SHELL[-1].encode() + b"\n"
_DROPPED = re.compile(rb"Connection (closed|reset) by")
# Through a gateway, ssh reports a closed connection after each of these too. Another try would not help.
_LASTING = re.compile(
    rb"denied|open failed|connect to host|Could not resolve|verification failed|authentication failures"
)

_turns = threading.Semaphore(LOGINS_AT_ONCE)


class Connection:
    """Owns the process of a `HostRoute`. One thread calls `open`, and any thread may call `close`.

    The process's errors go to the file `errors`, or else to its output.
    """

    def __init__(self, route: HostRoute, errors: IO[bytes] | None = None) -> None:
        self._route, self._errors = route, errors
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self.said = b""
        """The output that came before the login was complete, such as a banner or ssh's complaint."""

    def open(self, seconds: float) -> "subprocess.Popen[bytes]":
        """Returns the process, whose shell now waits for `HostRoute.opening`, or which has failed.

        Raises TimeoutError if a login takes longer than `seconds`, and another OSError if the process cannot
        be started or `close` was called.
        """
        if self._route.via != "ssh":
            return self._start()
        give_up, pause = None, 0.2
        while True:
            process = self._log_in(seconds)
            give_up = give_up or time.monotonic() + min(seconds, RETRY_SECONDS)
            if _LOGGED_IN in self.said or not self._was_dropped() or time.monotonic() > give_up:
                self.said = self.said.replace(_LOGGED_IN, b"")
                return process
            _discard(process)
            self._closed.wait(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, TURN_SECONDS)

    def close(self, seconds: float = 0.0) -> int | None:
        """Gives the process `seconds` to end, then kills it. Returns its exit status, if it ever started."""
        with self._lock:
            self._closed.set()
        if self._process is None:
            return None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return _kill(self._process)

    def _start(self) -> "subprocess.Popen[bytes]":
        """In a session of its own, the process does not hear the Ctrl-C that is meant for the launcher."""
        with self._lock:
            if self._closed.is_set():
                raise ConnectionAbortedError("the connection is no longer wanted")
            if self._errors:
                self._errors.seek(0)
                self._errors.truncate()
            self._process = subprocess.Popen(
                self._route.command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors or subprocess.STDOUT,
                env=self._route.env,
                start_new_session=True,
            )
            return self._process

    def _log_in(self, seconds: float) -> "subprocess.Popen[bytes]":
        """Makes one attempt, which ends when the host's shell answers or the process's output ends."""
        with _turns:
            self.said, process = b"", self._start()
            deadline = time.monotonic() + seconds
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(_GREETING)
            over = self._listen(process, min(deadline, time.monotonic() + TURN_SECONDS))
        if not over and not self._listen(process, deadline):
            _discard(process)
            raise TimeoutError(f"no login within {seconds:g} s")
        return process

    def _listen(self, process: "subprocess.Popen[bytes]", deadline: float) -> bool:
        """Returns whether the attempt ended before the deadline."""
        assert process.stdout
        with selectors.PollSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while (left := deadline - time.monotonic()) > 0:
                if selector.select(min(left, 0.1)):
                    data = process.stdout.read(_KEPT_BYTES)
                    self.said = self.said[-_KEPT_BYTES:] + data
                    if not data or _LOGGED_IN in self.said:
                        return True
                elif process.poll() is not None:  # A process that ssh left behind may hold the pipe open.
                    return True
        return False

    def _was_dropped(self) -> bool:
        said = os.pread(self._errors.fileno(), _KEPT_BYTES, 0) if self._errors else self.said
        return bool(_DROPPED.search(said)) and not _LASTING.search(said)


def _kill(process: "subprocess.Popen[bytes]") -> int:
    """Kills the process with its group, which holds ssh's ProxyCommand, and returns its exit status."""
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def _discard(process: "subprocess.Popen[bytes]") -> None:
    with process:  # Leaving the block closes its pipes.
        _kill(process)
