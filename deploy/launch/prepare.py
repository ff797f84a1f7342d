"""`ps-launch`: checks everything that can be checked, and only then starts the job."""

import contextlib
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from pscluster.common.errors import EXIT_STATUS, InputError, JobFailed
from pscluster.common.model.tensors import Model
from pscluster.common.net.keys import Keys, new_secret
from pscluster.common.node import Charter, NodeConfig
from pscluster.common.registry.embedded import RegistryServer
from pscluster.common.spec.bundled import local_path
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.hosts import addresses
from pscluster.deploy.hosts.addresses import is_loopback
from pscluster.deploy.hosts.fleet import Fleet
from pscluster.deploy.hosts.preflight import find_hosts
from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.launch import local_checks
from pscluster.deploy.launch.detach import detach, findable
from pscluster.deploy.launch.folder import FolderTaken, Lease, choose_folder
from pscluster.deploy.launch.monitor import Launcher
from pscluster.deploy.launch.resume import check_resumable
from pscluster.deploy.membership import private_zookeeper
from pscluster.deploy.membership.tickets import write_ticket
from pscluster.deploy.placement import devices
from pscluster.deploy.placement.memory_check import check_fit
from pscluster.deploy.placement.one_host import Deployment, Slot, check_team, on_this_host
from pscluster.deploy.status.progress import Display
from pscluster.worker.compat.hooks import Hooks, for_coordinator, starting_point, weights_notices
from pscluster.worker.compat.open import OpenedJob, open_job
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.train.declare import check_script, declare
from pscluster.worker.tools.terminal import plain, table, tell


@dataclass(frozen=True)
class Request:
    job: str
    out: Path | None = None
    overrides: Sequence[str] = ()
    resume: bool = False
    dry_run: bool = False
    hosts: Path | None = None
    ssh: str | None = None
    zookeeper: str | None = None
    install: bool = False
    detach: bool = False
    weights: Sequence[str] = ()
    snapshot: Path | None = None


@dataclass(frozen=True)
class _Plan:
    deployment: Deployment
    fleet: Fleet | None
    data: DataInfo | None
    model: Model | None
    graph: Graph | None
    zookeeper_command: list[str] | None = None
    address: str | None = None
    """Where the members of a job on this machine alone listen, if the job says so."""


def launch(request: Request) -> int:
    """Returns the exit status. Raises InputError only while nothing has been started."""
    overrides, snapshot = starting_point(request.overrides, request.weights, request.snapshot, request.resume)
    job = _load(request, overrides)
    spec, folder = job.spec, choose_folder(job, request.out, request.resume)
    with job.located():
        plan = _plan(job, request)
        check_team(spec.sync, *(len(plan.deployment.of(role)) for role in ("worker", "server")))
        if not request.dry_run:
            local_checks.check_status(spec.cluster)
        fresh = weights_notices(plan.graph) if plan.graph else []
    if snapshot:
        snapshot.check(spec, plan.graph, plan.model)
    notices = [*job.notices, *plan.deployment.notices]
    if all(slot.device == "cpu" for slot in plan.deployment.slots):
        notices += [job.without_gpu] * bool(job.without_gpu)
        if (precision := spec.train.precision) in ("tf32", "bf16"):
            notices.append(
                f"train.precision: {precision} applies to GPUs; this job's workers compute in float32"
            )
    if request.resume:
        with job.located():
            data, fresh = check_resumable(folder, spec, plan.model, plan.data)
        plan = replace(plan, data=data)
    notices += fresh
    if request.dry_run:
        print(plain("\n".join([*notices, describe(plan.deployment, threads=plan.fleet is None)])))
        return 0
    while True:
        try:
            lease = Lease(folder, job, _shared_data(spec, plan), request.resume)
            break
        except FolderTaken:
            if request.out or request.resume:
                raise
            folder = choose_folder(job, None, False)
    try:
        if snapshot and plan.graph and plan.model:
            snapshot.install(folder, plan.graph, plan.model)
        if request.detach:
            for notice in notices:
                tell(notice)
            if (status := detach(folder, spec.cluster.start_timeout)) is not None:
                return status
        status, refused = _run(request, spec, plan, folder, notices)
        if lease.settle(failed=status == EXIT_STATUS["failed"]):
            tell(f"nothing new was saved, so {folder.path} is as it was before this resume")
            return 2 if refused else status
        return status
    except InputError:
        lease.undo()
        raise
    except JobFailed:
        lease.settle(failed=True)
        raise
    finally:
        os.close(lease.lock)


