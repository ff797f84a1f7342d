"""Spreads batches over scoring processes, here or over ssh, and gives their answers back in order.

The samples and the weights go through each process's pipes, so a host needs no file and opens no port.
"""

import contextlib
import dataclasses
import heapq
import itertools
import queue
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pscluster.common.errors import JobFailed
from pscluster.common.model.tensors import Floats
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts import preflight, routes
from pscluster.deploy.hosts.hostsfile import read_hosts
from pscluster.deploy.hosts.remote_process import ProcessEnd, RemoteProcess, end_all
from pscluster.deploy.model import scorer_messages as messages
from pscluster.deploy.model.device_option import gpus_for
from pscluster.deploy.model.scorer_messages import Packed
from pscluster.deploy.options import ScoringOptions
from pscluster.deploy.placement import devices, multi_host
from pscluster.deploy.placement.one_host import Slot, thread_budget, worker_devices
from pscluster.worker.tools.predict.scorer import BatchResult, Data, Task
from pscluster.worker.tools.terminal import Tell

IN_FLIGHT = 2
"""A process has so many batches at a time: one to compute, and one on its way."""
WAITING_BYTES = 256 << 20
"""No new batch is dealt while the answers that wait for an earlier one take so many bytes."""
PIECE_VALUES = 1 << 20


class ScorerSlot(NamedTuple):
    """Where a scoring process runs."""

    slot: Slot
    route: routes.HostRoute = routes.HERE
    python: str = sys.executable


def scorer_slots(cluster: ClusterSpec, where: ScoringOptions, tell: Tell) -> list[ScorerSlot]:
    """Returns the workers that a job would have, with the options in place of its counts.

    Raises InputError if any host is of no use.
    """
    gpus = cluster.gpus if where.chosen_device is None else gpus_for(where.chosen_device)
    counts = {"workers": where.workers, "cpu_workers": 0, "servers": None, "replicas": None}
    cluster = cluster.model_copy(update={**counts, "gpus": gpus, "threads": where.threads or cluster.threads})
    notices: list[str] = []
    if where.hosts:
        slots = _slots_on(where.hosts, where.ssh, cluster, notices, tell)
    else:
        found = devices.look(gpus=gpus != "none")
        names = worker_devices(cluster, found, notices)
        threads = thread_budget(cluster, found.cores, names, 0)
        slots = [
            ScorerSlot(Slot("worker", f"worker-{i}", found.host, d, threads)) for i, d in enumerate(names)
        ]
    for notice in notices:
        tell(notice.replace("training", "running"))
    return slots


def _slots_on(
    hosts: Path, ssh: str | None, cluster: ClusterSpec, notices: list[str], tell: Tell
) -> list[ScorerSlot]:
    entries = [dataclasses.replace(e, servers=None) for e in read_hosts(hosts) if e.workers != 0]
    surveys = {survey.entry.label: survey for survey in preflight.look_at(entries, hosts, ssh, tell)}
    sites = [
        multi_host.Site(s.entry, replace(s.facts.devices, host=k)) for k, s in surveys.items() if s.facts
    ]
    for site in sites:
        surveys[site.entry.label].add_problem(multi_host.gpu_problem(cluster, site))
    preflight.report(list(surveys.values()))
    deployment = multi_host.across_hosts(cluster, sites, str(hosts), ["workers"])
    notices += deployment.notices
    variables = routes.exports(cluster.env, notices)
    return [
        ScorerSlot(
            slot, routes.route_to(survey.entry, ssh, variables, cluster.recovery_timeout), survey.facts.python
        )
        for slot in deployment.of("worker")
        if (survey := surveys[slot.entry]).facts
    ]


class _PooledScorer:
    """One scoring process as the pool sees it. It owns the process, and knows which batches that has."""

    def __init__(self, place: ScorerSlot, cluster: ClusterSpec, inbox: "queue.SimpleQueue[_News]") -> None:
        self.name = f"{place.slot.name} on {place.slot.host}"
        self.ready = False
        self.batches: set[int] = set()
        """The first sample of each batch that was sent and is not answered yet."""
        self._progress_at = time.monotonic()
        self._last_line = ""
        self._stall_seconds, self._inbox = cluster.stall_timeout, inbox
        self.process = RemoteProcess(
            place.route,
            messages.Report,
            self._deliver,
            login_seconds=cluster.start_timeout,
            patience=cluster.start_timeout,
            heartbeat=messages.ScorerBeat(),
            heartbeat_seconds=messages.BEAT_SECONDS,
        )

    def give(self, batch: messages.Batch) -> None:
        if not self.batches:
            self._progress_at = time.monotonic()
        self.batches.add(batch.first)
        self.process.send(batch)

    def note(self, report: messages.Report) -> None:
        if isinstance(report, messages.ScorerReady):
            self.ready = True
        elif isinstance(report, messages.Done):
            self.batches.remove(report.first)
            self._progress_at = time.monotonic()

    def is_stuck(self, seconds: float) -> bool:
        """Returns whether it has had work for so long and finished none."""
        return bool(self.batches or not self.ready) and time.monotonic() - self._progress_at > seconds

    def _deliver(self, news: messages.Report | str | ProcessEnd) -> None:
        """Runs in the process's thread. It queues reports for the pool, and words the end as a failure."""
        if isinstance(news, str):
            self._last_line = news.strip()[-300:] or self._last_line
        elif isinstance(news, ProcessEnd):
            status = news.status or 0
            how = f"it ended with signal {-status}" if status < 0 else f"it ended with exit status {status}"
            why = str(news.error) if news.error else "; ".join(filter(None, [how, self._last_line]))
            self._inbox.put((self, messages.Failed(why)))
        else:
            if isinstance(news, messages.ScorerReady):
                self.process.set_patience(self._stall_seconds)
            self._inbox.put((self, news))


