"""What one process needs to know to take its part in a job."""

import secrets
from collections.abc import Callable

import msgspec

from pscluster.common.protocol.view import Role

OnProgress = Callable[[int | None], None]
"""A member calls it with each step that it has reached, or with None if it serves without taking steps."""


class Charter(msgspec.Struct, frozen=True):
    """A coordinator's part of the configuration."""

    job: str
    """The job spec as JSON."""
    data: str
    """The checked data's description as JSON; empty if the workers must look for themselves."""
    out: str
    workers: int
    servers: int
    expected: tuple[str, ...] = ()
    encrypt: bool = True
    alone_if_faster: bool = False
    trial: bool = True
    out_link: str = ""
    """A path that leads to `out` even after that has been renamed."""
    script_seed: int = 0
    """This is drawn anew for each run. A resumed run takes its checkpoint's instead."""
    reserve: tuple[tuple[str, ...], ...] = ()
    """The servers that are started only if the model needs them."""
    tied: tuple[str, ...] = ()
    """The hosts that a job which outlives its launcher loses with it: its own, and those behind tunnels."""


class NodeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What one process is started with.

    It holds the job's secret, so it travels through pipes, and never through a command line or a log.
    """

    role: Role
    name: str
    host: str
    job_id: str
    secret: str
    registry: str
    """ZooKeeper's `host:port,...`, the `tcp://` endpoint of an embedded registry, or `gate://host:port`."""
    direct: tuple[str, ...] = ()
    """With a gate, the job's addresses that this host reaches without it."""
    address: str | None = None
    """What peers should connect to. By default, this host's address on the route to the registry."""
    bind: str | None = None
    """Where to listen, if not on `address`."""
    port: int = 0
    device: str = "cpu"
    threads: int = 1
    session_timeout: float = 4.0
    start_timeout: float = 120.0
    max_restarts: int = 3
    paths: dict[str, str] = {}
    """The job's files that lie elsewhere on this host, by keys such as `data.train.inputs`."""
    charter: Charter | None = None
    incarnation: str = ""
    note: str = ""
    """How the previous incarnation ended."""
    replaces: str = ""
    """The previous incarnation's id, which is known to be dead."""

    @property
    def id(self) -> str:
        return f"{self.name}.{self.incarnation}"

    def incarnate(self, note: str = "") -> "NodeConfig":
        replaces = self.id if self.incarnation else ""
        return msgspec.structs.replace(self, incarnation=secrets.token_hex(4), note=note, replaces=replaces)

    def __repr__(self) -> str:
        return f"NodeConfig({self.id} on {self.host})"
