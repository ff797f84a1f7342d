"""Opens a job's gate: at `cluster.listen`, or on loopback if only ssh's tunnels lead to it."""

import contextlib
import functools
import socket
from collections.abc import Iterator

from pscluster.common.errors import InputError
from pscluster.common.net.ports import family_of, take_port
from pscluster.common.net.relay import split_address
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.hosts.addresses import check_listening, is_loopback, is_own, resolve
from pscluster.deploy.hosts.sending import Parcel
from pscluster.deploy.membership.tickets import Ticket
from pscluster.worker.data.fetch.files import blame

BACKLOG = 1024


def check_listen(listen: str) -> tuple[str, str | None]:
    """Returns the address on which the gate will listen, and a notice if that is not the one named.

    Raises InputError.
    """
    host, port = split_address(listen)
    with blame("cluster", "listen"):
        if not (found := resolve(host)):
            raise InputError(f"{host} is no known host; write the name or the address that joiners will dial")
        # Debian gives a machine's own name the address 127.0.1.1, which is not what others get for it.
        own = [a for a in found if is_own(a) and (a == host or host == "localhost" or not is_loopback(a))]
        address = own[0] if own else "::" if ":" in found[0] else "0.0.0.0"
        check_listening(address, port, "the gate", "choose another port")
    if own:
        return address, None
    return address, (
        f"cluster.listen: port {port} is open on all of this machine's addresses, since {host} is none of "
        f"them here; {listen} must lead to that port"
    )


@contextlib.contextmanager
def open_gate(
    cluster: ClusterSpec, ticket: Ticket, parcel: Parcel, folder: RunFolder
) -> Iterator[tuple[str, int]]:
    """Runs the job's gate for the block, and yields where it listens. Raises InputError or JobFailed."""
    from pscluster.deploy.gate.process import GateConfig, running_gate

    config = GateConfig(ticket, parcel, cluster.session_timeout, cluster.link_timeout, cluster.port_range)
    with _open_port(cluster) as port, running_gate(port, config, folder.logs / "gate.log"):
        yield port.getsockname()[:2]


def _open_port(cluster: ClusterSpec) -> socket.socket:
    """Returns the gate's listening socket. Raises InputError."""

    def listen(address: str, port: int) -> socket.socket:
        return socket.create_server((address, port), family=family_of(address), backlog=BACKLOG)

    if cluster.listen is None:
        return take_port(functools.partial(listen, "127.0.0.1"), "127.0.0.1", cluster.port_range)
    try:
        return listen(check_listen(cluster.listen)[0], split_address(cluster.listen)[1])
    except OSError as error:
        raise InputError(f"cluster.listen: {error.strerror}; choose another port") from None
