"""What a run's events say of the run as a whole: how long it has taken, and why its last job failed."""

import bisect
from typing import Any, NamedTuple

from pscluster.common.stored.runfolder import RunFolder, read_lines


class Failure(NamedTuple):
    reason: str
    traceback: str | None = None


def _time_of(record: dict[str, Any]) -> float | None:
    return own if isinstance(own := record.get("time"), int | float) else None


def parts_of_run(folder: RunFolder) -> list[tuple[float, float]]:
    """Returns when each of the run's jobs began and ended. One that was killed ends at its last record."""
    parts: list[list[float]] = []
    has_ended: set[int] = set()
    for event in read_lines(folder.events):
        if (at := _time_of(event)) is None:
            continue
        if event.get("kind") == "start":
            parts.append([at, at])
        elif parts and len(parts) - 1 not in has_ended:
            parts[-1][1] = max(parts[-1][1], at)
            if event.get("kind") == "end":
                has_ended.add(len(parts) - 1)
    if len(has_ended) < len(parts):
        starts = [began for began, _ in parts]
        for at in filter(None, map(_time_of, read_lines(folder.metrics))):
            if (index := bisect.bisect(starts, at) - 1) >= 0 and index not in has_ended:
                parts[index][1] = max(parts[index][1], at)
    return [(began, ended) for began, ended in parts]


def seconds_so_far(folder: RunFolder) -> float:
    """Returns how long the run's jobs have taken together, without the time between them."""
    return sum(ended - began for began, ended in parts_of_run(folder))


def told_failure(folder: RunFolder) -> Failure | None:
    """Returns why the launcher has stopped the run's last job as failed, if it has."""
    found = None
    for event in read_lines(folder.events):
        if event.get("kind") == "start":
            found = None
        elif event.get("kind") == "failure":
            found = Failure(str(event.get("text")), event.get("traceback"))
    return found
