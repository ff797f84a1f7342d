"""Runs a short script on each of many hosts, and collects what each printed."""

import contextlib
import functools
import queue
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from pscluster.common.errors import InputError
from pscluster.deploy.hosts.remote_process import ProcessEnd, RemoteProcess
from pscluster.deploy.hosts.routes import HostRoute
from pscluster.worker.tools.terminal import Tell

TELL_SECONDS = 5.0
_KEPT_LINES = 200


@dataclass
class Errand:
    """One script on one host, and what has come of it. `run_errands` fills in the last three fields.

    The script's input stays open while its answer is wanted, so the script can tell when to give up.
    """

    host: str
    route: HostRoute
    script: str
    payload: Struct | bytes
    """What the script gets as its input."""
    seconds: float
    """The time allowed for the login, and then again for the script."""
    answer_type: Any = Any
    more_seconds: float = 0.0
    """The further time that the script earns with its first answer."""
    answers: list[Any] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    """The first and the last lines of its other output."""
    status: int | None = None
    """The exit status, or None if the time ran out."""

    def take(self, news: Any) -> None:
        """Records news from the errand's process. Raises InputError if that could not be started."""
        match news:
            case ProcessEnd(None, OSError() as error):
                raise InputError(
                    f"cannot run {self.route.command[0]!r} to reach {self.host}: {error.strerror}"
                )
            case ProcessEnd(status, error):
                self.status = None if isinstance(error, TimeoutError) else status
            case str():
                self.lines.append(news)
                del self.lines[_KEPT_LINES:-_KEPT_LINES]
            case _:
                if not self.answers:
                    self.seconds += self.more_seconds
                self.answers.append(news)


def run_errands(errands: Sequence[Errand], purpose: str, tell: Tell) -> None:
    """Returns when each has ended or run out of time. No thread is left by then, so the caller may fork."""
    for program in {errand.route.command[0] for errand in errands}:
        if not shutil.which(program):
            raise InputError(f"cannot run {program!r} to reach the hosts; install it, or put it on the PATH")
    inbox: queue.Queue[tuple[int, Any]] = queue.Queue()
    processes = [
        RemoteProcess(
            errand.route,
            errand.answer_type,
            functools.partial(lambda index, news: inbox.put((index, news)), index),
            login_seconds=errand.seconds,
        )
        for index, errand in enumerate(errands)
    ]
    running = set(range(len(errands)))
    began, told = time.monotonic(), TELL_SECONDS
    try:
        for errand, process in zip(errands, processes, strict=True):
            # With one output, the script's errors keep their order among its other lines.
            process.start(f"exec 2>&1; {errand.script}", [errand.payload])
        while running:
            with contextlib.suppress(queue.Empty):
                index, news = inbox.get(timeout=0.1)
                if index in running:
                    errands[index].take(news)
                if isinstance(news, ProcessEnd):
                    running.discard(index)
            now = time.monotonic()
            for index in [i for i in running if now - (processes[i].began_at or now) > errands[i].seconds]:
                running.remove(index)
                processes[index].close()
            if running and now - began > told:
                told *= 3
                tell(f"waiting for {', '.join(errands[index].host for index in sorted(running))}: {purpose}")
    finally:
        for process in processes:
            process.close()
        for process in processes:
            process.join()
