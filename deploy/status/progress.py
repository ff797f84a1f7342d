"""What the launcher shows: a progress bar on a terminal, and plain lines anywhere else."""

import contextlib
import os
import shutil
import sys
import time
from typing import Any

from pscluster.common.figures import figure, speed
from pscluster.deploy.status.render import time_left
from pscluster.worker.tools.terminal import named_figures, one_line, plain

BAR_COLUMNS = 20
LINE_SECONDS = 5.0
SHOWN_METRICS = 4


def on_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _summary(status: dict[str, Any]) -> str:
    parts = [f"step {status['step']}/{status['steps']}"] if status["steps"] is not None else []
    if status["step"] and not parts:  # Only the script knows when it will end.
        parts.append(f"step {status['step']}")
    if (loss := status["metrics"].get("train_loss")) is not None:
        parts.append(f"loss {figure(loss)}")
    others = {name: value for name, value in status["metrics"].items() if name != "train_loss"}
    parts += named_figures(others, status.get("percentages", ()))[:SHOWN_METRICS]
    if not status["waiting_for"]:
        parts.append(f"{speed(status['samples_per_second'])} samples/s")
    if status["seconds_left"] is not None:
        parts.append(time_left(status))
    if status["waiting_for"]:
        parts.append(f"waiting for {status['waiting_for']}")
    if status["mode"] != "sync":
        parts.append(f"{status['mode']} mode")
    return "  ".join(parts)


def _has_news(status: dict[str, Any]) -> bool:
    """Whether there is more to say than the step. Local mode has no loss until its first period ends."""
    return bool(status["metrics"] or (status["period"] > 1 and status["samples_per_second"]))


class Display:
    """Owns the terminal while a job runs, so that lines and the progress bar do not garble each other.

    A closed pipe or a vanished terminal loses the output, and the job goes on.
    """

    def __init__(self, *, bar: bool = True) -> None:
        """A caller that has no progress to show turns the `bar` off."""
        self._bar: Any = None
        self._next_line = 0.0
        if bar and on_terminal():
            from rich.progress import BarColumn, Progress, TextColumn
            from rich.table import Column

            # The text takes the room that is left; otherwise a long one squeezes the bar out.
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
            column = BarColumn(bar_width=min(BAR_COLUMNS, shutil.get_terminal_size().columns // 6))
            self._bar = Progress(column, text, auto_refresh=False, expand=True)
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()

    def line(self, text: str, *, error: bool = False) -> None:
        with contextlib.suppress(OSError):
            if self._bar:
                self._bar.console.out(plain(text), highlight=False, style="yellow" if error else None)
            else:
                print(plain(text), file=sys.stderr if error else sys.stdout, flush=True)

    def progress(self, status: dict[str, Any]) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                text = one_line(_summary(status))
                self._bar.update(
                    self._task, description=text, total=status["steps"], completed=status["step"]
                )
                self._bar.refresh()
        elif status["state"] == "running" and _has_news(status) and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + LINE_SECONDS
            self.line(_summary(status))

    def close(self) -> None:
        if self._bar:
            bar, self._bar = self._bar, None
            bar.live.transient = True
            with contextlib.suppress(OSError):
                bar.stop()
