"""The job's status as plain data: what `GET /status` returns. It never holds a secret."""

import os
import time
from typing import Any

from pscluster import __version__
from pscluster.common.model.tensors import Sync
from pscluster.common.node import NodeConfig
from pscluster.common.protocol.messages import AWAITING_DOWNLOAD, DOWNLOADING
from pscluster.common.protocol.modes import MODES
from pscluster.common.stored.runfolder import json_safe
from pscluster.psserver.coordinator import sizing
from pscluster.psserver.coordinator.auto.ladder import in_words
from pscluster.psserver.coordinator.machine import Coordinator
from pscluster.psserver.coordinator.roster import RosterEntry
from pscluster.psserver.monitor.bottleneck import Terms, limit
from pscluster.psserver.monitor.history import History, Pace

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
        state = entry.beat.state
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


def describe(name: str, config: NodeConfig, machine: Coordinator, history: History, refused: int) -> Status:
    now, view = time.monotonic(), machine.view
    shares = {seat.member.id: seat.share for seat in view.workers} if view else {}
    seated = view.members if view else {}
    entries = [
        e for i, e in machine.roster.entries.items() if (e.connected and not e.dismissed) or i in seated
    ]
    workers, servers = [], []
    for entry in sorted(entries, key=lambda e: (len(e.member.name), e.member.name)):
        row, beat = _member(machine, entry, now), entry.beat
        pace = (
            Pace()
            if row["state"] in ("lost", "left")
            else history.pace(entry.member.id, stale=bool(machine.ended))
        )
        if entry.member.role == "worker":
            share = shares.get(entry.member.id, 0)
            row |= {"device": entry.member.device, "step": beat.step, "share": share}
            row |= {"sums_on_gpu": view is not None and entry.member.id in view.pooled}
            row |= {"samples_per_second": round(pace.samples_per_second if share else 0, 1)}
            row |= {"compute_seconds": pace.compute, "wait_seconds": pace.wait}
            workers.append(row | {"queued_seconds": pace.queued})
        else:
            row |= {"endpoint": entry.member.endpoint, "step": beat.step, "bytes_held": beat.bytes_held}
            row |= {"bytes_received": beat.bytes_received, "bytes_sent": beat.bytes_sent}
            servers.append(
                row | {"load": round(pace.load, 3), "bytes_per_second": round(pace.bytes_per_second)}
            )
    model, steps = machine.model, machine.planned_steps
    step_seconds = max((w["compute_seconds"] + w["wait_seconds"] for w in workers if w["share"]), default=0)
    state, waiting_for = job_state(machine), machine.waiting_for()
    stepping = bool(step_seconds) and state in ("running", "finished")
    sync = view.in_force if view else machine.model.sync if machine.model else Sync()
    groups = len({seat.group for seat in view.workers}) if view else 0
    by_clock = history.progress.step_seconds or step_seconds / sync.period / max(groups, 1)
    left = round((steps - machine.step) * by_clock, 1) if steps and by_clock and state == "running" else None
    tuner, overlaps = machine.views.proposer.tuner, MODES[sync.mode].overlaps
    terms = Terms(sync, machine.settings.script, tuner.advice)
    cause = limit(workers, servers, history.progress.between_steps, terms, ended=bool(machine.ended))
    link, round_steps = tuner.link, tuner.round_steps if overlaps else None
    status = {
        "name": name,
        "job_id": config.job_id,
        "version": __version__,
        "state": state,
        "reason": (machine.ended.reason or None) if machine.ended else None,
        "step": machine.step,
        "steps": steps,
        "view": view.number if view else 0,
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
        "limit": cause if stepping else f"The job is waiting for {waiting_for}." if waiting_for else None,
        "seconds": round(time.time() - history.started, 3),
        "seconds_left": left,
        "samples_per_second": round(sum(worker["samples_per_second"] for worker in workers), 1),
        "metrics": history.metrics,
        "refused": refused + history.refused,
        "recovery_timeout": machine.settings.cluster.recovery_timeout,
        "coordinator": {"id": config.name, "host": config.host, "pid": os.getpid()},
        "workers": workers,
        "servers": servers,
        "tables": _tables(machine),
        "events": list(history.events)[-SHOWN_EVENTS:],
    }
    return dict(json_safe(status))
