"""Checks everything about a launch that can be checked, and decides what runs where. No member is started."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from pscluster.common.codec.registry import CODECS
from pscluster.common.errors import InputError
from pscluster.common.spec.bundled import local_path
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.gate.opening import check_listen
from pscluster.deploy.hosts import addresses, sending
from pscluster.deploy.hosts.fleet import Fleet
from pscluster.deploy.hosts.port_check import check_ports
from pscluster.deploy.hosts.preflight import find_hosts
from pscluster.deploy.launch.checked_job import CheckedJob
from pscluster.deploy.launch.folder import choose_folder
from pscluster.deploy.membership import private_zookeeper
from pscluster.deploy.options import LaunchOptions
from pscluster.deploy.placement import devices
from pscluster.deploy.placement.memory_check import check_fit
from pscluster.deploy.placement.one_host import Deployment, check_sync, on_this_host
from pscluster.deploy.placement.update_site import suits_a_pool
from pscluster.worker.data.fetch.files import blame
from pscluster.worker.tools.terminal import table, tell


@dataclass(frozen=True)
class LaunchPlan:
    """A job that has passed its checks, with all that `start.started` needs."""

    job: CheckedJob
    folder: RunFolder
    """The folder that the run should get. It is not taken yet."""
    deployment: Deployment
    fleet: Fleet | None = None
    """The hosts, unless the job runs on this machine alone."""
    zookeeper_command: list[str] | None = None
    """How to start a private ZooKeeper, if the job needs one."""
    address: str | None = None
    """Where the members of a job on this machine alone listen, if the job says so."""
    pools: bool = False
    """Whether `cluster.update: auto` means the workers for this job of the layer engine."""
    parcel: sending.Parcel = field(default_factory=sending.Parcel)
    """The files that the gate hands out, if the job has `cluster.listen`."""

    @property
    def shared_data(self) -> str:
        """The checked data as JSON. It is empty for a script, and where each host has data of its own."""
        data = self.job.spec.data
        return self.job.data_json if data and not data.local else ""

    @property
    def notices(self) -> list[str]:
        source, precision = self.job.source, self.job.spec.train.precision
        notices = [*source.notices, *self.deployment.notices]
        if all(slot.device == "cpu" for slot in self.deployment.slots):
            if source.without_gpu:
                notices.append(source.without_gpu)
            if precision in ("tf32", "bf16"):
                notices.append(
                    f"train.precision: {precision} applies to GPUs; this job's workers compute in float32"
                )
        cluster, codec = self.job.spec.cluster, self.job.spec.sync.codec
        if (
            CODECS[codec].packs
            and not (self.fleet or cluster.zookeeper or cluster.listen)
            and cluster.transport == "auto"
            and self.job.spec.sync.kind.is_lockstep
        ):
            notices.append(
                f"sync.codec: {codec} is for a network, and this job has one host. Workers that sum their "
                "gradients on the GPU take exact steps; for others, remove it"
            )
        return [*notices, *self.job.start_notices]

    def describe(self) -> str:
        """Returns a dry run's table. It has no threads for other hosts, whose cores are not known."""
        rows = [("PROCESS", "HOST", "DEVICE", "THREADS")]
        rows += [(slot.name, slot.host, slot.device, str(slot.threads)) for slot in self.deployment.slots]
        text = table([row[:-1] if self.fleet else row for row in rows])
        further = sum(map(len, self.deployment.reserve))
        return f"{text}\nA large model gets further servers, {further} at most." if further else text


