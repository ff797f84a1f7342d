"""A status as lines of plain text."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from pscluster.common.errors import EXIT_STATUS, JobFailed
from pscluster.common.figures import speed
from pscluster.deploy.status.client import Status
from pscluster.worker.tools.terminal import clock, named_figures, one_line, size, table

SHOWN_EVENTS = 5
_WORDS = {"WORKER", "SERVER", "HOST", "DEVICE", "STATE", "TABLE", "OPTIMIZER", "CLOCK"}
BAR_COLUMNS = 20
_PARTS = {"loading": "L", "computing": "#", "exchanging": "X", "waiting": ".", "script": "S"}
"""Each part of a worker's clock, and its character in the bar."""


def _columns(header: str, rows: Sequence[Sequence[object]]) -> list[str]:
    """Returns an empty line and a table, or nothing if there are no rows."""
    if not rows:
        return []
    titles = header.split()
    figures = [index for index, title in enumerate(titles) if title not in _WORDS]
    return ["", *table([titles, *rows], right=figures).split("\n")]


def _worker(worker: dict[str, Any]) -> list[object]:
    seconds = worker.get("step_seconds")  # The runs of earlier releases lack it.
    return [
        *(worker[key] for key in ("id", "host", "device", "state", "step", "share")),
        speed(worker["samples_per_second"]),
        f"{seconds * 1000:,.1f} ms" if seconds else "-",
    ]


def _clock(worker: dict[str, Any]) -> list[object]:
    """Returns a worker's parts as a bar of a fixed length, and as figures."""
    parts = [worker["clock"][name] for name in _PARTS]
    ends = [0, *(round(BAR_COLUMNS * total) for total in itertools.accumulate(parts))]
    bar = "".join(
        mark * (b - a) for mark, (a, b) in zip(_PARTS.values(), itertools.pairwise(ends), strict=True)
    )
    return [worker["id"], f"[{bar}]", *(f"{part:.0%}" for part in parts)]


def _server(server: dict[str, Any]) -> list[object]:
    return [
        *(server[key] for key in ("id", "host", "state")),
        f"{server['load']:.0%}",
        *(size(server[key]) for key in ("bytes_held", "bytes_received", "bytes_sent")),
    ]


def _sharded_table(facts: dict[str, Any]) -> list[object]:
    return [facts["name"], facts["optimizer"], facts["dim"], f"{facts['rows']:,}", size(facts["bytes"])]


def time_left(status: Status) -> str:
    return f"{clock(status['seconds_left'])} left{' in this loop' if status.get('may_go_on') else ''}"


def _heading(status: Status) -> list[str]:
    ended = status["state"] in EXIT_STATUS
    of = f" of {status['steps']}" if status.get("steps") is not None else ""
    of += " or more" if status.get("may_go_on") else ""
    parts = [f"{status.get('name')}: {status['state']} at step {status['step']}{of}"]
    if status.get("seconds") is not None:
        parts.append(f"{clock(status['seconds'])} {'in all' if ended else 'so far'}")
    if not ended and status.get("seconds_left") is not None:
        parts.append(time_left(status))
    if status["state"] == "running":
        parts.append(f"{speed(status['samples_per_second'])} samples/s")
    figures = named_figures(status["metrics"], status.get("percentages", ()))
    if status.get("checkpoint_step"):
        figures.append(f"checkpoint at step {status['checkpoint_step']}")
    if status.get("chief"):
        figures.append(f"chief {status['chief']}")
    if status.get("refused"):
        figures.append(f"{status['refused']} refused")
    lines = [", ".join(parts), ", ".join(figures), status.get("reason") or status.get("limit")]
    lines += [status.get("sync"), status.get("sizing")]
    return [one_line(line) for line in lines if line]


def render(status: Status) -> list[str]:
    """Raises JobFailed if fields are missing or of another type, as they may be in another version."""
    try:
        return _lines(status)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, OSError):
        raise JobFailed(
            f"the status (of version {status.get('version')}) does not fit this table; use --json"
        ) from None


def _lines(status: Status) -> list[str]:
    lines = _heading(status)
    workers, servers = [*map(_worker, status["workers"])], [*map(_server, status["servers"])]
    lines += _columns("WORKER HOST DEVICE STATE STEP SHARE SAMPLES/S PER-STEP", workers)
    titles = " ".join(f"{name.upper()}({mark})" for name, mark in _PARTS.items())
    lines += _columns(
        f"WORKER CLOCK {titles}", [_clock(own) for own in status["workers"] if own.get("clock")]
    )
    lines += _columns("SERVER HOST STATE LOAD HELD RECEIVED SENT", servers)
    lines += _columns("TABLE OPTIMIZER DIM ROWS HELD", [*map(_sharded_table, status.get("tables", []))])
    if traceback := status.get("traceback"):
        lines += ["", *map(one_line, traceback.splitlines())]
    if events := status.get("events", [])[-SHOWN_EVENTS:]:
        lines.append("")
    for event in events:
        when = time.strftime("%H:%M:%S", time.localtime(event.get("time", 0)))
        lines.append(f"{when}  {one_line(event.get('text', ''))}")
    return lines
