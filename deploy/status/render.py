"""A status as lines of plain text."""

import time
from collections.abc import Sequence
from typing import Any

from pscluster.common.errors import EXIT_STATUS, JobFailed
from pscluster.deploy.status.client import Status
from pscluster.deploy.status.progress import clock, figure, one_line

SHOWN_EVENTS = 5
_WORDS = {"WORKER", "SERVER", "HOST", "DEVICE", "STATE", "TABLE", "OPTIMIZER"}


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def _columns(header: str, rows: Sequence[Sequence[object]]) -> list[str]:
    """Words are set flush left and figures flush right."""
    if not rows:
        return []
    titles = header.split()
    cells = [titles, *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if title in _WORDS else str.rjust for title in titles]
    return ["", *("  ".join(p(c, w) for p, c, w in zip(pads, row, widths, strict=True)) for row in cells)]


def _worker(worker: dict[str, Any]) -> list[object]:
    times = [worker["compute_seconds"], worker["wait_seconds"]]
    return [
        *(worker[key] for key in ("id", "host", "device", "state", "step", "share")),
        f"{worker['samples_per_second']:,.0f}",
        *(f"{seconds * 1000:,.1f} ms" if any(times) else "-" for seconds in times),
    ]


def _server(server: dict[str, Any]) -> list[object]:
    return [
        *(server[key] for key in ("id", "host", "state")),
        f"{server['load']:.0%}",
        *(size(server[key]) for key in ("bytes_held", "bytes_received", "bytes_sent")),
    ]


def _table(table: dict[str, Any]) -> list[object]:
    return [table["name"], table["optimizer"], table["dim"], f"{table['rows']:,}", size(table["bytes"])]


def _heading(status: Status) -> list[str]:
    ended = status["state"] in EXIT_STATUS
    of = f" of {status['steps']}" if status.get("steps") is not None else ""
    parts = [f"{status.get('name')}: {status['state']} at step {status['step']}{of}"]
    if status.get("seconds") is not None:
        parts.append(f"{clock(status['seconds'])} {'in all' if ended else 'so far'}")
    if not ended and status.get("seconds_left") is not None:
        parts.append(f"{clock(status['seconds_left'])} left")
    if status["state"] == "running":
        parts.append(f"{status['samples_per_second']:,.0f} samples/s")
    figures = [f"{name.replace('_', ' ')} {figure(value)}" for name, value in status["metrics"].items()]
    if status.get("checkpoint_step"):
        figures.append(f"checkpoint at step {status['checkpoint_step']}")
    if status.get("refused"):
        figures.append(f"{status['refused']} refused")
    lines = [", ".join(parts), ", ".join(figures), status.get("reason") or status.get("limit")]
    return [one_line(line) for line in lines if line]


def render(status: Status) -> list[str]:
    """Raises JobFailed if fields are missing or of another type, as they may be in another version."""
    try:
        return _lines(status)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise JobFailed(
            f"the status (of version {status.get('version')}) does not fit this table; use --json"
        ) from None


def _lines(status: Status) -> list[str]:
    lines = _heading(status)
    workers, servers = [*map(_worker, status["workers"])], [*map(_server, status["servers"])]
    lines += _columns("WORKER HOST DEVICE STATE STEP SHARE SAMPLES/S COMPUTE WAIT", workers)
    lines += _columns("SERVER HOST STATE LOAD HELD RECEIVED SENT", servers)
    lines += _columns("TABLE OPTIMIZER DIM ROWS HELD", [*map(_table, status.get("tables", []))])
    if events := status.get("events", [])[-SHOWN_EVENTS:]:
        lines.append("")
    for event in events:
        when = time.strftime("%H:%M:%S", time.localtime(event.get("time", 0)))
        lines.append(f"{when}  {one_line(event.get('text', ''))}")
    return lines