def prepare(options: LaunchOptions) -> LaunchPlan:
    """Raises InputError. It writes nothing to the run's folder, and in a dry run it contacts no host."""
    if options.zookeeper is not None and not options.zookeeper.strip():
        raise InputError("--zookeeper is empty; write HOST:PORT,..., or drop the option")
    job = CheckedJob.open(options, zookeeper=options.zookeeper)
    spec, folder = job.spec, choose_folder(job.source, options.out, options.resume)
    with job.source.located():
        entries = find_hosts(options.hosts, options.ssh)
        if options.install and not entries:
            raise InputError("--install needs --hosts FILE; add it, or drop --install")
        _check_zookeeper(spec.cluster, contact=not options.dry_run)
        if entries:
            fleet = Fleet(job.source, entries, options.hosts, options.ssh)
            plan = _plan_across_hosts(job, folder, fleet, options)
        else:
            plan = _plan_here(job, folder)
        check_sync(spec.sync, len(plan.deployment.of("worker")), len(plan.deployment.of("server")))
        if not options.dry_run:
            with blame("cluster", "status_port" if spec.cluster.status_port else "status_address"):
                addresses.check_status(spec.cluster.status_address, spec.cluster.status_port, "the status")
            if spec.cluster.listen:
                plan = _open_to_joiners(plan, spec.cluster.listen)
    plan.job.check_snapshot()
    return replace(plan, job=plan.job.resuming(folder)) if options.resume else plan


def _plan_here(job: CheckedJob, folder: RunFolder) -> LaunchPlan:
    spec = job.spec
    found = devices.look(gpus=spec.cluster.gpus != "none")
    if spec.script:
        found = msgspec.structs.replace(found, gpu_problem=None)  # A script brings its own GPU library.
    deployment = on_this_host(spec.cluster, found, needs_servers=spec.sync.needs_servers)
    check_ports(spec.cluster, deployment, {})
    with blame("cluster", "address"):
        address = addresses.own_address(spec.cluster.address) if spec.cluster.address else None
    job = job.with_model()
    return _fitted(LaunchPlan(job, folder, deployment, address=address), {found.host: found})


def _plan_across_hosts(
    job: CheckedJob, folder: RunFolder, fleet: Fleet, options: LaunchOptions
) -> LaunchPlan:
    spec = job.spec
    if options.dry_run:
        deployment = fleet.plan_unseen()
        if _has_data_here(spec):
            job = job.with_model()
        else:
            deployment.notices.append("the data is not on this machine, so it and the model were not checked")
        return LaunchPlan(job, folder, deployment, fleet)
    deployment = fleet.plan(options.install, tell)
    command = None if spec.cluster.zookeeper or fleet.all_here else private_zookeeper.find()
    job = job.with_model(fleet.data)
    return _fitted(LaunchPlan(job, folder, deployment, fleet, command), fleet.devices)


def _fitted(plan: LaunchPlan, hosts: Mapping[str, devices.Devices]) -> LaunchPlan:
    """Checks that a model of layers fits these hosts, and chooses where its update runs."""
    job = plan.job
    if not (job.model and job.graph):
        return plan
    check_fit(job.spec, job.graph, job.model, plan.deployment, hosts)
    return replace(plan, pools=suits_a_pool(job.spec, job.graph, job.model, plan.deployment, hosts))


def _open_to_joiners(plan: LaunchPlan, listen: str) -> LaunchPlan:
    notices = plan.deployment.notices
    if notice := check_listen(listen)[1]:
        notices.append(notice)
    parcel = plan.fleet.parcel if plan.fleet else sending.pack(plan.job.spec, plan.job.source.path, notices)
    return replace(plan, parcel=parcel)


def _has_data_here(spec: JobSpec) -> bool:
    files = list(spec.data.files.values()) if spec.data else []
    return all(isinstance(file, str) and os.path.exists(local_path(file)) for file in files)


def _check_zookeeper(cluster: ClusterSpec, *, contact: bool) -> None:
    if cluster.zookeeper:
        from pscluster.common.registry.znodes import check_address

        with blame("cluster", "zookeeper"):
            check_address(cluster.zookeeper)
            if contact and (problem := addresses.zookeeper_problem(cluster.zookeeper)):
                raise InputError(problem)
