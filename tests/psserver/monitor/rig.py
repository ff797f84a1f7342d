"""What the monitoring tests share."""

import contextlib
import http.client
import json
import os
import pty
import select
import signal
import subprocess
import termios
import time
from urllib.parse import urlsplit

import psutil
import pytest

from tests.harness import PATIENCE, command, pid_of

NASTY = '<img src=x onerror="window.hit=1">[red]"\\\n\x1b[2Jé'


def request(url, path, method="GET", **headers):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.hostname, parts.port, timeout=PATIENCE)) as link:
        link.request(method, path, headers=headers)
        response = link.getresponse()
        return response.status, response.read().decode()


def ps_status(*arguments):
    argv = [*command("status"), *map(str, arguments)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


@contextlib.contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def without_coordinator(status):
    """Kills it, and keeps its supervisor from starting another until the block ends."""
    coordinator = psutil.Process(pid_of(status, status["coordinator"]["id"]))
    with frozen(coordinator.ppid()):
        coordinator.kill()
        yield


def event_file_curves(folder):
    """{tag: [(step, value)]}, as TensorBoard itself reads the folder."""
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    reader = module.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


class Terminal:
    """A command on a pseudo-terminal, and the screen that a terminal would show for it."""

    def __init__(self, argv, cwd, columns=100):
        pyte = pytest.importorskip("pyte")
        self.screen = pyte.Screen(columns, 60)
        self._stream = pyte.ByteStream(self.screen)
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (60, columns))
        env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
        self.process = subprocess.Popen(
            [*map(str, argv)], cwd=cwd, env=env, stdin=slave, stdout=slave, stderr=slave
        )
        os.close(slave)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def read(self, until=lambda text: False):
        """Until the condition holds of the screen, or the command has closed the terminal."""
        deadline = time.monotonic() + PATIENCE
        while not until(self.text):
            assert select.select([self._master], [], [], max(0, deadline - time.monotonic()))[0], self.text
            try:
                self._stream.feed(os.read(self._master, 65536))
            except OSError:
                break
        return self.text

    def kill(self):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
