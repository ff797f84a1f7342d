"""`ps-status`"""

import contextlib
import json
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from pscluster.common.errors import EXIT_STATUS, InputError
from pscluster.deploy.cli import VERSION, run
from pscluster.deploy.status.client import Status
from pscluster.deploy.status.follow import WatchedJob
from pscluster.deploy.status.progress import LINE_SECONDS, on_terminal
from pscluster.deploy.status.render import render
from pscluster.deploy.status.report import report_runs
from pscluster.worker.tools.terminal import one_line, tell


def _watch_on_terminal(news: Iterator[Status | str]) -> Status:
    """Redraws in place, and leaves the last table behind in full."""
    from rich.live import Live
    from rich.text import Text

    status: Status = {}
    try:
        with Live(auto_refresh=False, transient=True) as live:
            for item in news:
                status = status if isinstance(item, str) else item
                screen = Text()
                if isinstance(item, str):
                    screen.append("\n".join(textwrap.wrap(one_line(item), live.console.width)), "yellow")
                    screen.append("\n")
                screen.append("\n".join(render(status)) if status else "")
                screen.no_wrap, screen.overflow = True, "ellipsis"
                live.update(screen, refresh=True)
    finally:
        if status:
            print("\n".join(render(status)))
    return status


def _watch_in_lines(news: Iterator[Status | str], as_json: bool) -> Status:
    status: Status = {}
    due, silent = 0.0, False
    for item in news:
        if isinstance(item, str):
            if not silent:
                print(f"ps-status: {one_line(item)}; still trying", file=sys.stderr, flush=True)
        else:
            if as_json:
                print(json.dumps(item), flush=True)
            elif silent or item["state"] != status.get("state") or time.monotonic() >= due:
                print("\n".join(render(item)), end="\n\n", flush=True)
                due = time.monotonic() + LINE_SECONDS
            status = item
        silent = isinstance(item, str)
    return status


def command(
    targets: Annotated[
        list[str], typer.Argument(metavar="URL|DIR...", help="A job's status URL, or its folder.")
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, one object a line.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until the job ends.")] = False,
    report: Annotated[
        bool, typer.Option("--report", help="Write DIR/report.html; for several folders, comparison.html.")
    ] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Where --report writes instead.")] = None,
    version: Annotated[bool, VERSION] = False,
) -> None:
    """Show a job's status, or write a page with the curves of one run or several.

    Exit status: 0 shown, 1 the coordinator does not answer, 2 bad input.
    With --watch it is the job's: 0 finished, 1 failed, 130 interrupted.
    """
    if report and (watch or as_json):
        raise InputError(f"--report writes a page once, so drop {'--watch' if watch else '--json'}")
    if not report and (out or len(targets) > 1):
        raise InputError(f"{'--out' if out else 'more than one run'} needs --report")
    with contextlib.suppress(BrokenPipeError):
        if report:
            return print(one_line(f"the report is {report_runs(targets, out, tell).absolute()}"))
        job = WatchedJob(targets[0])
        if not watch:
            status = job.now()
            return print(json.dumps(status, indent=2) if as_json else "\n".join(render(status)))
        news = job.follow()
        last = _watch_on_terminal(news) if on_terminal() and not as_json else _watch_in_lines(news, as_json)
        raise typer.Exit(EXIT_STATUS.get(last["state"], 1))


def main() -> None:
    run(command)


if __name__ == "__main__":
    main()
