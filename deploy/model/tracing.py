"""`ps-model time --trace`: runs a job in a temporary folder until its members have traced a few steps."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pscluster.common import trace
from pscluster.common.errors import InputError, JobFailed
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.model.device_option import gpus_for
from pscluster.deploy.options import ScoringOptions
from pscluster.deploy.stop_signals import ECHO_SECONDS, die_with
from pscluster.worker.tools.measure.timeline import TracedMember, chrome_trace, clock_offsets, read_members
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.output_file import check_spared, replacing

WARM_STEPS = 5
"""So many first steps are not traced, since they compile kernels and record graphs."""
POLL_SECONDS, STRAGGLER_SECONDS, STOP_SECONDS = 0.2, 10.0, 15.0


def write_trace(
    opened: OpenedModel,
    where: ScoringOptions,
    overrides: Sequence[str],
    batch: int | None,
    count: int,
    path: Path,
) -> dict[str, Any]:
    """Runs the job, writes `count` of its steps to `path` as a trace, and returns a summary."""
    check_spared(path, opened, [where.hosts] if where.hosts else [])
    keys = {"cluster.threads": where.threads, "cluster.workers": where.workers, "train.batch": batch}
    texts = [*overrides, *(f"{key}={value}" for key, value in keys.items() if value)]
    texts += [] if where.chosen_device is None else [f"cluster.gpus={gpus_for(where.chosen_device)}"]
    flags = {"--hosts": where.hosts, "--ssh": where.ssh}
    options = [f"--set={text}" for text in texts] + [f"{k}={v}" for k, v in flags.items() if v is not None]
    with replacing(path) as part:
        members = _record(opened.name, opened.spec, options, count)
        part.write_text(json.dumps(chrome_trace(members)))
    return {"trace": str(path), **_summary(members)}


def _steps(spec: JobSpec, count: int) -> range:
    period = spec.sync.steps_per_push
    rounds = WARM_STEPS + count if spec.train.steps is None else -(-spec.train.steps // period)
    first = max(0, min(WARM_STEPS, rounds - count))
    return range(first * period, (first + count) * period)


def _record(job: str, spec: JobSpec, options: Sequence[str], count: int) -> dict[str, TracedMember]:
    """Runs ps-launch with these `options`, and returns what each member has traced.

    The launcher keeps all the job's deadlines.
    """
    steps, names = _steps(spec, count), json.dumps([*spec.cluster.env, trace.VARIABLE])
    with tempfile.TemporaryDirectory(prefix="pscluster-trace-") as scratch, tempfile.TemporaryFile() as said:
        folder = RunFolder(Path(scratch, "run"))
        keys = [f"cluster.env={names}", "cluster.status_port=0"]
        if spec.checkpoint.export:
            keys.append("checkpoint.export=null")  # An export might replace the user's snapshots.
        command = [sys.executable, "-P", "-m", "pscluster.deploy.cli.launch", *options]
        launcher = subprocess.Popen(
            [*command, *(f"--set={key}" for key in keys), "--out", str(folder.path), "--", job],
            env={**os.environ, trace.VARIABLE: f"{steps.start}-{steps[-1]}"},
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=functools.partial(die_with, os.getpid(), "ps-launch"),
        )
        try:
            _follow(launcher, folder)
            status = launcher.poll()
        finally:
            _stop(launcher)
        members = {name: member for name, member in read_members(folder.logs).items() if member.spans}
        if status or not members:
            said.seek(0)
            lines = said.read().decode(errors="replace").strip().splitlines()
            kept = "\n".join(line for line in lines[-60:] if str(folder.path) not in line)
            if status == 2:
                raise InputError(kept.partition(": ")[2])
            raise JobFailed(f"the job ended before step {steps.start} was traced:\n{kept}")
    return members


def _follow(launcher: "subprocess.Popen[bytes]", folder: RunFolder) -> None:
    first_done: float | None = None
    while launcher.poll() is None:
        time.sleep(POLL_SECONDS)
        done = [member.complete for member in read_members(folder.logs).values()]
        if first_done and (all(done) or time.monotonic() > first_done + STRAGGLER_SECONDS):
            return
        first_done = first_done or (time.monotonic() if any(done) else None)


def _stop(launcher: "subprocess.Popen[bytes]") -> None:
    """Sends Ctrl-C twice, so that the job ends without saving a checkpoint."""
    for seconds in (2 * ECHO_SECONDS, STOP_SECONDS):
        launcher.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(seconds)
    launcher.kill()
    launcher.wait()


def _summary(members: dict[str, TracedMember]) -> dict[str, Any]:
    def total(member: TracedMember, *names: str) -> float:
        return 1e3 * sum(span.end - span.start for span in member.spans if span.name.startswith(names))

    offsets, steps = clock_offsets(members), {span.step for own in members.values() for span in own.spans}
    return {
        "first_step": min(steps),
        "last_step": max(steps),
        "members": [
            {
                "name": name,
                "host": member.host,
                "busy_ms": total(member, "compute" if name.startswith("worker") else "take"),
                "wait_ms": total(member, "wait") if name.startswith("worker") else None,
                "clock_error_ms": 1e3 * offsets[member.host][1] if member.host in offsets else None,
                "complete": member.complete,
            }
            for name, member in members.items()
        ],
    }


def describe(summary: dict[str, Any]) -> str:
    lines = [f"Steps {summary['first_step']} to {summary['last_step']}:"]
    for member in summary["members"]:
        text = f"  {member['name']} on {member['host']} worked for {member['busy_ms']:.3f} ms"
        if member["wait_ms"] is not None:
            text += f" and waited for {member['wait_ms']:.3f} ms"
        if member["clock_error_ms"] is None:
            text += "; its clock could not be set against the others"
        elif member["clock_error_ms"]:
            text += f"; its clock is set to within {member['clock_error_ms']:.3f} ms"
        if not member["complete"]:
            text += "; some of its spans are missing"
        lines.append(text)
    if len(summary["members"]) == 1:
        lines.append("The job has one worker and no server. To trace an exchange, add --workers 2.")
    return "\n".join([*lines, f"wrote {summary['trace']}; open it in Perfetto or chrome://tracing"])
