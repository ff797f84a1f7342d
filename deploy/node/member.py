"""`ps-node server` and `ps-node worker`. They get the job from its coordinator."""

import contextlib
import logging

import msgspec
from msgspec.structs import replace

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.protocol.view import Role
from pscluster.common.registry import open_registry
from pscluster.common.registry.base import GATE, Deposed, Unavailable
from pscluster.common.registry.entry import JobEntryClient
from pscluster.deploy.hosts.probe import machine_id
from pscluster.deploy.membership.tickets import read_ticket
from pscluster.deploy.node.access import Access, Listening, NotYet, by_name, identity, patiently
from pscluster.deploy.node.forked_check import in_fork
from pscluster.deploy.node.keeper import MemberKeeper
from pscluster.deploy.node.outside import from_outside
from pscluster.deploy.options import NodeOptions
from pscluster.deploy.placement import devices
from pscluster.deploy.placement.member_memory import MemberNeeds, check_member_fit
from pscluster.deploy.placement.one_host import check_gpus
from pscluster.deploy.status.progress import Display
from pscluster.deploy.supervise import member

log = logging.getLogger(__name__)

LAUNCHER_SECONDS = 10.0
"""A launcher serves its registry before it writes the ticket, so there is little to wait for."""


def join(options: NodeOptions) -> int:
    """Returns the exit status. Raises InputError or JobFailed only while nothing has been started."""
    role: Role = "worker" if options.role == "worker" else "server"
    patience = options.start_timeout or 120.0
    if options.ticket:
        access = Access(read_ticket(options.ticket), f"the ticket {options.ticket}")
    else:
        access = by_name(options.zookeeper, options.job_name, options.secret_file)
    ticket, listening = (
        access.ticket,
        Listening(options.address, options.bind, options.port or 0).checked(None),
    )
    name, host = identity(role, options.name, options.host)
    found = in_fork(lambda: devices.look(gpus=options.gpu is not None), devices.Devices)
    device = _device(options.gpu, found)
    member.preload(role)
    outside = role == "worker" and bool(ticket.gate) and ticket.machine != machine_id()
    if outside:
        ticket = replace(ticket, registry=GATE + ticket.gate)
        access = Access(ticket, access.source)
    elif options.ticket:
        in_fork(lambda: _check_launched(access, min(patience, LAUNCHER_SECONDS)), bool)
    run = "" if access.embedded else _await_coordinator(access, role, options.gpu, found, patience)
    if role == "server":
        listening = listening.checked(ticket.registry)
    config = ticket.member_config(
        role,
        name,
        host,
        address=listening.address,
        bind=listening.bind,
        port=listening.port,
        device=device,
        threads=options.threads or (found.cores if (role, device) == ("worker", "cpu") else 1),
        start_timeout=patience,
        max_restarts=3 if options.max_restarts is None else options.max_restarts,
    )
    with contextlib.ExitStack() as stack:
        if outside:
            arrival = stack.enter_context(from_outside(ticket, name, patience))
            config = replace(config, paths=arrival.paths, direct=arrival.direct)
        keeper = MemberKeeper(config, lambda: access.has_ended(run), Display(bar=False))
        return keeper.run(options.leave_status)


def _device(gpu: int | None, found: devices.Devices) -> str:
    if gpu is None:
        return "cpu"
    try:
        # A script brings its own GPU library.
        check_gpus([gpu], replace(found, gpu_problem=None), "drop --gpu to train on the CPU")
    except InputError as error:
        raise InputError(f"--gpu {gpu}: {error}") from None
    return f"cuda:{gpu}"


def _await_coordinator(
    access: Access, role: Role, gpu: int | None, found: devices.Devices, seconds: float
) -> str:
    """Waits for a coordinator, checks that its model fits this host, and returns the run's token."""

    def question(clerk: JobEntryClient) -> str:
        entry = clerk.look()
        if entry is None or not entry.led:
            raise NotYet(
                f"job {access.ticket.job_id} has no coordinator; "
                "start `ps-node coordinator` with the same --zookeeper and --job-name"
            )
        if entry.founding.needs:
            needs = msgspec.json.decode(entry.founding.needs, type=MemberNeeds)
            if warning := check_member_fit(needs, role, gpu, found, late=entry.begun):
                log.warning("%s", warning)
        return entry.founding.run

    return access.ask(question, str, seconds)


def _check_launched(access: Access, seconds: float) -> bool:
    """Raises InputError unless the ticket's job is running.

    A ticket outlives a launcher that was killed, and a copy of it outlives any job.
    """
    ticket = access.ticket
    registry = open_registry(ticket.registry, ticket.job_id, access.keys, 4.0, lambda: None)

    def led() -> None:
        if registry.leader is None:
            raise NotYet(registry.problem or "it has no coordinator")

    with contextlib.closing(registry):
        try:
            patiently(led, seconds)
        except JobFailed as why:
            text = f"the job of {access.source} is not running ({why})"
            if ticket.machine != machine_id() and ticket.gate:
                text += "; a server must reach the job's ZooKeeper, as only workers join through its gate"
            elif ticket.machine != machine_id():
                text += ", or this machine cannot reach it; for that, start the job with cluster.listen"
            raise InputError(text) from None
        with contextlib.suppress(Unavailable, Deposed):
            if (view := registry.read_view()) and view.solo:
                log.warning(
                    "one worker trains this job alone, so this is a spare; set cluster.servers to share"
                )
    return True
