"""Runs a short script on each of many hosts, and collects what each printed."""

import contextlib
import os
import selectors
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pscluster.common.errors import InputError
from pscluster.deploy.hosts.connection import Connection
from pscluster.deploy.hosts.remote import HostRoute
from pscluster.deploy.supervise.orders import Lines

TELL_SECONDS = 5.0
_KEPT_LINES = 200


@dataclass
class Errand:
    """One script on one host. Its input stays open while it is wanted, so it can tell when to give up."""

    host: str
    route: HostRoute
    script: str
    payload: bytes
    seconds: float
    extension: tuple[str, float] | None = None
    """A line that holds this text earns so many more seconds."""
    lines: list[str] = field(default_factory=list)
    status: int | None = None
    """None if it ran out of time."""


class _Running:
    """An errand under way. A thread of the pool logs in; all else happens in `run_errands`'s own thread."""

    def __init__(self, errand: Errand, selector: selectors.BaseSelector, pool: ThreadPoolExecutor) -> None:
        self.errand, self._selector, self._lines = errand, selector, Lines()
        self._unsent = errand.route.opening(errand.script) + errand.payload
        self._connection = Connection(errand.route)
        self._login = pool.submit(self._connection.open, errand.seconds)
        self._process: subprocess.Popen[bytes] | None = None

    def is_over(self) -> bool:
        if self._process:
            return self._process.poll() is not None or time.monotonic() - self._began > self.errand.seconds
        if self._login.done():
            try:
                self._begin(self._login.result())
            except TimeoutError:
                return True
            except OSError as error:
                program, host = self.errand.route.command[0], self.errand.host
                raise InputError(f"cannot run {program!r} to reach {host}: {error.strerror}") from None
        return False

    def _begin(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout
        for pipe in (self._input, self._output):
            os.set_blocking(pipe.fileno(), False)
        self._selector.register(self._input, selectors.EVENT_WRITE, self._write)
        self._selector.register(self._output, selectors.EVENT_READ, self._read)
        self._began = time.monotonic()
        if self._connection.said:
            self._keep(self._connection.said)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._input.write(self._unsent) or 0 :]
        except OSError:
            self._unsent = b""
        if not self._unsent:
            self._selector.unregister(self._input)

    def _read(self) -> bool:
        data = self._output.read(1 << 16)
        if data is None:
            return False
        self._keep(data)
        if not data:
            with contextlib.suppress(KeyError):
                self._selector.unregister(self._output)
        return bool(data)

    def _keep(self, data: bytes) -> None:
        errand = self.errand
        for line in self._lines.feed(data):
            errand.lines.append(line.decode(errors="replace").rstrip("\r"))
            if errand.extension and errand.extension[0] in errand.lines[-1]:
                errand.seconds, errand.extension = errand.seconds + errand.extension[1], None
        del errand.lines[_KEPT_LINES:-_KEPT_LINES]

    def close(self) -> None:
        if self._process:
            self.errand.status = self._process.poll()
            while self.errand.status is not None and self._read():
                pass
            for pipe in (self._input, self._output):
                with contextlib.suppress(KeyError):
                    self._selector.unregister(pipe)
                pipe.close()
        self._connection.close()


def run_errands(errands: Sequence[Errand], purpose: str, tell: Callable[[str], None]) -> None:
    """Returns when each has ended or run out of time. No thread is left by then, so the caller may fork."""
    for program in {errand.route.command[0] for errand in errands}:
        if not shutil.which(program):
            raise InputError(f"cannot run {program!r} to reach the hosts; install it, or put it on the PATH")
    running: list[_Running] = []
    began, told = time.monotonic(), TELL_SECONDS
    with selectors.PollSelector() as selector, ThreadPoolExecutor(max(1, len(errands))) as pool:
        try:
            running.extend(_Running(errand, selector, pool) for errand in errands)
            while running:
                for key, _ in selector.select(0.02):
                    key.data()
                for one in list(running):
                    if one.is_over():
                        running.remove(one)
                        one.close()
                if running and time.monotonic() - began > told:
                    told *= 3
                    tell(f"waiting for {', '.join(one.errand.host for one in running)}: {purpose}")
        finally:
            for one in running:
                one.close()
