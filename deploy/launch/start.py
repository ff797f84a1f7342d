"""Sets up what a planned job needs around its members: a folder, a secret, a registry and a ticket."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from pscluster.common.net.keys import Keys, new_secret
from pscluster.common.node import Charter
from pscluster.common.registry.embedded import RegistryServer
from pscluster.deploy.gate.opening import open_gate
from pscluster.deploy.hosts.addresses import is_loopback
from pscluster.deploy.hosts.probe import machine_id
from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.launch.detach import findable
from pscluster.deploy.launch.folder import FolderTaken, Lease, choose_folder
from pscluster.deploy.launch.prepare import LaunchPlan
from pscluster.deploy.launch.record import JobRecord
from pscluster.deploy.launch.standby import Standby
from pscluster.deploy.launch.succession import deputy_link
from pscluster.deploy.membership.private_zookeeper import ensemble_server, private_zookeeper
from pscluster.deploy.membership.tickets import Ticket, write_ticket
from pscluster.deploy.options import LaunchOptions


def take_folder(plan: LaunchPlan, options: LaunchOptions) -> tuple[LaunchPlan, Lease]:
    """Takes the plan's folder. If another job came first and the user named none, the plan gets another."""
    while True:
        try:
            return plan, Lease(plan.folder, plan.job.source, plan.shared_data, options.resume)
        except FolderTaken:
            if options.out or options.resume:
                raise
            plan = replace(plan, folder=choose_folder(plan.job.source, None, False))


@contextlib.contextmanager
def started(
    plan: LaunchPlan, resume_words: list[str]
) -> Iterator[tuple[str, list[SupervisorLink], Standby | None]]:
    """Keeps the registry and the ticket up for the block, in which the caller runs the supervisors.

    Yields the job's id, a link for each supervisor, and the standby if the job has one. The first supervisor
    runs the coordinator.
    """
    spec, reserve = plan.job.spec, [slot for tier in plan.deployment.reserve for slot in tier]
    slots = [*plan.deployment.slots, *reserve]
    with contextlib.ExitStack() as stack:
        stack.enter_context(findable(plan.folder))
        job_id, secret = f"{spec.slug}-{secrets.token_hex(4)}", new_secret()
        registry = spec.cluster.zookeeper or _own_registry(stack, plan, Keys(secret, job_id))
        ticket = Ticket(job_id, secret, registry, gate=spec.cluster.listen or "", machine=machine_id())
        needs_gate = spec.cluster.listen or (plan.fleet and plan.fleet.wiring.tunnels)
        opening = open_gate(spec.cluster, ticket, plan.parcel, plan.folder)
        gate = stack.enter_context(opening) if needs_gate else None
        stack.enter_context(write_ticket(plan.folder, ticket))
        charter = _charter(plan)
        members = [
            plan.job.member_config(
                ticket,
                slot.role,
                slot.name,
                slot.host,
                address=plan.address,
                device=slot.device,
                threads=slot.threads,
                charter=charter if slot.role == "coordinator" else None,
            )
            for slot in slots
        ]
        if plan.fleet:
            links = plan.fleet.links([*zip(slots, members, strict=True)])
        else:
            links = [SupervisorLink(members[0].host, members)]
        for link in links:
            link.gate = gate
            link.hold_back({slot.name for slot in reserve})
        standby = None
        if plan.fleet and (where := plan.fleet.standby):
            parcel = msgspec.structs.replace(plan.parcel, files={})
            record = JobRecord(ticket, where, resume_words, parcel=parcel)
            standby = Standby(deputy_link(links, where.deputies[0]), links, record, plan.folder)
        yield job_id, links, standby


def _own_registry(stack: contextlib.ExitStack, plan: LaunchPlan, keys: Keys) -> str:
    """Starts a private ZooKeeper, or else a registry within this process, and returns its address."""
    ports = plan.job.spec.cluster.port_range
    if plan.fleet and plan.zookeeper_command:
        timeout, log = plan.job.spec.cluster.session_timeout, plan.folder.logs / "zookeeper.log"
        if (where := plan.fleet.standby) and where.ensemble:
            stack.enter_context(
                ensemble_server(plan.zookeeper_command, where.ensemble, where.ensemble.founder, log)
            )
            return where.ensemble.address
        return stack.enter_context(
            private_zookeeper(plan.zookeeper_command, plan.fleet.address, timeout, log, ports)
        )
    return stack.enter_context(contextlib.closing(RegistryServer(keys, ports))).endpoint


def _charter(plan: LaunchPlan) -> Charter:
    spec, cluster = plan.job.spec, plan.job.spec.cluster
    workers, servers = plan.deployment.of("worker"), plan.deployment.of("server")
    mixed = len({slot.device == "cpu" for slot in workers}) > 1
    networked = bool(cluster.zookeeper or plan.zookeeper_command or cluster.listen)
    exposed = networked or bool(plan.address and not is_loopback(plan.address))
    keeps_servers = cluster.replicas or networked or plan.fleet or spec.sync.needs_servers
    tunnels = plan.fleet.wiring.tunnels if plan.fleet and plan.fleet.standby else {}
    tied = [slot for slot in plan.deployment.slots if slot.role == "coordinator" or slot.entry in tunnels]
    return plan.job.charter(
        plan.folder,
        plan.shared_data,
        len(workers),
        len(servers),
        pools=plan.pools,
        expected=tuple(slot.name for slot in (*servers, *workers)),
        encrypt=exposed if cluster.encrypt is None else cluster.encrypt,
        alone_if_faster=mixed and cluster.servers is None and not keeps_servers,
        trial=cluster.balance == "on" or (mixed and cluster.balance == "auto"),
        reserve=tuple(tuple(slot.name for slot in tier) for tier in plan.deployment.reserve),
        script_seed=secrets.randbits(32),
        tied=tuple({slot.host for slot in tied}),
    )
