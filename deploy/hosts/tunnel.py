"""A host's way to the job's gate, within the ssh connection of its supervisor."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from pscluster.common.node import NodeConfig
from pscluster.common.registry.base import GATE


@dataclass(frozen=True)
class Tunnel:
    ports: tuple[int, ...]
    """Where it may begin, on the host's loopback. An sshd whose client has vanished keeps its port for a
    while, so each new connection takes the next of these."""
    direct: tuple[str, ...]
    """The job's addresses that the host reaches without it."""

    def configure(self, members: Iterable[NodeConfig], port: int) -> list[NodeConfig]:
        return [replace(own, registry=f"{GATE}127.0.0.1:{port}", direct=self.direct) for own in members]
