"""What a user sees of a running job: its events, its progress, and what its processes print."""

import contextlib
import itertools
import time

from pscluster.common.process.crash import TRACEBACK_FOLLOWS, signature
from pscluster.common.stored.runfolder import RunFolder, append_line, read_lines
from pscluster.deploy.status.client import EventTail, Status, fetch_status
from pscluster.deploy.status.progress import Display
from pscluster.worker.compat.hooks import Hooks

POLL_SECONDS = 0.25
MAX_REMEMBERED = 10_000


class Follower:
    """Shows a job to its user. It owns the place reached in the run's events, and the newest status.

    The launcher's monitor and a `ps-node coordinator` each call it from their loop. It needs no hold on the
    job's processes, and starts no thread.
    """

    def __init__(
        self, folder: RunFolder, job_id: str, hooks: Hooks | None, display: Display, *, show_end: bool
    ) -> None:
        """A caller that words the job's end itself turns `show_end` off."""
        self.folder, self.job_id, self.display = folder, job_id, display
        self._hooks, self._show_end = hooks, show_end
        self._events = EventTail(folder)
        self.status: Status = {}
        """The status that was last shown. It is empty before the first one."""
        self.chief = ""
        """The name of the chief worker, once an event has named one."""
        self.refused = False
        """Whether an event has said that the job refused its input."""
        self.has_begun = False
        """Whether the job has had a view. A short job may end between two statuses, so events count too."""

    def fetch_status(self, seconds: float) -> Status | None:
        """Returns None unless this job's coordinator answers in time. Any thread may call it."""
        if url := self.folder.read_status_url():
            with contextlib.suppress(OSError):
                status = fetch_status(url, seconds)
                if status["job_id"] == self.job_id:  # Another job may have a dead coordinator's port.
                    return status
        return None

    def show_status(self, status: Status) -> None:
        self.status = status
        self.has_begun |= bool(status.get("view"))
        self.display.progress(status)

    def show_events(self) -> None:
        """Shows the events that have been written since the last call."""
        for event in self._events.read():
            lines = self._hooks.lines(event) if self._hooks else [event.get("text", "")]
            self.chief = event.get("chief", self.chief)
            self.refused |= event.get("refused") is True
            self.has_begun |= event.get("kind") == "view"
            if event.get("kind") != "failure" and (self._show_end or event.get("kind") != "end"):
                self.display.line("\n".join(lines))

    def catch_up(self) -> None:
        """Takes what it must know from the events of a job that has begun already, without showing them."""
        self.has_begun = True
        for event in read_lines(self.folder.events):
            self.chief = event.get("chief", self.chief)

    def note_replaced_events(self, earlier: bytes) -> None:
        """Goes back to the first event that differs from the file's `earlier` content."""
        with contextlib.suppress(OSError):
            pairs = zip(
                earlier.splitlines(True), self.folder.events.read_bytes().splitlines(True), strict=False
            )
            same = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
            self._events.go_back_to(sum(len(line) for line, _ in same))

    def finish(self) -> None:
        """Waits for the export of the last snapshots, shows the last events, and removes the progress bar."""
        if self._hooks:
            self._hooks.finish()
        self.show_events()
        self.display.close()


def append_log(folder: RunFolder, name: str, line: str) -> None:
    """Adds a line to the run's log of this name. On a full disk the line is lost, and the job goes on."""
    path = folder.logs / f"{name.replace('/', '_')}.log"
    with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")


def append_event(folder: RunFolder, kind: str, text: str, **facts: object) -> None:
    """Adds to the run's events one that only the launcher can know of."""
    append_line(folder.events, {"time": round(time.time(), 3), "kind": kind, "text": text, **facts})


class Transcript:
    """Logs each line that the monitor gets from a member or a host, and shows those that a user needs.

    A script's own lines are shown as they come. A warning or a traceback is shown only the first time.
    """

    def __init__(self, folder: RunFolder, display: Display) -> None:
        self._folder, self._display = folder, display
        self._shown: set[str] = set()
        self._tracebacks: dict[str, tuple[int, list[str]]] = {}
        """By member, the length of a traceback that is coming in, and its lines so far."""
        self._last_tracebacks: dict[str, str] = {}

    def from_member(self, name: str, line: str, *, is_worker: bool) -> None:
        append_log(self._folder, name, line)
        if opening := TRACEBACK_FOLLOWS.search(line):
            self._tracebacks[name] = int(opening[1]), []
        elif name in self._tracebacks:
            length, lines = self._tracebacks[name]
            lines.append(line)
            if len(lines) >= length:
                del self._tracebacks[name]
                text = self._last_tracebacks[name] = "\n".join(lines)
                self._show_once(f"[{name}] {text}", signature(text))
        elif line.startswith(("WARNING ", "ERROR ")):
            self._show_once(f"[{name}] {line.partition(' ')[2]}", line)
        elif is_worker and not line.startswith("INFO "):
            self._display.line(f"[{name}] {line.rstrip().rpartition(chr(13))[2]}")  # As a terminal would.

    def from_host(self, host: str, line: str) -> None:
        append_log(self._folder, f"host-{host}", line)
        self._show_once(f"[{host}] {line}", line)

    def note_failure(self, reason: str) -> None:
        """Records why the job is stopped as failed. The coordinator, which gets only a signal, reads that."""
        text = self._last_tracebacks.get(reason.partition(" ")[0], "")
        traceback = f"{text}\n" if text and reason.partition(": ")[2] in text else None
        append_event(self._folder, "failure", reason, traceback=traceback)

    def _show_once(self, text: str, key: str) -> None:
        if key not in self._shown and len(self._shown) < MAX_REMEMBERED:
            self._shown.add(key)
            self._display.line(text, error=True)
