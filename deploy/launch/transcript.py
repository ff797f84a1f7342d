"""What a job's processes print: all of it goes to the run's logs, and what a user needs is shown as well."""

import contextlib
import time

from pscluster.common.crash import TRACEBACK_FOLLOWS, signature
from pscluster.common.stored.runfolder import RunFolder, append_line
from pscluster.deploy.status.progress import Display

MAX_REMEMBERED = 10_000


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

    def from_member(self, name: str, line: str, *, is_worker: bool) -> None:
        append_log(self._folder, name, line)
        if opening := TRACEBACK_FOLLOWS.search(line):
            self._tracebacks[name] = int(opening[1]), []
        elif name in self._tracebacks:
            length, lines = self._tracebacks[name]
            lines.append(line)
            if len(lines) >= length:
                del self._tracebacks[name]
                text = "\n".join(lines)
                self._show_once(f"[{name}] {text}", signature(text))
        elif line.startswith(("WARNING ", "ERROR ")):
            self._show_once(f"[{name}] {line.partition(' ')[2]}", line)
        elif is_worker and not line.startswith("INFO "):
            self._display.line(f"[{name}] {line.rstrip().rpartition(chr(13))[2]}")  # As a terminal would.

    def from_host(self, host: str, line: str) -> None:
        append_log(self._folder, f"host-{host}", line)
        self._show_once(f"[{host}] {line}", line)

    def _show_once(self, text: str, key: str) -> None:
        if key not in self._shown and len(self._shown) < MAX_REMEMBERED:
            self._shown.add(key)
            self._display.line(text, error=True)
