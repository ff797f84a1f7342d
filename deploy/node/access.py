"""How a node finds its job, and how others find the node."""

import contextlib
import logging
import os
import re
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.net.keys import Keys
from pscluster.common.protocol.view import Role
from pscluster.common.registry import address_towards
from pscluster.common.registry.base import GATE, Unavailable
from pscluster.common.registry.entry import JobEntryClient, Locked
from pscluster.common.registry.znodes import check_address
from pscluster.deploy.hosts.addresses import check_listening
from pscluster.deploy.membership.tickets import SECRET_VARIABLE, Ticket, check_name, find_secret
from pscluster.deploy.node.forked_check import in_fork

log = logging.getLogger(__name__)

DEFAULT_JOB_NAME = "default"
ZOOKEEPER_VARIABLE = "PSCLUSTER_ZOOKEEPER"
TELL_WAIT_SECONDS = 4.0

T = TypeVar("T")


class NotYet(Exception):
    """Something is missing that may still come. The message says what."""


def patiently(attempt: Callable[[], T], seconds: float) -> T:
    """Repeats `attempt` while it raises `NotYet` or `Unavailable`, and says why now and then."""
    began = told = time.monotonic()
    while True:
        try:
            return attempt()
        except (NotYet, Unavailable) as why:
            now = time.monotonic()
            if now - began > seconds:
                raise JobFailed(f"gave up after {seconds:g} s: {why}") from None
            if now - told > max(TELL_WAIT_SECONDS, told - began):
                log.warning("waiting: %s", why)
                told = now
            time.sleep(0.1)


@dataclass(frozen=True)
class Access:
    """A node's way to its job: the ticket, and the questions that it puts to ZooKeeper before it starts."""

    ticket: Ticket
    source: str
    """Where the secret came from."""

    @property
    def embedded(self) -> bool:
        """Whether the node has no ZooKeeper to ask."""
        return self.ticket.registry.startswith(("tcp://", GATE))

    @property
    def keys(self) -> Keys:
        return Keys(self.ticket.secret, self.ticket.job_id)

    def ask(self, question: Callable[[JobEntryClient], T], kind: type[T], seconds: float) -> T:
        """Puts `question` to ZooKeeper from a fork, again and again for up to `seconds`."""
        ticket = self.ticket

        def converse() -> T:
            try:
                with contextlib.closing(JobEntryClient(ticket.registry, ticket.job_id, self.keys)) as clerk:
                    return patiently(lambda: question(clerk), seconds)
            except Locked:
                raise InputError(
                    f"ZooKeeper at {ticket.registry} does not open job {ticket.job_id} to the secret in "
                    f"{self.source}. To join that job, copy its coordinator's secret file here and name it "
                    f"with --secret-file, or put its content in ${SECRET_VARIABLE}. "
                    "For a job of your own, choose another --job-name"
                ) from None

        return in_fork(converse, kind)

    def has_ended(self, run: str) -> bool:
        """Returns whether ZooKeeper says that this run is over. Without an answer, it returns False."""

        def question(clerk: JobEntryClient) -> bool:
            entry = clerk.look()
            return entry is None or entry.founding.run != run

        with contextlib.suppress(InputError, JobFailed):
            return not self.embedded and self.ask(question, bool, 0)
        return False


def by_name(zookeeper: str | None, job_name: str | None, secret_file: Path | None) -> Access:
    place = "--zookeeper"
    if zookeeper is None:
        place, zookeeper = f"${ZOOKEEPER_VARIABLE}", os.environ.get(ZOOKEEPER_VARIABLE)
    if zookeeper is None:
        raise InputError(f"name the job's ZooKeeper with --zookeeper HOST:PORT, or in ${ZOOKEEPER_VARIABLE}")
    try:
        check_address(zookeeper)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    job_id = check_name(DEFAULT_JOB_NAME if job_name is None else job_name, "--job-name")
    secret, source = find_secret(secret_file)
    return Access(Ticket(job_id, secret, zookeeper), source)


def identity(role: Role, name: str | None, host: str | None) -> tuple[str, str]:
    """Returns the member's name and its host's.

    A container's first process gets the same name each time that the container is started.
    """
    if host is not None and not (host and host.isprintable() and len(host) < 256):
        raise InputError(f"--host: {host!r} is no name for a host; give a word such as rack1-node3")
    host = host or socket.gethostname()
    short = re.sub(r"[^\w-]", "-", host.partition(".")[0], flags=re.ASCII)[:64]
    stem = short if role in short else f"{role}-{short}"
    default = stem if os.getpid() == 1 else f"{stem}-{os.getpid()}"
    return check_name(default if name is None else name, "--name"), host


@dataclass(frozen=True)
class Listening:
    """Where a coordinator or a server listens, and the address that it gives to others."""

    address: str | None = None
    bind: str | None = None
    port: int = 0

    def checked(self, registry: str | None) -> "Listening":
        """Returns these settings with their defaults, after a trial of listening.

        The route to the `registry` gives the default address. With None, that is left for a later call.
        """
        address = self.address
        if address is not None and (address in ("0.0.0.0", "::") or not re.fullmatch(r"[\w.:%-]+", address)):
            raise InputError(
                f"--address: others cannot connect to {address!r}; give one of this host's addresses, "
                "and use --bind to listen on all"
            )
        address = address or (address_towards(registry) if registry else None)
        if self.bind is not None:
            bind = check_listening(self.bind, self.port, "--bind", "choose another --bind or --port")
        elif address:
            cure = "choose another --address or --port; behind NAT, add --bind 0.0.0.0"
            bind = check_listening(address, self.port, "--address" if self.address else "--port", cure)
        else:
            return self
        return Listening(address, bind, self.port)
