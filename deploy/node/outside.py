"""How a worker on an outside machine begins: it calls the job's gate, and fetches the job's files."""

import contextlib
import itertools
import logging
import os
import secrets
import time
from collections.abc import Iterator
from typing import NamedTuple

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.net.keys import Keys
from pscluster.common.net.relay import DESK, split_address
from pscluster.common.net.transport import Link, Network, Waker, wait
from pscluster.common.protocol.messages import Message
from pscluster.common.registry.gate import Fetch, Inquire, Manifest, Piece, desk_network
from pscluster.deploy.hosts.addresses import is_loopback, resolve
from pscluster.deploy.membership.tickets import Ticket
from pscluster.deploy.node.access import NotYet, patiently
from pscluster.deploy.node.forked_check import in_fork
from pscluster.deploy.supervise.orders import PIECE_BYTES, SentPiece
from pscluster.deploy.supervise.workfolder import WorkFolder

log = logging.getLogger(__name__)

GATE_SECONDS = 10.0
"""A launcher opens its gate before it writes the ticket, so there is little to wait for."""
LINK_SECONDS = 6.0
DIRECT_SECONDS = 1.0
"""A listener that has not answered directly by then is reached through the gate."""
PIECES_AHEAD = 8


class Arrival(NamedTuple):
    paths: dict[str, str]
    """The job's files in the work folder, by their keys."""
    direct: tuple[str, ...]
    """The addresses of the job that this machine reaches without the gate."""


@contextlib.contextmanager
def from_outside(ticket: Ticket, name: str, seconds: float) -> Iterator[Arrival]:
    """Moves this process to a folder with the job's files, of which only what the script wrote is kept.

    Raises InputError or JobFailed.
    """
    try:
        folder = WorkFolder(f"{ticket.job_id}-{name}"[-128:])
    except OSError as error:
        raise _cannot_write(error) from None
    try:
        arrival = in_fork(lambda: _Visit(ticket, seconds).fetch(folder), Arrival)
        os.chdir(folder.path)
        yield arrival
    finally:
        folder.leave()
        if folder.path.exists():
            log.warning("what the script wrote is in %s", folder.name)


def _cannot_write(error: OSError) -> InputError:
    return InputError(f"cannot write the job's files: {error}; free some space, or set TMPDIR")


class _Visit:
    """One conversation with the gate's desk. It lives in a fork, whose end closes its sockets."""

    def __init__(self, ticket: Ticket, seconds: float) -> None:
        self._name, self._seconds = f"visitor-{secrets.token_hex(4)}", seconds
        self._keys, self._waker = Keys(ticket.secret, ticket.job_id), Waker()
        self._network = desk_network(self._name, self._keys, LINK_SECONDS, ticket.gate)
        self._link = Link(self._network, DESK)

    def fetch(self, folder: WorkFolder) -> Arrival:
        try:
            patiently(self._connect, min(self._seconds, GATE_SECONDS))
        except JobFailed as why:
            raise InputError(
                f"{why}; check that the job still runs, that the ticket is this run's, and that firewalls "
                "and routers pass that port on to the launcher's machine"
            ) from None
        manifest = patiently(self._inquire, self._seconds)
        trials, trials_end = self._try_directly(manifest.listeners), time.monotonic() + DIRECT_SECONDS
        try:
            for piece in self._pieces(manifest.sizes):
                folder.add(piece)
            folder.seal()
        except OSError as error:
            raise _cannot_write(error) from None
        return Arrival(manifest.paths, self._reached(trials, trials_end))

    def _connect(self) -> None:
        self._link.check()
        if self._link.broken:
            self._link.close()
            self._link = Link(self._network, DESK)
        if not self._link.connected:
            detour = self._network.detour
            assert detour
            raise NotYet(detour.problem or f"the job's gate at {detour.gate} does not answer")

    def _answers(self, seconds: float) -> list[Message]:
        wait([self._link], self._waker, seconds)
        self._link.check()
        answers = [message for message, _ in self._link.receive()]
        for answer in answers:
            if isinstance(answer, Piece) and answer.problem:
                raise JobFailed(f"the launcher's machine {answer.problem}")
        return answers

    def _inquire(self) -> Manifest:
        self._connect()
        self._link.send(Inquire())
        for answer in self._answers(1.0):
            if isinstance(answer, Manifest):
                return answer
        raise NotYet("the job has no coordinator")

    def _pieces(self, sizes: dict[str, int]) -> Iterator[SentPiece]:
        """Yields the files in order. After a broken connection it asks again for what has not come."""
        wanted = [Fetch(name, at) for name, size in sizes.items() for at in range(0, size or 1, PIECE_BYTES)]
        asked, got, moved_at = 0, 0, time.monotonic()
        while got < len(wanted):
            if self._link.broken:
                patiently(self._connect, self._seconds)
                asked = got
            for request in wanted[asked : got + PIECES_AHEAD]:
                self._link.send(request)
                asked += 1
            for answer in self._answers(0.25):
                if isinstance(answer, Piece):
                    yield SentPiece(wanted[got].name, answer.data)
                    got, moved_at = got + 1, time.monotonic()
            if time.monotonic() - moved_at > self._seconds:
                raise JobFailed(f"none of the job's files has come for {self._seconds:g} s")

    def _try_directly(self, listeners: list[str]) -> list[Link]:
        """Begins a handshake with each listener. Loopback is left out, since it is another machine's."""
        network = Network(self._name, self._keys, encrypt=True, link_timeout=self._seconds)
        found = {endpoint: resolve(split_address(endpoint)[0]) for endpoint in listeners}
        return [Link(network, endpoint) for endpoint, at in found.items() if at and not is_loopback(at[0])]

    def _reached(self, trials: list[Link], deadline: float) -> tuple[str, ...]:
        """Returns the addresses at which every listener has answered."""
        while True:
            for trial in trials:
                trial.check()
            if all(trial.connected or trial.broken for trial in trials) or time.monotonic() > deadline:
                break
            wait(trials, self._waker, deadline - time.monotonic())
        by_address = itertools.groupby(trials, lambda trial: split_address(trial.endpoint)[0])
        return tuple(address for address, own in by_address if all(trial.connected for trial in own))
