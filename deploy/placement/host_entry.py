"""One host of a job, as a hosts file or a Slurm allocation describes it."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class HostEntry:
    """All that a file says about one host. None leaves the choice to the job and the host's GPUs."""

    name: str
    place: str
    """Where it was first named, as `hosts.txt:3`."""
    user: str | None = None
    port: int | None = None
    workers: int | None = None
    servers: int | None = None
    gpus: tuple[int, ...] | None = None
    python: str | None = None
    addr: str | None = None
    data: str | None = None
    doubtful: int = dataclasses.field(default=0, compare=False)
    """A count without a key, as in `node1:48`, that may be a port. The host must have as many cores."""
    het_group: int | None = None
    """The part of a heterogeneous Slurm job that has this node."""
    alias: str | None = None
    """The label of a node that an earlier part of such a job has too."""

    @property
    def label(self) -> str:
        """The host's name in messages.

        It includes the port, since forwarded ports make one name stand for several machines.
        """
        return f"{self.name}-{self.port}" if self.port else self.alias or self.name
