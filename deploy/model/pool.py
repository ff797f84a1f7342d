"""Spreads batches over scoring processes, here or over ssh, and gives their answers back in order.

The samples and the weights go through each process's pipes, so a host needs no file and opens no port.
"""

import contextlib
import dataclasses
import heapq
import itertools
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pscluster.common.errors import JobFailed
from pscluster.common.model.tensors import Floats
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts import preflight, remote
from pscluster.deploy.hosts.connection import Connection
from pscluster.deploy.hosts.hostsfile import read_hosts
from pscluster.deploy.model import scorer_messages as frames
from pscluster.deploy.model.device_option import gpus_for
from pscluster.deploy.model.scorer_messages import Packed
from pscluster.deploy.placement import devices, multi_host
from pscluster.deploy.placement.one_host import Slot, thread_budget, worker_devices
from pscluster.worker.tools.predict.scorer import BatchResult, Data, Task
from pscluster.worker.tools.terminal import Tell

IN_FLIGHT = 2
"""Batches that one process has at a time: one to compute, and one on its way."""
WAITING_BYTES = 256 << 20
"""Of answers that wait for an earlier one."""
PIECE_VALUES = 1 << 20
MAX_BANNER_BYTES = 1 << 20
EXIT_SECONDS = 2.0


class Post(NamedTuple):
    """Where a scoring process runs."""

    slot: Slot
    route: remote.HostRoute = remote.HERE
    python: str = sys.executable


def cluster_for(
    cluster: ClusterSpec, device: str | None, threads: int | None, workers: int | None
) -> ClusterSpec:
    """The job's section, with the options in place of its counts."""
    gpus = gpus_for(device) if device is not None else cluster.gpus
    counts = {"workers": workers, "cpu_workers": 0, "servers": None, "replicas": None}
    return cluster.model_copy(update={**counts, "gpus": gpus, "threads": threads or cluster.threads})


def posts_here(cluster: ClusterSpec, tell: Tell) -> list[Post]:
    notices: list[str] = []
    found = devices.look(gpus=cluster.gpus != "none")
    names = worker_devices(cluster, found, notices)
    for notice in notices:
        tell(notice.replace("training", "running"))
    threads = thread_budget(cluster, found.cores, names, 0)
    return [Post(Slot("worker", f"worker-{i}", found.host, name, threads)) for i, name in enumerate(names)]


def posts_on(hosts: Path, ssh: str | None, cluster: ClusterSpec, tell: Tell) -> list[Post]:
    """The workers that a job would have on those hosts. Raises InputError if any host is of no use."""
    entries = [dataclasses.replace(e, servers=None) for e in read_hosts(hosts) if e.workers != 0]
    notices: list[str] = []
    surveys = {survey.entry.label: survey for survey in preflight.look_at(entries, hosts, ssh, tell)}
    sites = [
        multi_host.Site(s.entry, replace(s.facts.devices, host=k)) for k, s in surveys.items() if s.facts
    ]
    for site in sites:
        surveys[site.entry.label].problems += filter(None, [multi_host.gpu_problem(cluster, site)])
    preflight.report(list(surveys.values()))
    deployment = multi_host.across_hosts(cluster, sites, str(hosts), ["workers"])
    variables = remote.exports(cluster.env, notices)
    for notice in deployment.notices + notices:
        tell(notice.replace("training", "running"))
    return [
        Post(
            slot, remote.route_to(survey.entry, ssh, variables, cluster.recovery_timeout), survey.facts.python
        )
        for slot in deployment.of("worker")
        if (survey := surveys[slot.entry]).facts
    ]


News = tuple["_Process", frames.Report]


class _Process:
    """It has a thread for each pipe, so that no method waits for the network."""

    def __init__(
        self, post: Post, first: Iterator[frames.Order], cluster: ClusterSpec, news: "queue.SimpleQueue[News]"
    ) -> None:
        self.name = f"{post.slot.name} on {post.slot.host}"
        self.ready, self.holds, self.since = False, set[int](), time.monotonic()
        self.orders: queue.SimpleQueue[frames.Order | None] = queue.SimpleQueue()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection = Connection(post.route, self._errors)
        opening = post.route.opening(
            f"exec {remote.quote(post.python)} -P -m pscluster.deploy.model.scorer_process"
        )
        threading.Thread(target=self._listen, args=(opening, first, cluster, news), daemon=True).start()

    def _speak(
        self, process: "subprocess.Popen[bytes]", opening: bytes, first: Iterator[frames.Order]
    ) -> None:
        def next_order() -> frames.Order | None:
            try:
                return self.orders.get(timeout=frames.BEAT_SECONDS)
            except queue.Empty:
                return frames.Beat()

        assert process.stdin
        with contextlib.suppress(OSError), process.stdin as pipe:
            frames.write_all(pipe.fileno(), opening)
            for order in itertools.chain(first, iter(next_order, None)):
                frames.write_frame(pipe.fileno(), order)

    def _listen(
        self,
        opening: bytes,
        first: Iterator[frames.Order],
        cluster: ClusterSpec,
        news: "queue.SimpleQueue[News]",
    ) -> None:
        with self._errors, contextlib.ExitStack() as stack:
            try:
                process = self._connection.open(cluster.start_timeout)
                assert process.stdout
                pipe = stack.enter_context(process.stdout)
                threading.Thread(target=self._speak, args=(process, opening, first), daemon=True).start()
                banner = bytearray()
                while not banner.endswith(frames.GREETING) and len(banner) < MAX_BANNER_BYTES:
                    banner += frames.read_exactly(pipe.fileno(), 1, cluster.start_timeout)
                patience = cluster.start_timeout
                while True:
                    news.put((self, report := frames.read_frame(pipe.fileno(), frames.Report, patience)))
                    patience = cluster.stall_timeout if isinstance(report, frames.Ready) else patience
            except (OSError, ValueError) as error:
                news.put((self, frames.Failed(str(error))))
            except EOFError:
                news.put((self, frames.Failed(self._last_words())))

    def _last_words(self) -> str:
        descriptor, status = self._errors.fileno(), self._connection.close(EXIT_SECONDS) or 0
        tail = os.pread(descriptor, 300, max(0, os.fstat(descriptor).st_size - 300)).decode(errors="replace")
        how = f"it ended with {f'signal {-status}' if status < 0 else f'exit status {status}'}"
        return "; ".join([how, *tail.strip().splitlines()[-1:]])

    def end(self, seconds: float) -> None:
        self.orders.put(None)
        self._connection.close(seconds)