_News = tuple[_PooledScorer, messages.Report]


class ScorerPool:
    """Owns the scoring processes of one `ps-model` command, and deals the batches out to them.

    The others redo the batches of a process that is lost. When the last one is lost, it raises JobFailed.
    """

    def __init__(
        self, places: Sequence[ScorerSlot], task: Task, weights: Floats, cluster: ClusterSpec, tell: Tell
    ) -> None:
        self._places, self._task, self._weights = places, task, weights
        self._cluster, self._tell = cluster, tell
        self._inbox: queue.SimpleQueue[_News] = queue.SimpleQueue()
        self._living: list[_PooledScorer] = []
        self._redo: list[int] = []
        """A heap of the batches that lost processes had."""
        self._waiting: dict[int, BatchResult] = {}
        """The answers that have come before an earlier batch's."""
        self._answer_bytes = 1

    def answers(self, data: Data, count: int) -> Generator[BatchResult, None, None]:
        """Yields each batch's result in order. No process is left when it ends or is closed."""
        setup, fresh = messages.Setup.of(self._task), iter(self._task.batches(count))
        try:
            for place in self._places:
                self._living.append(scorer := _PooledScorer(place, self._cluster, self._inbox))
                script = f"exec {routes.quote(place.python)} -P -m pscluster.deploy.model.scorer_process"
                scorer.process.start(script, self._opening(setup, place))
            for due in self._task.batches(count):
                while due not in self._waiting:
                    self._deal(fresh, data, count)
                    self._hear()
                yield self._waiting.pop(due)
        finally:
            end_all([scorer.process for scorer in self._living])

    def _opening(self, setup: messages.Setup, place: ScorerSlot) -> Iterator[messages.Order]:
        patience = None if place.route.via == "local" else self._cluster.recovery_timeout
        yield replace(setup, device=place.slot.device, threads=place.slot.threads, patience=patience)
        for start in range(0, len(self._weights), PIECE_VALUES):
            stop = start + PIECE_VALUES
            yield messages.Weights(start, Packed.of(self._weights[start:stop]), stop >= len(self._weights))

    def _deal(self, fresh: Iterator[int], data: Data, count: int) -> None:
        """Gives each ready process its first batch, and then its second. Batches to redo go first."""
        for depth, scorer in itertools.product(range(IN_FLIGHT), self._living):
            if not scorer.ready or len(scorer.batches) > depth:
                continue
            if self._redo:
                first = heapq.heappop(self._redo)
            elif len(self._waiting) * self._answer_bytes >= WAITING_BYTES or (first := next(fresh, -1)) < 0:
                return
            rows, forms = self._task.rows(first, count, data), self._task.forms
            arrays = {name: np.empty((len(rows), *f.stored), f.dtype) for name, f in forms.items()}  # type: ignore[var-annotated]
            data.read(rows, arrays)
            scorer.give(messages.Batch(first, {name: Packed.of(array) for name, array in arrays.items()}))

    def _hear(self) -> None:
        """Takes one report. If no other is waiting, it gives up the processes that are stuck."""
        with contextlib.suppress(queue.Empty):
            scorer, report = self._inbox.get(timeout=messages.BEAT_SECONDS)
            if scorer in self._living:
                scorer.note(report)
                if isinstance(report, messages.Done):
                    outputs = {name: packed.array for name, packed in report.outputs.items()}
                    self._waiting[report.first] = BatchResult(outputs, report.totals)
                    self._answer_bytes = 1024 + sum(array.nbytes for array in outputs.values())
                elif isinstance(report, messages.Failed):
                    self._lose(scorer, report.why)
        if self._inbox.empty():
            limit = self._cluster.step_timeout
            for scorer in [scorer for scorer in self._living if scorer.is_stuck(limit)]:
                self._lose(scorer, f"it has finished nothing for {limit:g} s (cluster.step_timeout)")

    def _lose(self, scorer: _PooledScorer, why: str) -> None:
        self._living.remove(scorer)
        scorer.process.close()
        for first in scorer.batches:
            heapq.heappush(self._redo, first)
        if not self._living:
            raise JobFailed(f"{scorer.name} failed, and no worker is left: {why}")
        self._tell(f"{scorer.name} is lost, and the others do its part: {why}")
