"""A job's own ZooKeeper as three servers on three machines, of which any one may go."""

import contextlib
import random
import socket

import msgspec

from pscluster.common.net.ports import PortRange, family_of

PORTS = range(20_000, 32_768)
"""Linux gives none of these to an outgoing connection, so one that is found free is likely to stay so."""
KNOCK_SECONDS = 1.0
_LOGIN = "org.apache.zookeeper.server.auth.DigestLoginModule required"


class Peer(msgspec.Struct, frozen=True):
    """Where one of the servers listens."""

    address: str
    client_port: int
    quorum_port: int
    election_port: int

    def at(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"


class Ensemble(msgspec.Struct, frozen=True):
    """All that a machine needs to run its server. ZooKeeper prefers the last of the `peers` as its leader."""

    peers: tuple[Peer, ...]
    password: str
    """The servers prove to each other that they know it, so that no stranger poses as one."""
    session_timeout: float

    @property
    def address(self) -> str:
        return ",".join(peer.at(peer.client_port) for peer in reversed(self.peers))

    def settings(self) -> dict[str, object]:
        """Returns what zoo.cfg needs beyond a lone server's settings. Times are in ticks of 0.1 s."""
        settings: dict[str, object] = {
            "initLimit": 200,
            "syncLimit": max(10, round(5 * self.session_timeout)),
        }
        for key in ("enableSasl", "learnerRequireSasl", "serverRequireSasl"):
            settings[f"quorum.auth.{key}"] = "true"
        for number, peer in enumerate(self.peers, 1):
            settings[f"server.{number}"] = f"{peer.at(peer.quorum_port)}:{peer.election_port}"
        return settings

    def files(self, own: Peer) -> dict[str, str]:
        """Returns the files that a server needs beside its zoo.cfg, by name."""
        logins = (
            f'QuorumServer {{ {_LOGIN} user_peer="{self.password}"; }};\n'
            f'QuorumLearner {{ {_LOGIN} username="peer" password="{self.password}"; }};\n'
        )
        return {"data/myid": f"{self.peers.index(own) + 1}\n", "jaas.conf": logins}

    def __repr__(self) -> str:
        return f"Ensemble({self.address})"


def find_peer(address: str, allowed: PortRange | None) -> Peer | None:
    """Returns three ports that are free on this machine, or None if there are none.

    Of an `allowed` range it uses the upper half, since members fill that from the bottom.
    """
    free, ports = [], range((sum(allowed) + 1) // 2, allowed[1] + 1) if allowed else PORTS
    for port in random.sample(ports, min(len(ports), 100)):
        with contextlib.suppress(OSError), socket.socket(family_of(address)) as trial:
            trial.bind((address, port))
            free.append(port)
        if len(free) == 3:
            return Peer(address, *free)
    return None


def is_in_reach(peer: Peer) -> bool:
    """Returns whether this machine reaches a server that has yet to start: its port refuses the call."""
    try:
        socket.create_connection((peer.address, peer.election_port), KNOCK_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