class ScorerPool:
    """What a lost process held is done by the others. When the last one is lost, it raises JobFailed."""

    def __init__(
        self, posts: Sequence[Post], task: Task, weights: Floats, cluster: ClusterSpec, tell: Tell
    ) -> None:
        self._posts, self._task, self._weights, self._cluster, self._tell = (
            posts,
            task,
            weights,
            cluster,
            tell,
        )
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._living: list[_Process] = []
        self._redo: list[int] = []
        self._waiting: dict[int, BatchResult] = {}
        self._answer_bytes = 1

    def answers(self, data: Data, count: int) -> Generator[BatchResult, None, None]:
        """No process is left when it ends or is closed."""
        setup, fresh = frames.Setup.of(self._task), iter(self._task.batches(count))
        try:
            for post in self._posts:
                self._living.append(_Process(post, self._opening(setup, post), self._cluster, self._news))
            for due in self._task.batches(count):
                while due not in self._waiting:
                    self._deal(fresh, data, count)
                    self._hear()
                yield self._waiting.pop(due)
        finally:
            for process in self._living:
                process.orders.put(None)
            deadline = time.monotonic() + EXIT_SECONDS
            for process in self._living:
                process.end(max(0.0, deadline - time.monotonic()))

    def _opening(self, setup: frames.Setup, post: Post) -> Iterator[frames.Order]:
        patience = None if post.route.via == "local" else self._cluster.recovery_timeout
        yield replace(setup, device=post.slot.device, threads=post.slot.threads, patience=patience)
        for start in range(0, len(self._weights), PIECE_VALUES):
            stop = start + PIECE_VALUES
            yield frames.Weights(start, Packed.of(self._weights[start:stop]), stop >= len(self._weights))

    def _deal(self, fresh: Iterator[int], data: Data, count: int) -> None:
        for depth, process in itertools.product(range(IN_FLIGHT), self._living):
            if process.ready and len(process.holds) <= depth:
                room = len(self._waiting) * self._answer_bytes < WAITING_BYTES
                first = heapq.heappop(self._redo) if self._redo else next(fresh, None) if room else None
                if first is None:
                    return
                rows, forms = self._task.rows(first, count, data), self._task.forms
                arrays = {name: np.empty((len(rows), *f.stored), f.dtype) for name, f in forms.items()}  # type: ignore[var-annotated]
                data.read(rows, arrays)
                process.since = process.since if process.holds else time.monotonic()
                process.holds.add(first)
                process.orders.put(frames.Batch(first, {k: Packed.of(array) for k, array in arrays.items()}))

    def _hear(self) -> None:
        with contextlib.suppress(queue.Empty):
            process, report = self._news.get(timeout=frames.BEAT_SECONDS)
            match report if process in self._living else None:
                case frames.Ready():
                    process.ready = True
                case frames.Done(first, outputs, totals):
                    process.holds.remove(first)
                    process.since = time.monotonic()
                    self._waiting[first] = BatchResult(
                        {k: packed.array for k, packed in outputs.items()}, totals
                    )
                    self._answer_bytes = 1024 + sum(len(packed.data) for packed in outputs.values())
                case frames.Failed(why):
                    self._lose(process, why)
        limit = self._cluster.step_timeout
        for process in list(self._living) if self._news.empty() else ():
            if (process.holds or not process.ready) and time.monotonic() - process.since > limit:
                self._lose(process, f"it has finished nothing for {limit:g} s (cluster.step_timeout)")

    def _lose(self, process: _Process, why: str) -> None:
        self._living.remove(process)
        process.end(0)
        for first in process.holds:
            heapq.heappush(self._redo, first)
        if not self._living:
            raise JobFailed(f"{process.name} failed, and no worker is left: {why}")
        self._tell(f"{process.name} is lost, and the others do its part: {why}")
