"""`ps-node coordinator`: checks the job, takes a folder, and shows the job's events and progress."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from pscluster.common.errors import EXIT_STATUS, InputError, JobFailed
from pscluster.common.model.tensors import Model
from pscluster.common.node import Charter, NodeConfig
from pscluster.common.registry.entry import Clerk
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.hosts.addresses import check_listening
from pscluster.deploy.node.access import Listening, by_name, identity
from pscluster.deploy.node.claim import FOUNDER_SECONDS, Claim, Claimant, occupy
from pscluster.deploy.node.forked_check import apart
from pscluster.deploy.node.keeper import POLL_SECONDS, Keeper
from pscluster.deploy.placement.one_host import check_counts, check_team
from pscluster.deploy.status.client import EventTail, fetch_status
from pscluster.deploy.supervise import member
from pscluster.worker.compat.hooks import Hooks, for_coordinator, starting_point, weights_notices
from pscluster.worker.compat.open import OpenedJob, open_job
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.engine.train.declare import check_script, declare
from pscluster.worker.tools.terminal import figure, plain

log = logging.getLogger(__name__)

STOP_SECONDS = 15.0
"""For a coordinator that does not say what it is waiting for."""
_LAUNCHER_KEYS = {
    "gpus": "give each `ps-node worker` its --gpu",
    "threads": "give each `ps-node worker` its --threads",
    "env": "set the variables for each ps-node",
}


@dataclass(frozen=True)
class Request:
    job: str
    out: Path | None
    overrides: Sequence[str]
    resume: bool
    dry_run: bool
    workers: int | None
    servers: int | None
    zookeeper: str | None
    job_name: str | None
    secret_file: Path | None
    name: str | None
    host: str | None
    listening: Listening
    weights: Sequence[str] = ()
    snapshot: Path | None = None


def coordinate(request: Request, leave_status: int) -> int:
    """Returns the exit status. Raises InputError or JobFailed only while nothing has been started."""
    overrides, snapshot = starting_point(request.overrides, request.weights, request.snapshot, request.resume)
    job = _load(request, overrides)
    spec, cluster = job.spec, job.spec.cluster
    access = by_name(request.zookeeper or cluster.zookeeper, request.job_name, request.secret_file)
    ticket, (name, host) = access.ticket, identity("coordinator", request.name, request.host)
    listening = replace(request.listening, address=request.listening.address or cluster.address).checked(None)
    workers, servers = _counts(job)
    data, model, fresh = apart(lambda: _declare(job), tuple[str, Model | None, list[str]])
    escorted = data and (snapshot or spec.train.display or spec.checkpoint.export)
    graph = declare(spec, msgspec.json.decode(data, type=DataInfo)).graph if escorted else None
    if snapshot:
        snapshot.check(spec, graph, model)
    for notice in (*job.notices, *fresh * (not request.resume)):
        log.warning("%s", notice)
    if request.dry_run:
        print(f"{plain(spec.name)} is sound; it would start with workers: {workers}, servers: {servers}")
        return 0
    member.preload("coordinator")
    claimant = Claimant(job, ticket.job_id, data, model, request.out, request.resume)
    patience = max(cluster.start_timeout, FOUNDER_SECONDS + cluster.session_timeout + 2)
    claim = access.ask(claimant.decide, Claim, patience)
    folder, data = RunFolder(claim.out), claim.data or data
    try:
        listening = listening.checked(ticket.registry)
        # A standby on the leader's host gets the port when it needs it.
        port, place = (
            cluster.status_port if claim.founder else 0,
            job.origins.place(("cluster", "status_port")),
        )
        cure = "change cluster.status_address or cluster.status_port"
        check_listening(cluster.status_address, port, place, cure)
        lease = occupy(claim, folder, job, data, request.resume)
        if snapshot and graph and model and not claim.taken_over:
            snapshot.install(folder, graph, model)
    except InputError:
        if claim.founder:
            with contextlib.suppress(JobFailed):
                access.ask(Clerk.remove, type(None), 0)
        raise
    for notice in claim.notices:
        log.warning("%s", notice)
    log.info(
        "job %s has the folder %s; its members need the secret in %s", ticket.job_id, claim.out, access.source
    )
    encrypt, trial = cluster.encrypt is not False, cluster.balance != "off"
    config = NodeConfig(
        role="coordinator",
        name=name,
        host=host,
        job_id=ticket.job_id,
        secret=ticket.secret,
        registry=ticket.registry,
        address=listening.address,
        bind=listening.bind,
        port=listening.port,
        session_timeout=cluster.session_timeout,
        start_timeout=cluster.start_timeout,
        max_restarts=cluster.max_restarts,
        charter=Charter(
            *(for_coordinator(spec), data, claim.out, workers, servers),
            encrypt=encrypt,
            trial=trial,
            out_link=folder.follow(),
            script_seed=int(claim.run[:8], 16),
        ),
        note="the loss of the last coordinator" if claim.bereft else "",
    )
    escort = Hooks(spec, graph, model, folder)
    keeper = CoordinatorKeeper(config, lambda: access.has_ended(claim.run), folder, escort)
    status = keeper.run(leave_status)
    if lease and lease.settle(failed=(folder.read_result() or {}).get("state") == "failed"):
        log.warning("nothing new was saved, so %s is as it was before this resume", folder.path)
    return status


def _load(request: Request, overrides: list[str]) -> OpenedJob:
    given = {"workers": request.workers, "servers": request.servers}
    for key, value in {**given, "zookeeper": request.zookeeper, "address": request.listening.address}.items():
        if value is not None and any(text.startswith(f"cluster.{key}=") for text in request.overrides):
            raise InputError(f"both --{key} and --set cluster.{key} are given; drop one")
    overrides += [f"cluster.{key}={value}" for key, value in given.items() if value is not None]
    job = open_job(request.job, overrides)
    for key, cure in _LAUNCHER_KEYS.items():
        if getattr(job.spec.cluster, key) not in (None, [], "auto", "none"):
            text = f"{job.origins.place(('cluster', key))}: cluster.{key} is for ps-launch; {cure}"
            if job.origins.override_of(("cluster", key)):
                raise InputError(text)
            log.warning("%s", text)
    return job


def _counts(job: OpenedJob) -> tuple[int, int]:
    cluster = job.spec.cluster
    workers = (cluster.workers or 0) + cluster.cpu_workers or 1
    servers = (cluster.replicas or 1) if cluster.servers is None else cluster.servers
    with job.located():
        check_counts(cluster, workers, servers)
        check_team(job.spec.sync, workers, servers)
    return workers, servers


def _declare(job: OpenedJob) -> tuple[str, Model | None, list[str]]:
    with job.located():
        if job.spec.script:
            check_script(job.spec.script)
            return "", None, []
        data, graph, model = declare(job.spec)
        return msgspec.json.encode(data).decode(), model, weights_notices(graph)


class CoordinatorKeeper(Keeper):
    """Ctrl-C saves a checkpoint and ends the job; any other stop signal leaves it to another coordinator."""

    def __init__(
        self, config: NodeConfig, has_ended: Callable[[], bool], folder: RunFolder, escort: Hooks
    ) -> None:
        super().__init__(config, has_ended)
        self._folder, self._escort = folder, escort
        self._events = EventTail(folder)
        self._job_status: dict[str, Any] = {}
        self._next_look = 0.0

    def run(self, leave_status: int) -> int:
        status = super().run(leave_status)
        self._escort.finish()
        self._show_events()
        folder, result = self._folder, self._folder.read_result()
        if result is None:
            return status
        if result["state"] == "finished":
            figures = [f"{k.replace('_', ' ')} {figure(v)}" for k, v in result["metrics"].items()]
            self.display.line(f"{', '.join(figures)}\nthe model is {folder.model}".lstrip())
        elif any(folder.checkpoints.glob("step-*")):
            self.display.line(
                f"to go on, start the members again, with --out {folder.path} --resume", error=True
            )
        return EXIT_STATUS[result["state"]]

    def poll(self) -> None:
        self._show_events()
        if time.monotonic() >= self._next_look and (url := self._folder.read_status_url()):
            with contextlib.suppress(OSError):
                self._job_status = fetch_status(url, POLL_SECONDS)
                self.display.progress(self._job_status)
            self._next_look = time.monotonic() + POLL_SECONDS

    def output(self, line: str) -> None:
        path = self._folder.logs / f"{self.config.name}.log"
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
        if not (line.startswith("INFO ") and self._folder.read_result()):  # The last event says it better.
            super().output(line)

    def stop_order(self, number: int) -> tuple[int, float, str]:
        leader = self._job_status.get("coordinator", {})
        leads = (leader.get("host"), leader.get("pid")) == (self.config.host, self.pid)
        if number != signal.SIGINT:
            return signal.SIGTERM, STOP_SECONDS, "leaving the job to another coordinator"
        return signal.SIGINT, STOP_SECONDS, "stopping after a checkpoint" if leads else "stopping"

    def _show_events(self) -> None:
        for event in self._events.read():
            self.display.line("\n".join(self._escort.lines(event)))
