"""What a job's processes print: all of it goes to the run's logs, and what a user needs is shown as well."""

import contextlib
import time

from pscluster.common.crash import TRACEBACK_FOLLOWS, signature
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.status.progress import Display

MAX_REMEMBERED = 10_000


class Transcript:
    """A script's own lines are shown as they come. A warning or a traceback is shown only the first time."""

    def __init__(self, folder: RunFolder, display: Display) -> None:
        self._folder, self._display = folder, display
        self._shown: set[str] = set()
        self._tracebacks: dict[str, tuple[int, list[str]]] = {}
        """By member, the length of a traceback that is coming in, and its lines so far."""

    def from_member(self, name: str, line: str, *, is_worker: bool) -> None:
        self.log(name, line)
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
        self.log(f"host-{host}", line)
        self._show_once(f"[{host}] {line}", line)

    def log(self, name: str, line: str) -> None:
        path = self._folder.logs / f"{name.replace('/', '_')}.log"
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")

    def _show_once(self, text: str, key: str) -> None:
        if key not in self._shown and len(self._shown) < MAX_REMEMBERED:
            self._shown.add(key)
            self._display.line(text, error=True)
