"""The sections that say how a job is spread over processes: `cluster` and `checkpoint`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from pscluster.common.spec.base import Section
from pscluster.common.spec.cadence import Cadence
from pscluster.common.spec.validate import Refusal

MAX_MEMBERS = 1024
HOST_AND_PORT = re.compile(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", re.ASCII)

Seconds = Annotated[float, Field(gt=0, le=7 * 86400)]
Port = Annotated[int, Field(ge=0, le=65535)]

SESSION_SECONDS = 4.0
"""The default `session_timeout`. A job that asks for more gets all of it, however good its links are."""


class ClusterSpec(Section):
    """The `cluster` section: which processes a job has, and how long they wait for each other."""

    workers: int | None = Field(None, ge=1, le=MAX_MEMBERS)
    cpu_workers: int = Field(0, ge=0, le=MAX_MEMBERS)
    servers: int | None = Field(None, ge=0, le=MAX_MEMBERS)
    replicas: int | None = Field(None, ge=1, le=8)
    update: Literal["auto", "servers", "workers"] = "auto"
    """Where the optimiser runs."""
    server_memory: ByteSize | None = Field(None, ge=10**6)
    """What one server may hold of embedding tables, as bytes or as text such as `8GB` or `512MiB`."""
    gpus: Literal["auto", "none", "only"] | list[Annotated[int, Field(ge=0)]] = "auto"
    gpus_optional: bool = False
    """Whether a host that lacks the listed GPUs trains on what it has, with a notice."""
    threads: int | None = Field(None, ge=1, le=4096)
    balance: Literal["auto", "on", "off"] = "auto"
    transport: Literal["auto", "tcp"] = "auto"
    sum_on_gpus: bool = True
    """Whether the GPU workers of one host sum their gradients in each other's GPU memory."""
    encrypt: bool | None = None
    zookeeper: str | None = None
    address: str | None = None
    listen: str | None = None
    """`HOST:PORT`, at which outside machines reach the job's gate."""
    ports: str | None = None
    """The range of TCP ports on which the job listens, as `FIRST-LAST`."""
    status_address: str = "127.0.0.1"
    status_port: Port = 0
    env: list[str] = Field(default_factory=list, max_length=256)
    max_restarts: int = Field(3, ge=0, le=1000)
    session_timeout: Annotated[float, Field(ge=0.5, le=3600)] = SESSION_SECONDS
    stall_timeout: Seconds = 30.0
    start_timeout: Seconds = 120.0
    recovery_timeout: Seconds = 120.0
    step_timeout: Seconds = 3600.0

    @field_validator("balance", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return {True: "on", False: "off"}[value] if isinstance(value, bool) else value

    @field_validator("server_memory", mode="wrap")
    @classmethod
    def _plain_bytes(cls, value: Any, parse: ValidatorFunctionWrapHandler) -> int | None:
        try:
            size: int | None = parse(value)
        except ValidationError:
            raise ValueError("must be a size of at least 1MB, such as 8GB or 512MiB") from None
        return size and int(size)

    @field_validator("gpus", mode="before")
    @classmethod
    def _no_gpus(cls, value: Any) -> Any:
        return "none" if value is False or value == [] else value

    @field_validator("ports", mode="before")
    @classmethod
    def _range(cls, value: Any) -> str | None:
        if value is None:
            return None
        found = re.fullmatch(r"\s*([0-9]{1,5})\s*[-:\u2013]\s*([0-9]{1,5})\s*", str(value))
        if not found or not 1 <= int(found[1]) <= int(found[2]) <= 65535:
            raise ValueError("must be a range of ports from 1 to 65535, the lower first, such as 7000-7019")
        return f"{int(found[1])}-{int(found[2])}"

    @field_validator("listen", mode="before")
    @classmethod
    def _host_and_port(cls, value: Any) -> str | None:
        if value is None:
            return None
        found = HOST_AND_PORT.fullmatch(str(value).strip())
        if not found or not 1 <= int(found[2]) <= 65535 or found[1] in ("0.0.0.0", "[::]"):
            raise ValueError("must be the name or address and the port that joiners dial, such as node1:7000")
        return f"{found[1]}:{int(found[2])}"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.listen and self.encrypt is False:
            raise Refusal("what passes the open port is always encrypted; drop this key", "encrypt")
        if self.listen and self.servers == 0:
            raise Refusal("nobody can join a job without servers; drop this key or `listen`", "servers")
        return self

    @property
    def port_range(self) -> tuple[int, int] | None:
        first, _, last = (self.ports or "").partition("-")
        return (int(first), int(last)) if self.ports else None

    @property
    def link_timeout(self) -> float:
        """This is longer than a session, so that a lost host is left out before its links are blamed."""
        return 1.5 * self.session_timeout


class ExportSpec(Section):
    """Checkpoints are also written in another framework's format, to `snapshots` in the run's folder."""

    format: Literal["caffe", "caffe_hdf5", "singa"] = "caffe"
    prefix: str | None = Field(None, pattern=r"^[^/\x00-\x1f]*$", max_length=200)
    """What the names of Caffe's files begin with. By default it is the job's name."""
    periodic: bool = True
    last: bool = True
    """Whether the checkpoints before the job's last step are exported, and whether the final model is."""
    copy_to: str | None = Field(None, min_length=1)
    """A folder that gets each file too. One of the same name there is renamed to NAME.old."""
    step_divisor: int = Field(1, ge=1, le=MAX_MEMBERS)
    """SINGA's file names count each group's steps. One of those is this many steps of the job."""


class CheckpointSpec(Section):
    """The `checkpoint` section: when a job is saved, and how many checkpoints are kept."""

    every: int = Field(1000, ge=0)
    first: int | None = Field(None, ge=1)
    minutes: float = Field(10.0, ge=0, le=365 * 24 * 60)
    """A checkpoint is also taken when the last one is so old. 0 is never."""
    keep: int = Field(3, ge=1)
    export: ExportSpec | None = None

    @property
    def cadence(self) -> Cadence | None:
        return Cadence(self.first or self.every, self.every) if self.every else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.first and not self.every:
            raise Refusal("this has no effect while `every` is 0; set this to null as well", "first")
        return self

    @field_validator("export", mode="before")
    @classmethod
    def _by_format(cls, raw: Any) -> Any:
        return None if raw in ("none", False) else {"format": raw} if isinstance(raw, str) else raw
