"""The job's status as plain data: what `GET /status` returns. It never holds a secret."""

import os
import time
from typing import Any

from msgspec.structs import astuple

from pscluster import __version__
from pscluster.common.model.tensors import Sync
from pscluster.common.node import NodeConfig
from pscluster.common.protocol.messages import AWAITING_DOWNLOAD, DOWNLOADING, Horizon
from pscluster.common.protocol.modes import MODES
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.run_events import Failure
from pscluster.common.stored.runfolder import json_safe
from pscluster.psserver.coordinator import sizing
from pscluster.psserver.coordinator.auto.ladder import in_words
from pscluster.psserver.coordinator.machine import Coordinator
from pscluster.psserver.coordinator.roster import RosterEntry
from pscluster.psserver.monitor.advice import Terms
from pscluster.psserver.monitor.bottleneck import limit
from pscluster.psserver.monitor.history import History
from pscluster.psserver.monitor.pace import Pace
from pscluster.psserver.monitor.pacing import Pacing

Status = dict[str, Any]
SHOWN_EVENTS = 50
LONG_ROUND = 1.3
"""Overlapped rounds that take so many periods are worth a mention."""


def job_state(machine: Coordinator) -> str:
    if machine.ended:
        return machine.ended.outcome
    if machine.stopping:
        return "stopping"
    if machine.views.active and not machine.views.obstacle:
        return "running"
    return "recovering" if machine.views.has_run else "starting"


def _member(machine: Coordinator, entry: RosterEntry, now: float) -> Status:
    member = entry.member
    if machine.ended and entry.connected:
        state = "stopped"
    elif entry.ready is None and entry.connected:
        state = entry.beat.state if entry.beat.state in (DOWNLOADING, AWAITING_DOWNLOAD) else "starting"
    elif machine.roster.absence(member.id, now):
        state = "left" if entry.leaving else "lost"
    elif entry.leaving:
        state = "leaving"
    elif machine.view and not machine.view.seat(member.id):
        state = "spare"
    else:
        state = entry.beat.activity
    return {
        "id": member.name,
        "incarnation": member.id,
        "host": member.host,
        "pid": member.pid,
        "state": state,
    }


def _tables(machine: Coordinator) -> list[Status]:
    """Describes each table. `bytes` counts every copy, with its index and the optimiser's state."""
    if machine.model is None:
        return []
    reports = [entry.beat.tables for entry in machine.roster.seated(machine.view) if entry.beat.tables]
    return [
        {
            "name": table.name,
            "dim": table.dim,
            "optimizer": table.rule,
            "rows": sum(rows for report in reports for rows, _ in report[index : index + 1]),
            "bytes": sum(size for report in reports for _, size in report[index : index + 1]),
        }
        for index, table in enumerate(machine.model.tables)
    ]


def _sync_in_words(sync: Sync, history: History, round_steps: int | None) -> str:
    """Says how the job exchanges; and under `auto`, since when and why."""
    text = f"The mode is {in_words(sync)}"
    if round_steps and round_steps > LONG_ROUND * sync.stride:
        text += f", but a round takes {round_steps} steps"
    last = history.choices[-1] if sync.auto and history.choices else {}
    if (last.get("codec"), last.get("period")) != (sync.codec, sync.stride):  # Its view is not active yet.
        return f"{text}."
    return f"{text}. Auto chose the mode at step {last['step']}: {last['reason']}."


def shown_step(machine: Coordinator) -> int:
    """Returns the steps done. The machine knows only of whole periods, and not of a checkpoint to come."""
    view, step = machine.view, machine.step
    if not (machine.views.has_run or machine.ended):
        return max(step, machine.saving.saved)
    if view and job_state(machine) == "running" and MODES[view.sync.mode].has_periods:
        slowest = min((machine.roster.entries[seat.member.id].beat.step for seat in view.workers), default=0)
        return max(step, min(slowest, step + view.sync.period - 1))
    return step


def shown_end(machine: Coordinator, step: int) -> Horizon:
    """Returns the step at which the training is expected to end. A script knows that best, until it has."""
    view, is_over = machine.view, job_state(machine) == "finished"
    chief = machine.roster.entries.get(view.workers[0].member.id) if view and view.workers else None
    if not (view and chief and (own := chief.beat.horizon)) or view.final or is_over:
        return Horizon(machine.planned_steps, False)
    return Horizon(None, False) if own.step is None else Horizon(max(own.step, step), own.is_of_loop)


