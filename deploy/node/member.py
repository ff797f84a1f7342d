"""`ps-node server` and `ps-node worker`. They get the job from its coordinator."""

import contextlib
import logging
from dataclasses import dataclass, field

from msgspec.structs import replace

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.node import NodeConfig
from pscluster.common.protocol.view import Role
from pscluster.common.registry import open_registry
from pscluster.common.registry.base import Deposed, Unavailable
from pscluster.common.registry.entry import Clerk
from pscluster.deploy.node.access import Access, Listening, NotYet, identity, patiently
from pscluster.deploy.node.forked_check import apart
from pscluster.deploy.node.keeper import Keeper
from pscluster.deploy.placement import devices
from pscluster.deploy.placement.one_host import check_gpus
from pscluster.deploy.supervise import member

log = logging.getLogger(__name__)

LAUNCHER_SECONDS = 10.0
"""A launcher serves its registry before it writes the ticket, so there is little to wait for."""


@dataclass(frozen=True)
class Joiner:
    role: Role
    name: str | None
    host: str | None
    start_timeout: float
    max_restarts: int
    gpu: int | None = None
    threads: int | None = None
    listening: Listening = field(default_factory=Listening)


def join(joiner: Joiner, access: Access, *, by_ticket: bool, leave_status: int) -> int:
    """Returns the exit status. Raises InputError or JobFailed only while nothing has been started."""
    ticket, listening = access.ticket, joiner.listening.checked(None)
    name, host = identity(joiner.role, joiner.name, joiner.host)
    device = _device(joiner.gpu)
    member.preload(joiner.role)
    if by_ticket:
        apart(lambda: _check_launched(access, min(joiner.start_timeout, LAUNCHER_SECONDS)), bool)
    run = "" if access.embedded else _await_coordinator(access, joiner.start_timeout)
    if joiner.role == "server":
        listening = listening.checked(ticket.registry)
    config = NodeConfig(
        role=joiner.role,
        name=name,
        host=host,
        job_id=ticket.job_id,
        secret=ticket.secret,
        registry=ticket.registry,
        address=listening.address,
        bind=listening.bind,
        port=listening.port,
        device=device,
        threads=joiner.threads
        or (devices.usable_cores() if (joiner.role, device) == ("worker", "cpu") else 1),
        start_timeout=joiner.start_timeout,
        max_restarts=joiner.max_restarts,
    )
    return Keeper(config, lambda: access.has_ended(run)).run(leave_status)


def _device(gpu: int | None) -> str:
    if gpu is None:
        return "cpu"
    found = apart(devices.look, devices.Devices)
    try:
        # A script brings its own GPU library.
        check_gpus([gpu], replace(found, gpu_problem=None), "drop --gpu to train on the CPU")
    except InputError as error:
        raise InputError(f"--gpu {gpu}: {error}") from None
    return f"cuda:{gpu}"


def _await_coordinator(access: Access, seconds: float) -> str:
    """Returns the run's token."""

    def question(clerk: Clerk) -> str:
        entry = clerk.look()
        if entry is None or not entry.led:
            raise NotYet(
                f"job {access.ticket.job_id} has no coordinator; "
                "start `ps-node coordinator` with the same --zookeeper and --job-name"
            )
        return entry.founding.run

    return access.ask(question, str, seconds)


def _check_launched(access: Access, seconds: float) -> bool:
    """A ticket outlives a launcher that was killed, and a copy of it outlives any job."""
    ticket = access.ticket
    registry = open_registry(ticket.registry, ticket.job_id, access.keys, 4.0, lambda: None)

    def led() -> None:
        if registry.leader is None:
            raise NotYet(registry.problem or "it has no coordinator")

    with contextlib.closing(registry):
        try:
            patiently(led, seconds)
        except JobFailed as why:
            hint = "; without cluster.zookeeper, only the launcher's own host can join" * access.embedded
            raise InputError(f"the job of {access.source} is not running ({why}){hint}") from None
        with contextlib.suppress(Unavailable, Deposed):
            if (view := registry.read_view()) and view.solo:
                log.warning(
                    "one worker trains this job alone, so this is a spare; set cluster.servers to share"
                )
    return True
