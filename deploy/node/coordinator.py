"""`ps-node coordinator`: checks the job, claims a run and its folder, and runs the coordinator."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.model.tensors import Model
from pscluster.common.registry.entry import JobEntryClient
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.hosts.addresses import check_status
from pscluster.deploy.launch.checked_job import CheckedJob
from pscluster.deploy.launch.follower import Follower
from pscluster.deploy.node.access import Listening, by_name, identity
from pscluster.deploy.node.claim import FOUNDER_SECONDS, Claim, Claimant, occupy
from pscluster.deploy.node.coordinator_keeper import CoordinatorKeeper
from pscluster.deploy.node.forked_check import in_fork
from pscluster.deploy.options import NodeOptions
from pscluster.deploy.placement.memory_check import member_needs
from pscluster.deploy.placement.one_host import check_counts, check_sync
from pscluster.deploy.status.progress import Display
from pscluster.deploy.supervise import member
from pscluster.worker.compat.open import OpenedJob
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.engine.train.declare import declare
from pscluster.worker.tools.terminal import plain

log = logging.getLogger(__name__)

_LAUNCHER_KEYS = {
    "gpus": "give each `ps-node worker` its --gpu",
    "threads": "give each `ps-node worker` its --threads",
    "listen": "start the job with that, or open the ports of `cluster.ports` and ZooKeeper's",
    "env": "set the variables for each ps-node",
}


def coordinate(options: NodeOptions) -> int:
    """Returns the exit status. Raises InputError or JobFailed only while nothing has been started."""
    job = _open(options)
    cluster = job.spec.cluster
    access = by_name(options.zookeeper or cluster.zookeeper, options.job_name, options.secret_file)
    ticket, (name, host) = access.ticket, identity("coordinator", options.name, options.host)
    listening = Listening(options.address or cluster.address, options.bind, options.port or 0).checked(None)
    workers, servers = _counts(job.source)
    job, needs = _check_in_fork(job, workers, servers)
    for notice in job.source.notices if options.resume else [*job.source.notices, *job.start_notices]:
        log.warning("%s", notice)
    if options.dry_run:
        print(f"{plain(job.spec.name)} is sound; it would start with workers: {workers}, servers: {servers}")
        return 0
    member.preload("coordinator")
    patience = max(cluster.start_timeout, FOUNDER_SECONDS + cluster.session_timeout + 2)
    claim = access.ask(Claimant(job, options, ticket.job_id, needs).decide, Claim, patience)
    folder, data = RunFolder(claim.out), claim.data or job.data_json
    try:
        listening = listening.checked(ticket.registry)
        port = cluster.status_port if claim.founder else 0  # A standby gets the port only when it leads.
        check_status(cluster.status_address, port, job.source.origins.place(("cluster", "status_port")))
        lease = occupy(claim, folder, job.source, data, options.resume)
        if not claim.taken_over:
            job.install_snapshot(folder)
    except InputError:
        if claim.founder:
            with contextlib.suppress(JobFailed):
                access.ask(JobEntryClient.remove, type(None), 0)
        raise
    for notice in claim.notices:
        log.warning("%s", notice)
    log.info(
        "job %s has the folder %s; its members need the secret in %s", ticket.job_id, claim.out, access.source
    )
    charter = job.charter(
        folder,
        data,
        workers,
        servers,
        encrypt=cluster.encrypt is not False,
        trial=cluster.balance != "off",
        script_seed=int(claim.run[:8], 16),
    )
    config = job.member_config(
        ticket,
        "coordinator",
        name,
        host,
        address=listening.address,
        bind=listening.bind,
        port=listening.port,
        charter=charter,
        note="the loss of the last coordinator" if claim.leaderless else "",
    )
    follower = Follower(folder, ticket.job_id, job.hooks(folder), Display(), show_end=True)
    status = CoordinatorKeeper(config, lambda: access.has_ended(claim.run), follower).run(
        options.leave_status
    )
    failed = (folder.read_result() or {}).get("state") == "failed"
    if lease and lease.settle(failed=failed, refused=follower.refused):
        log.warning("nothing new was saved, so %s is as it was before this resume", folder.path)
    return status


def _open(options: NodeOptions) -> CheckedJob:
    job = CheckedJob.open(options, workers=options.workers, servers=options.servers)
    for key, cure in _LAUNCHER_KEYS.items():
        if getattr(job.spec.cluster, key) not in (None, [], "auto", "none"):
            text = f"{job.source.origins.place(('cluster', key))}: cluster.{key} is for ps-launch; {cure}"
            if job.source.origins.override_of(("cluster", key)):
                raise InputError(text)
            log.warning("%s", text)
    return job


def _counts(job: OpenedJob) -> tuple[int, int]:
    cluster = job.spec.cluster
    workers = (cluster.workers or 0) + cluster.cpu_workers or 1
    servers = (cluster.replicas or 1) if cluster.servers is None else cluster.servers
    with job.located():
        check_counts(cluster, workers, servers)
        check_sync(job.spec.sync, workers, servers)
    return workers, servers


def _check_in_fork(job: CheckedJob, workers: int, servers: int) -> tuple[CheckedJob, str]:
    """Checks the model and the data. Returns the job, and its members' needs of memory as JSON.

    Reading the data starts threads, which a supervisor must not have, so it is done in a fork. The graph
    cannot come back from there, and is built again for the few jobs that need it here.
    """

    def check() -> tuple[DataInfo | None, Model | None, Sequence[str], str]:
        own, needs = job.with_model(), ""
        if own.graph and own.model:
            needs = msgspec.json.encode(
                member_needs(own.spec, own.graph, own.model, workers, servers)
            ).decode()
        return own.data, own.model, own.start_notices, needs

    data, model, notices, needs = in_fork(check, tuple[DataInfo | None, Model | None, list[str], str])
    needs_graph = data and (job.snapshot or job.spec.train.display or job.spec.checkpoint.export)
    graph = declare(job.spec, data).graph if needs_graph else None
    job = replace(job, data=data, model=model, graph=graph, start_notices=notices)
    job.check_snapshot()
    return job, needs