def _members(machine: Coordinator, pacing: Pacing, now: float) -> tuple[list[Status], list[Status]]:
    """Returns the rows of the workers and of the servers. An ended job's figures are of its whole run."""
    view, whole = machine.view, bool(machine.ended)
    shares = {seat.member.id: seat.share for seat in view.workers} if view else {}
    seated = view.members if view else {}
    entries = [
        e for i, e in machine.roster.entries.items() if (e.connected and not e.dismissed) or i in seated
    ]
    workers, servers = [], []
    for entry in sorted(entries, key=lambda e: (len(e.member.name), e.member.name)):
        row, beat, member = _member(machine, entry, now), entry.beat, entry.member
        is_gone = row["state"] in ("lost", "left") and not whole
        pace = Pace() if is_gone else pacing.pace(member.id, now, whole=whole)
        if member.role == "worker":
            share = shares.get(member.id, 0)
            row |= {"device": member.device, "step": beat.step, "share": share}
            row |= {"sums_on_gpu": view is not None and member.id in view.pooled}
            row |= {"samples_per_second": round(pace.samples_per_second if share else 0, 3)}
            row |= {"step_seconds": pace.step, "compute_seconds": pace.compute, "wait_seconds": pace.wait}
            clock = None if is_gone else pacing.clock(member.id, now, whole=whole)
            workers.append(row | {"queued_seconds": pace.queued, "clock": clock})
        else:
            row |= {"endpoint": member.endpoint, "step": beat.step, "bytes_held": beat.bytes_held}
            row |= {"bytes_received": beat.bytes_received, "bytes_sent": beat.bytes_sent}
            servers.append(
                row | {"load": round(pace.load, 3), "bytes_per_second": round(pace.bytes_per_second)}
            )
    return workers, servers


def describe(
    spec: JobSpec,
    config: NodeConfig,
    machine: Coordinator,
    history: History,
    refused: int,
    failure: Failure | None,
) -> Status:
    """`failure` is what has ended the job, if more is known of that than the machine knows."""
    now, view, pacing = time.monotonic(), machine.view, history.pacing
    workers, servers = _members(machine, pacing, now)
    model, step, state = machine.model, shown_step(machine), job_state(machine)
    steps, is_of_loop = astuple(shown_end(machine, step))
    goes_on = state == "running" and machine.step < machine.steps
    waiting_for = None if goes_on and pacing.is_on_time(now) else machine.waiting_for()
    sync = view.in_force if view else machine.model.sync if machine.model else Sync()
    left = pacing.forecast.seconds_for(steps - step, now) if steps and goes_on else None
    tuner, overlaps = machine.views.proposer.tuner, MODES[sync.mode].overlaps
    cause = None
    if state in ("running", "finished", "interrupted"):
        terms = Terms(spec, sync, tuner.advice, streams=bool(model and model.samples is None))
        cause = limit(workers, servers, terms, ended=bool(machine.ended))
    speed = (machine.ended and pacing.whole_speed) or sum(own["samples_per_second"] for own in workers)
    reason, traceback = failure or (machine.ended and machine.ended.reason, None)
    link, round_steps = tuner.link, tuner.round_steps if overlaps else None
    status = {
        "name": spec.name,
        "job_id": config.job_id,
        "version": __version__,
        "state": state,
        "reason": reason or None,
        "traceback": traceback,
        "step": step,
        "steps": steps,
        "may_go_on": is_of_loop,
        "view": view.number if view else 0,
        "chief": view.workers[0].member.name if view and view.workers else None,
        "replicas": min(map(len, view.placement)) if view else 0,
        "mode": "local" if overlaps else sync.mode,
        "overlap": overlaps,
        "period": sync.stride if overlaps else sync.period,
        "codec": sync.codec,
        "round_steps": round_steps,
        "auto": sync.auto,
        "sync": _sync_in_words(sync, history, round_steps) if model else None,
        "link": link and {"bits_per_second": round(8 * link.rate), "round_trip_seconds": link.round_trip},
        "update": "workers" if (view and view.solo) or (model and model.updates_on_workers) else "servers",
        "planned_servers": machine.views.planned_servers,
        "chunk_bytes": 4 * view.chunk_values if view else None,
        "sizing": sizing.in_words(model, view) if model and view else None,
        "checkpoint_step": machine.saving.saved or None,
        "waiting_for": waiting_for,
        "limit": cause or (waiting_for and f"The job is waiting for {waiting_for}."),
        "seconds": round(history.seconds, 3),
        "seconds_left": left and round(left, 1),
        "samples_per_second": round(speed, 3),
        "metrics": history.metrics,
        "percentages": history.percentages,
        "refused": refused + history.refused,
        "recovery_timeout": machine.settings.cluster.recovery_timeout,
        "coordinator": {"id": config.name, "host": config.host, "pid": os.getpid()},
        "workers": workers,
        "servers": servers,
        "tables": _tables(machine),
        "events": list(history.events)[-SHOWN_EVENTS:],
    }
    return dict(json_safe(status))
