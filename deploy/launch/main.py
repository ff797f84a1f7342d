"""`ps-launch` from end to end: it prepares the job, starts it, monitors it, and says how it ended."""

import contextlib
import os
import shlex
import time
from typing import Any, NamedTuple

from pscluster.common.errors import EXIT_STATUS, InputError, JobFailed
from pscluster.common.stored.run_events import seconds_so_far, told_failure
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.detach import detach
from pscluster.deploy.launch.follower import Follower
from pscluster.deploy.launch.monitor import JobEnding, Monitor
from pscluster.deploy.launch.prepare import LaunchPlan, prepare
from pscluster.deploy.launch.start import started, take_folder
from pscluster.deploy.options import LaunchOptions
from pscluster.deploy.status.client import Status
from pscluster.deploy.status.progress import Display
from pscluster.deploy.status.report import leave_report
from pscluster.worker.tools.terminal import named_figures, plain, tell


class Launched(NamedTuple):
    status: int
    """The exit status."""
    result: dict[str, Any]
    """The run's result, with its folder as `out`. It is empty after a dry run, and after `--detach`."""


def launch(options: LaunchOptions) -> Launched:
    """Raises InputError only while nothing has been started."""
    plan = prepare(options)
    if options.dry_run:
        print(plain("\n".join([*plan.notices, plan.describe()])))
        return Launched(0, {})
    plan, lease = take_folder(plan, options)
    began = time.monotonic()
    try:
        plan.job.install_snapshot(plan.folder)
        if options.detach:
            for notice in plan.notices:
                tell(notice)
            if (status := detach(plan.folder, plan.job.spec.cluster.start_timeout)) is not None:
                return Launched(status, {})
        result, refused, has_begun = _run(plan, options)
        result["out"] = str(plan.folder.path)
        if lease.settle(failed=result["state"] == "failed", refused=refused):
            tell(f"nothing new was saved, so {plan.folder.path} is as it was before this resume")
            if refused:
                return Launched(2, result)
        is_bad_input = refused and result["state"] == "failed" and not has_begun
        return Launched(2 if is_bad_input else EXIT_STATUS[result["state"]], result)
    except InputError:
        lease.undo()
        raise
    except JobFailed as error:
        if not plan.folder.record.exists():  # Otherwise the job may be going on without this launcher.
            conclude(plan.folder, JobEnding(time.monotonic() - began, False, str(error), None), {})
            tell(leave_report(plan.folder))
            lease.settle(failed=True)
        raise
    finally:
        os.close(lease.lock)


def _run(plan: LaunchPlan, options: LaunchOptions) -> tuple[dict[str, Any], bool, bool]:
    """Returns the run's result, whether its input was refused, and whether its training had begun."""
    spec, folder = plan.job.spec, plan.folder
    given = ("--hosts", options.hosts), ("--ssh", options.ssh)
    words = [word for option, value in given if value for word in (option, str(value))]
    with started(plan, words) as (job_id, links, standby):
        display = Display()
        for notice in plan.notices:
            display.line(notice, error=True)
        follower = Follower(folder, job_id, plan.job.hooks(folder), display, show_end=False)
        ending = Monitor(links, follower, spec.cluster, script=bool(spec.script), standby=standby).run()
        result = conclude(folder, ending, follower.status)
        show_result(display, folder, result, words)
        return result, follower.refused or ending.refusal is not None, follower.has_begun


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
    result = {
        "seconds": max(ending.seconds, seconds_so_far(folder)),
        **result,
        "state": state,
        "reason": reason,
    }
    if told := told_failure(folder):
        result["traceback"] = told.traceback
    with contextlib.suppress(OSError):
        figures = result["steps"], result["seconds"], result["metrics"]
        folder.write_result(state, *figures, reason, result.get("choices", ()), result.get("traceback"))
    return result


def show_result(display: Display, folder: RunFolder, result: dict[str, Any], words: list[str]) -> None:
    """Says how the job ended, leaves its report, and says how to resume it with the further `words`."""
    text = f"{result['state']} at step {result['steps']} after {result['seconds']:.1f} s"
    if result["state"] == "finished":
        if finite := {name: value for name, value in result["metrics"].items() if value is not None}:
            text += f": {', '.join(named_figures(finite))}"
        display.line(f"{text}\nthe model is {folder.model}")
        display.line(leave_report(folder))
        return
    display.line(f"{text}: {result['reason']}\nthe logs are in {folder.logs}", error=True)
    display.line(leave_report(folder), error=True)
    if any(folder.checkpoints.glob("step-*")):
        display.line(f"to go on: ps-launch {shlex.join([str(folder.path), '--resume', *words])}", error=True)
