"""What a host has to offer: GPUs, cores and memory. Looking starts no CUDA context."""

import os
import socket
from collections.abc import Sequence

import msgspec

from pscluster.common.host.gpus import VISIBLE, Gpu, find_gpus
from pscluster.common.host.limits import usable_cores, usable_memory
from pscluster.worker.tools.terminal import table


class Devices(msgspec.Struct, frozen=True):
    """One host's cores, memory and GPUs, as `look` has found them."""

    host: str
    cores: int
    memory_bytes: int
    gpus: tuple[Gpu, ...]
    gpu_problem: str | None
    """Why the layer engine cannot use the GPUs, or some of them. A script is not bound by it."""
    visible: str | None = None
    """The value of CUDA_VISIBLE_DEVICES, if it is set."""
    unaffected: tuple[int, ...] = ()
    """The GPUs that the layer engine can use in spite of `gpu_problem`."""
    faults: tuple[str, ...] = ()
    """Why cards of this host are missing from `gpus`."""
    link_megabits: int = 0
    """In a job across hosts, the speed of the network card that its servers listen on, if that tells."""

    @property
    def usable(self) -> list[int]:
        """The numbers of the GPUs on which a worker can run."""
        return list(self.unaffected) if self.gpu_problem else [gpu.index for gpu in self.gpus]


def look(*, gpus: bool = True) -> Devices:
    from pscluster.worker.engine.cuda.libraries import cuda_problem

    found, faults = find_gpus() if gpus else ((), ())
    problems = {gpu.index: cuda_problem(gpu) for gpu in found}
    # The libraries that suit the oldest card suit the others too, so its cure is the one to give.
    oldest_first = sorted(found, key=lambda gpu: gpu.capability or (99, 0))
    problem = next(filter(None, (problems[gpu.index] for gpu in oldest_first)), None)
    unaffected = tuple(index for index, own in problems.items() if problem and not own)
    host, visible = socket.gethostname(), os.environ.get(VISIBLE)
    return Devices(host, usable_cores(), usable_memory(), found, problem, visible, unaffected, faults)


def describe(hosts: Sequence[Devices]) -> str:
    """Returns a table with a row for each GPU, and below it whatever keeps a job from using them."""
    rows, notes = [("HOST", "CORES", "MEMORY", "GPUS")], []
    for host in hosts:
        gpus = [
            f"{g.index}: {g.name}, {g.free_bytes / 2**30:.1f} of {g.memory_bytes / 2**30:.1f} GiB free"
            for g in host.gpus
        ] or ["none"]
        rows.append((host.host, str(host.cores), f"{host.memory_bytes / 2**30:.1f} GiB", gpus[0]))
        rows += [("", "", "", gpu) for gpu in gpus[1:]]
        if host.visible is not None:
            notes.append(f"{host.host}: GPUs are counted within CUDA_VISIBLE_DEVICES={host.visible}")
        notes += [f"{host.host}: {note}" for note in (*host.faults, host.gpu_problem) if note]
    return "\n".join([table(rows), *notes])
