"""The end of a launched job: the result that the run's folder keeps, and the last words to the user."""

import contextlib
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.status.client import Status
from pscluster.deploy.status.progress import Display
from pscluster.worker.tools.terminal import named_figures


class JobEnding(NamedTuple):
    """What the monitor knows of a job's end. The coordinator may not have seen it, or may have died."""

    seconds: float
    stopped: bool
    """Whether the monitor told the job to stop, for the user or because of a failure."""
    failure: str | None
    refusal: str | None
    """Why a member cannot run. The others may finish before they are stopped, and the job still fails."""


def conclude(folder: RunFolder, ending: JobEnding, status: Status) -> dict[str, Any]:
    """Returns the run's result. It writes one if the coordinator left none, or knew less than the monitor."""
    result, failure = folder.read_result(), ending.failure
    if result is None:
        result = {"steps": status.get("step", 0), "metrics": status.get("metrics", {})}
    elif ending.refusal and result["state"] == "finished":
        failure = ending.refusal
    elif not (failure and result["state"] == "failed"):
        return result
    state = "interrupted" if ending.stopped and not failure else "failed"
    reason = failure or "it was stopped before a checkpoint could be taken"
    result = {"seconds": ending.seconds, **result, "state": state, "reason": reason}
    with contextlib.suppress(OSError):
        folder.write_result(state, result["steps"], result["seconds"], result["metrics"], reason)
    return result


def show_result(display: Display, folder: RunFolder, result: dict[str, Any], options: Sequence[str]) -> None:
    """Says how the job ended. `options` are those that a command to resume it would need too."""
    text = f"{result['state']} at step {result['steps']} after {result['seconds']:.1f} s"
    if result["state"] == "finished":
        if finite := {name: value for name, value in result["metrics"].items() if value is not None}:
            text += f": {', '.join(named_figures(finite))}"
        display.line(f"{text}\nthe model is {folder.model}")
        return
    display.line(f"{text}: {result['reason']}\nthe logs are in {folder.logs}", error=True)
    if any(folder.checkpoints.glob("step-*")):
        display.line(
            f"to go on: ps-launch {shlex.join([str(folder.path), '--resume', *options])}", error=True
        )
