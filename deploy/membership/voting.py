"""Asks the servers of a job's own ZooKeeper whether they serve, and changes which of them vote."""

import socket

from pscluster.common.registry import znodes
from pscluster.deploy.membership.ensemble import KNOCK_SECONDS, Ensemble, Peer


def is_serving(peer: Peer) -> bool:
    """Returns whether the server leads, or follows a leader."""
    try:
        with socket.create_connection((peer.address, peer.client_port), 2 * KNOCK_SECONDS) as connection:
            connection.sendall(b"srvr")
            with connection.makefile("rb") as answer:
                return b"Mode:" in answer.read(4096)
    except OSError:
        return False


def appoint(ensemble: Ensemble) -> None:
    """Makes the running ensemble's voters those of `ensemble`. Repeating it is safe.

    Raises ConnectionError, after which the change may or may not have happened.
    """
    hosts = ",".join(peer.at(peer.client_port) for peer in ensemble.voters)
    members = ",".join("=".join(ensemble.listing(peer)) for peer in ensemble.voters)
    client = znodes.make_admin(hosts, ensemble.admin_login)
    try:
        with znodes.connected(client):
            znodes.answer(client.reconfig_async(None, None, members, -1))
    except znodes.NO_ANSWER as error:
        raise ConnectionError(repr(error)) from None