def _run(
    request: Request, spec: JobSpec, plan: _Plan, folder: RunFolder, notices: list[str]
) -> tuple[int, bool]:
    """Returns the exit status, and whether the job failed because its input was refused."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(findable(folder))
        job_id, secret = f"{spec.slug}-{secrets.token_hex(4)}", new_secret()
        registry = spec.cluster.zookeeper or _own_registry(stack, spec, plan, folder, Keys(secret, job_id))
        stack.enter_context(write_ticket(folder, job_id, secret, registry))
        charter, slots = _charter(spec, plan, folder), plan.deployment.slots
        members = [_config(spec, slot, job_id, secret, registry, charter, plan.address) for slot in slots]
        hosts = (
            plan.fleet.hosts([*zip(slots, members, strict=True)])
            if plan.fleet
            else [SupervisorLink(members[0].host, members)]
        )
        display = Display()
        for notice in notices:
            display.line(notice, error=True)
        options = {"--hosts": request.hosts, "--ssh": request.ssh}
        again = [word for option, value in options.items() if value for word in (option, str(value))]
        escort = Hooks(spec, plan.graph, plan.model, folder)
        launcher = Launcher(
            job_id, hosts, folder, spec.cluster, display, escort, again, script=bool(spec.script)
        )
        return launcher.run(), launcher.refused


def describe(deployment: Deployment, *, threads: bool = True) -> str:
    rows = [("PROCESS", "HOST", "DEVICE", "THREADS")]
    rows += [(slot.name, slot.host, slot.device, str(slot.threads)) for slot in deployment.slots]
    return table([row if threads else row[:-1] for row in rows])


def _load(request: Request, overrides: list[str]) -> OpenedJob:
    if request.zookeeper is not None:
        if not request.zookeeper.strip():
            raise InputError("--zookeeper is empty; write HOST:PORT,..., or drop the option")
        if any(text.partition("=")[0].strip() == "cluster.zookeeper" for text in overrides):
            raise InputError("both --zookeeper and --set cluster.zookeeper name an ensemble; drop one")
        overrides.append(f"cluster.zookeeper={json.dumps(request.zookeeper)}")
    return open_job(request.job, overrides)


def _plan(job: OpenedJob, request: Request) -> _Plan:
    spec, entries = job.spec, find_hosts(request.hosts, request.ssh)
    if request.install and not entries:
        raise InputError("--install needs --hosts FILE; add it, or drop --install")
    if spec.script:
        check_script(spec.script)
    local_checks.check_zookeeper(spec.cluster, contact=not request.dry_run)
    if not entries:
        found = devices.look(gpus=spec.cluster.gpus != "none")
        if spec.script:
            found = msgspec.structs.replace(found, gpu_problem=None)  # A script brings its own GPU library.
        deployment = on_this_host(spec.cluster, found, needs_servers=spec.sync.needs_servers)
        address = addresses.listening_address(spec.cluster.address)
        data, model, graph = _declared(spec, None)
        if model and graph:
            check_fit(spec, graph, model, deployment, {found.host: found})
        return _Plan(deployment, None, data, model, graph, address=address)
    fleet = Fleet(job, entries, request.hosts, request.ssh)
    if request.dry_run:
        deployment = fleet.imagine()
        if _has_data_here(spec):
            return _Plan(deployment, fleet, *_declared(spec, None))
        deployment.notices.append("the data is not on this machine, so it and the model were not checked")
        return _Plan(deployment, fleet, None, None, None)
    deployment = fleet.plan(request.install, tell)
    command = None if spec.cluster.zookeeper or fleet.all_here else private_zookeeper.find()
    data, model, graph = _declared(spec, fleet.data)
    if model and graph:
        check_fit(spec, graph, model, deployment, fleet.devices)
    return _Plan(deployment, fleet, data, model, graph, command)


def _has_data_here(spec: JobSpec) -> bool:
    files = list(spec.data.files.values()) if spec.data else []
    return all(isinstance(file, str) and os.path.exists(local_path(file)) for file in files)


def _declared(spec: JobSpec, checked: DataInfo | None) -> tuple[DataInfo | None, Model | None, Graph | None]:
    if spec.script:
        return None, None, None
    data, graph, model = declare(spec, checked)
    return data, model, graph


def _own_registry(
    stack: contextlib.ExitStack, spec: JobSpec, plan: _Plan, folder: RunFolder, keys: Keys
) -> str:
    if plan.fleet and plan.zookeeper_command:
        timeout, log = spec.cluster.session_timeout, folder.logs / "zookeeper.log"
        return stack.enter_context(
            private_zookeeper.private_zookeeper(plan.zookeeper_command, plan.fleet.address, timeout, log)
        )
    return stack.enter_context(contextlib.closing(RegistryServer(keys))).endpoint


def _shared_data(spec: JobSpec, plan: _Plan) -> str:
    """As JSON. It is empty for a script, and where each host has data of its own."""
    return msgspec.json.encode(plan.data).decode() if plan.data and spec.data and not spec.data.local else ""


def _charter(spec: JobSpec, plan: _Plan, folder: RunFolder) -> Charter:
    cluster, workers, servers = spec.cluster, plan.deployment.of("worker"), plan.deployment.of("server")
    mixed = len({slot.device == "cpu" for slot in workers}) > 1
    networked = bool(cluster.zookeeper or plan.zookeeper_command)
    exposed = networked or bool(plan.address and not is_loopback(plan.address))
    return Charter(
        for_coordinator(spec),
        _shared_data(spec, plan),
        str(folder.path),
        len(workers),
        len(servers),
        tuple(slot.name for slot in (*servers, *workers)),
        encrypt=exposed if cluster.encrypt is None else cluster.encrypt,
        alone_if_faster=mixed
        and cluster.servers is None
        and not (cluster.replicas or networked or plan.fleet or spec.sync.needs_servers),
        trial=cluster.balance == "on" or (mixed and cluster.balance == "auto"),
        out_link=folder.follow(),
        script_seed=secrets.randbits(32),
    )


def _config(
    spec: JobSpec, slot: Slot, job_id: str, secret: str, registry: str, charter: Charter, address: str | None
) -> NodeConfig:
    return NodeConfig(
        role=slot.role,
        name=slot.name,
        host=slot.host,
        job_id=job_id,
        secret=secret,
        registry=registry,
        address=address,
        device=slot.device,
        threads=slot.threads,
        session_timeout=spec.cluster.session_timeout,
        start_timeout=spec.cluster.start_timeout,
        max_restarts=spec.cluster.max_restarts,
        charter=charter if slot.role == "coordinator" else None,
    )
