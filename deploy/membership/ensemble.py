"""A job's own ZooKeeper on several machines. Three of its servers vote, and any one of those may go."""

import base64
import contextlib
import hashlib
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

    @property
    def ports(self) -> tuple[int, int, int]:
        return self.client_port, self.quorum_port, self.election_port

    def at(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"


class Ensemble(msgspec.Struct, frozen=True):
    """All that a machine needs to run its server."""

    peers: tuple[Peer, ...]
    """Every server that may come to run. Clients try them in this order."""
    founder: Peer
    """The launcher's server. At first it is the only voter."""
    founding_port: int
    """Its quorum port during that time. A leader whose port changes hands the lead to another server."""
    voters: tuple[Peer, ...]
    """A server that starts asks these. If they have changed meanwhile, it learns that from them."""
    password: str
    """The servers prove to each other that they know it, so that no stranger poses as one."""
    session_timeout: float

    @property
    def address(self) -> str:
        return ",".join(peer.at(peer.client_port) for peer in self.peers)

    @property
    def admin_login(self) -> str:
        """This may change the voters. It is derived, since a client sends it as it is."""
        return f"super:{hashlib.sha256(f'admin {self.password}'.encode()).hexdigest()}"

    def listing(self, peer: Peer) -> tuple[str, str]:
        """Returns a server's key and value in zoo.cfg. Observers can form no quorum of their own."""
        role = "participant" if peer in self.voters else "observer"
        port = self.founding_port if self.voters == (peer,) else peer.quorum_port
        return f"server.{self._number(peer)}", f"{peer.at(port)}:{peer.election_port}:{role}"

    def _number(self, peer: Peer) -> int:
        """A server without a vote can log in only to those with a lower number."""
        return 1 if peer == self.founder else self.peers.index(peer) + 2

    def settings(self, own: Peer) -> dict[str, object]:
        """Returns what zoo.cfg needs beyond a lone server's settings. Times are in ticks of 0.1 s."""
        digest = base64.b64encode(hashlib.sha1(self.admin_login.encode()).digest()).decode()
        settings: dict[str, object] = {
            "standaloneEnabled": "false",
            "reconfigEnabled": "true",
            "DigestAuthenticationProvider.superDigest": f"super:{digest}",
            "initLimit": 200,
            "syncLimit": max(10, round(5 * self.session_timeout)),
        }
        for key in ("enableSasl", "learnerRequireSasl", "serverRequireSasl"):
            settings[f"quorum.auth.{key}"] = "true"
        return settings | dict(map(self.listing, (*self.voters, own)))

    def files(self, own: Peer) -> dict[str, str]:
        """Returns the files that a server needs beside its zoo.cfg, by name."""
        logins = (
            f'QuorumServer {{ {_LOGIN} user_peer="{self.password}"; }};\n'
            f'QuorumLearner {{ {_LOGIN} username="peer" password="{self.password}"; }};\n'
        )
        return {"data/myid": f"{self._number(own)}\n", "jaas.conf": logins}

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
