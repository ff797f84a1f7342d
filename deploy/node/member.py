"""`ps-node server` and `ps-node worker`. They get the job from its coordinator."""

import contextlib
import logging
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.protocol.view import Role
from pscluster.common.registry import open_registry
from pscluster.common.registry.base import Deposed, Unavailable
from pscluster.common.registry.entry import JobEntryClient
from pscluster.deploy.node.access import Access, Listening, NotYet, identity, patiently
from pscluster.deploy.node.forked_check import in_fork
from pscluster.deploy.node.keeper import MemberKeeper
from pscluster.deploy.placement import devices
from pscluster.deploy.placement.member_memory import MemberNeeds, check_member_fit
from pscluster.deploy.placement.one_host import check_gpus
from pscluster.deploy.status.progress import Display
from pscluster.deploy.supervise import member

log = logging.getLogger(__name__)

LAUNCHER_SECONDS = 10.0
"""A launcher serves its registry before it writes the ticket, so there is little to wait for."""


@dataclass(frozen=True)
class Joiner:
    """The options of `ps-node server` and `ps-node worker`."""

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
    found = in_fork(lambda: devices.look(gpus=joiner.gpu is not None), devices.Devices)
    device = _device(joiner.gpu, found)
    member.preload(joiner.role)
    if by_ticket:
        in_fork(lambda: _check_launched(access, min(joiner.start_timeout, LAUNCHER_SECONDS)), bool)
    run = "" if access.embedded else _await_coordinator(access, joiner, found)
    if joiner.role == "server":
        listening = listening.checked(ticket.registry)
    config = ticket.member_config(
        joiner.role,
        name,
        host,
        address=listening.address,
        bind=listening.bind,
        port=listening.port,
        device=device,
        threads=joiner.threads or (found.cores if (joiner.role, device) == ("worker", "cpu") else 1),
        start_timeout=joiner.start_timeout,
        max_restarts=joiner.max_restarts,
    )
    return MemberKeeper(config, lambda: access.has_ended(run), Display(bar=False)).run(leave_status)


def _device(gpu: int | None, found: devices.Devices) -> str:
    if gpu is None:
        return "cpu"
    try:
        # A script brings its own GPU library.
        check_gpus([gpu], replace(found, gpu_problem=None), "drop --gpu to train on the CPU")
    except InputError as error:
        raise InputError(f"--gpu {gpu}: {error}") from None
    return f"cuda:{gpu}"


def _await_coordinator(access: Access, joiner: Joiner, found: devices.Devices) -> str:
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
            if warning := check_member_fit(needs, joiner.role, joiner.gpu, found, late=entry.begun):
                log.warning("%s", warning)
        return entry.founding.run

    return access.ask(question, str, joiner.start_timeout)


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
            if access.embedded:
                text += "; without cluster.zookeeper, only the launcher's own host can join"
            raise InputError(text) from None
        with contextlib.suppress(Unavailable, Deposed):
            if (view := registry.read_view()) and view.solo:
                log.warning(
                    "one worker trains this job alone, so this is a spare; set cluster.servers to share"
                )
    return True
