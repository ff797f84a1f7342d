"""A run's report: its dashboard as one file, made from what its folder holds."""

import contextlib
import os
import shlex
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pscluster.common.errors import EXIT_STATUS, InputError, JobFailed
from pscluster.common.stored.run_events import seconds_so_far
from pscluster.common.stored.runfolder import RunFolder, parse_lines, write_atomically
from pscluster.deploy.status.client import Status, last_status, stored_status
from pscluster.deploy.status.follow import WatchedJob
from pscluster.psserver.monitor.curves import Curves, Record, is_point
from pscluster.psserver.monitor.web.page import REPORT_MARK, page
from pscluster.worker.tools.terminal import Tell

COMPARISON = Path("comparison.html")
MAX_RUNS = 24
"""The page has so many kinds of line."""
MAX_EVENTS = 1000
"""A report keeps so many tests and checkpoints, and as many other events, lest those be crowded out."""
MAX_EVENT_LETTERS, MAX_STATUS_LETTERS = 2000, 100_000
_ROUTINE = ("test", "checkpoint")


def _shortened(text: str, most: int) -> str:
    """Leaves out the middle, since a traceback tells most at its two ends."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def _is_event(record: Record) -> bool:
    types = {"time": int | float, "kind": str, "text": str}
    return all(isinstance(record.get(key), kind) for key, kind in types.items())


def _records(path: Path, is_sound: Callable[[Record], bool], tell: Tell) -> Iterator[Record]:
    """Yields the sound lines, and tells of the others. A last one that is not whole is passed over."""
    damaged, first = 0, 0
    with contextlib.suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if (record := next(parse_lines(line.encode()), None)) and is_sound(record):
                yield record
            elif line.strip() and line.endswith("\n"):
                damaged, first = damaged + 1, first or number
    if damaged:
        others = f" and {damaged - 1} more" if damaged > 1 else ""
        tell(f"{path}: line {first}{others} cannot be read, so the report goes without")


def _events(folder: RunFolder, tell: Tell) -> tuple[list[Record], int]:
    """Returns the newest events, and how many it left out."""
    routine: deque[tuple[int, Record]] = deque(maxlen=MAX_EVENTS)
    others, count = routine.copy(), 0
    for event in _records(folder.events, _is_event, tell):
        if event["kind"] != "display":
            shown: Record = {key: event[key] for key in ("time", "kind", "state", "step") if key in event}
            shown["text"], count = _shortened(event["text"], MAX_EVENT_LETTERS), count + 1
            (routine if event["kind"] in _ROUTINE else others).append((count, shown))
    kept = [event for _, event in sorted([*routine, *others])]
    return kept, count - len(kept)


def _without_result(folder: RunFolder, curves: Curves) -> Status:
    """Returns what is known of a job that has left no result, and whose coordinator does not answer."""
    status, newest = stored_status(folder, "unknown"), [*curves.train[-1:], *curves.tests[-1:]]
    path = shlex.quote(folder.path.absolute().name)
    if folder.record.exists():
        cause = f"It may have gone on without its launcher; `ps-launch --attach {path}` fetches its results"
    else:
        cause = "It was killed, unless it runs on another machine"
    reason = f"The job has left no result, and its coordinator does not answer. {cause}."
    steps = [status["step"], *(point["step"] for point in newest)]
    progress: Status = {"step": max(steps), "seconds": seconds_so_far(folder), "metrics": curves.newest}
    if curves.train:
        progress["samples_per_second"] = curves.train[-1].get("samples_per_second")
    return status | progress | {"state": "no result", "reason": reason}


def _gather(folder: RunFolder, label: str, tell: Tell) -> dict[str, Any]:
    """Returns a run as the page takes it. Raises OSError or InputError."""
    has_ended, status = os.path.exists(folder.result), last_status(folder)
    if has_ended and not (status and status["state"] in EXIT_STATUS):
        raise InputError(f"{folder.result} is damaged; move it away for a report without the job's outcome")
    if not status:
        with contextlib.suppress(JobFailed):
            status = WatchedJob(str(folder.path)).now()
    events, left_out = _events(folder, tell)
    curves = Curves(_records(folder.metrics, is_point, tell))
    status = (status or _without_result(folder, curves)) | {"events": [], "percentages": curves.percentages}
    if "coordinator" not in status and os.path.exists(folder.last_status):
        tell(f"{folder.last_status} cannot be read, so the report goes without the members")
    status |= {key: _shortened(text, MAX_STATUS_LETTERS) for key, text in status.items() if type(text) is str}
    history = {"train": curves.train, "test": curves.tests, "events": events}
    facts = {"label": label, "made": time.time(), "events_left_out": left_out}
    return {"status": status, "history": history, **facts}


def is_report(path: Path) -> bool:
    """Returns whether pscluster wrote this file. No other is ever replaced by a report."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return REPORT_MARK.encode() in file.read(1000)
    return False


def _write(folders: dict[str, RunFolder], path: Path, tell: Tell) -> None:
    """Writes the report of the folders, which are given by their labels. Raises InputError."""
    cure = "`ps-status RUN --report --out FILE` writes it elsewhere"
    if os.path.lexists(path) and not is_report(path):
        raise InputError(f"{path} exists, and is not a report of pscluster's; {cure}")
    try:
        runs = [_gather(folder, label, tell) for label, folder in folders.items()]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    try:
        write_atomically(path, page(runs))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; {cure}") from None


def report_runs(targets: Sequence[str], out: Path | None, tell: Tell) -> Path:
    """Does `ps-status --report`, and returns the file's path. Raises InputError."""
    if len(targets) > MAX_RUNS:
        raise InputError(f"--report compares up to {MAX_RUNS} runs, and these are {len(targets)}; name fewer")
    folders: dict[Path, RunFolder] = {}
    for target in targets:
        if not os.path.isdir(target):
            raise InputError(f"--report needs a run's folder, and {target!r} is no folder")
        WatchedJob(target)  # It refuses a folder that is not a run's.
        if (place := Path(target).resolve()) in folders:
            raise InputError(f"{target} is named twice; name each run once")
        folders[place] = RunFolder(target)
    shared = os.path.commonpath([place.parent for place in folders])
    path = out or (COMPARISON if len(targets) > 1 else RunFolder(targets[0]).report)
    _write({str(place.relative_to(shared)): folder for place, folder in folders.items()}, path, tell)
    return path


def leave_report(folder: RunFolder) -> str:
    """Writes the report of a job that has ended, and returns a line that names it or says why there is none.

    It never raises, so the job's outcome stands whatever happens here. Ctrl-C cuts it short, since the curves
    of millions of steps take some time to read.
    """
    on_interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        _write({folder.path.name: folder}, folder.report, lambda _: None)
    except KeyboardInterrupt:
        return f"the report was not written; `ps-status {shlex.quote(str(folder.path))} --report` makes it"
    except Exception as error:
        return f"the report was not written: {error}"
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
    return f"the report is {folder.report}"
