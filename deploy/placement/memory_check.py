"""Refuses a job that cannot fit its hosts' memory or its GPUs', before anything is started.

It counts only what cannot be avoided, so that a job that would run is never refused.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Model
from pscluster.common.optim.rules import RULES
from pscluster.common.spec.job import JobSpec
from pscluster.deploy.placement.devices import Devices
from pscluster.deploy.placement.member_memory import MemberNeeds, PassNeed
from pscluster.deploy.placement.one_host import Deployment
from pscluster.worker.data.samples.form import TRAIN, Form
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.tools.measure.footprint import SetSize, Workload, footprint, largest, share_of
from pscluster.worker.tools.terminal import size

LEAST_CONTEXT_BYTES = 256 << 20
HEADROOM = 0.9
"""The part of the memory that a suggested micro-batch may fill."""


class MemoryDemand(NamedTuple):
    """What a job asks of one host's memory or one GPU's: `fixed` bytes, and room for so many workers."""

    where: str
    room: int
    fixed: int
    workers: int
    gpu: bool

    def bytes_for(self, work: Workload, *, generous: bool) -> int:
        """Returns the bytes that cannot be avoided, or if `generous` those that are sure to do."""
        if not self.workers:
            return self.fixed
        need = footprint(replace(work, gpu=self.gpu))
        if generous:
            return math.ceil((self.fixed + self.workers * need.total) / HEADROOM)
        mapped = need.parts["weights"] if work.servers and not self.gpu else 0  # They may be the servers'.
        context = LEAST_CONTEXT_BYTES if self.gpu else 0
        return self.fixed + self.workers * (need.peak - mapped + context)


def check_fit(
    spec: JobSpec, graph: Graph, model: Model, deployment: Deployment, hosts: Mapping[str, Devices]
) -> None:
    """Raises InputError, with a key, if the job cannot fit. `hosts` is keyed as the slots name them."""
    workers = deployment.of("worker")
    work = _workload(spec, graph, model, len(workers), len(deployment.of("server")))
    share = work.share
    balanced = len({slot.device == "cpu" for slot in workers}) > 1 and spec.cluster.balance != "off"
    demands = list(_demands(model, deployment, hosts, spec.cluster.replicas or 1))

    def need(demand: MemoryDemand, own: Workload, generous: bool = False) -> int:
        """Counts one sample for a CPU beside a GPU, which may get next to none of the batch."""
        return demand.bytes_for(
            own.in_passes_of(1) if balanced and not demand.gpu else own, generous=generous
        )

    def fits(size: int, generous: bool = True) -> bool:
        return all(need(demand, work.in_passes_of(size), generous) <= demand.room for demand in demands)

    short = next((demand for demand in demands if need(demand, work) > demand.room), None)
    if short is None:
        return
    if fits(1, generous=False):
        passes = -(-share // max(1, largest(fits, share)))
        micro = -(-share // passes)
        raise InputError(
            f"passes of {work.pass_size(TRAIN):,} samples need at least {size(need(short, work))}, and "
            f"{short.where}; add --set train.micro_batch={micro}, which takes each batch in several passes",
            key=("train", "micro_batch" if spec.train.micro_batch else "batch"),
        )
    least = work.in_passes_of(1)
    short = next(demand for demand in demands if need(demand, least) > demand.room)
    cure = "or run fewer workers there" if short.workers > 1 else "or spread it with --hosts"
    raise InputError(
        f"{sum(tensor.size for tensor in model.tensors):,} parameters, with their gradients and the "
        f"optimiser's state, need at least {size(need(short, least))} even for one sample at a time, and "
        f"{short.where}; make the model smaller, {cure}",
        key=("model", "layers"),
    )


def has_room(
    spec: JobSpec, graph: Graph, model: Model, deployment: Deployment, hosts: Mapping[str, Devices]
) -> bool:
    """Returns whether the GPUs are sure to hold their workers, and one more copy of the gradient for each."""
    work = _workload(spec, graph, model, len(deployment.of("worker")), len(deployment.of("server")))
    copy = 4 * sum(tensor.size for tensor in model.tensors)
    on_gpus = (demand for demand in _demands(model, deployment, hosts, 0) if demand.gpu)
    return all(own.bytes_for(work, generous=True) + own.workers * copy <= own.room for own in on_gpus)


def member_needs(spec: JobSpec, graph: Graph, model: Model, workers: int, servers: int) -> MemberNeeds:
    """Works out what one member needs, for a coordinator that does not know its members' hosts."""
    work = _workload(spec, graph, model, workers, servers)
    sizes = [work.pass_size(TRAIN)]
    while sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // 2))

    def passes(*, gpu: bool) -> list[PassNeed]:
        one = MemoryDemand("", 0, 0, 1, gpu)
        return [
            PassNeed(n, one.bytes_for(own, generous=False), one.bytes_for(own, generous=True))
            for n, own in zip(sizes, map(work.in_passes_of, sizes), strict=True)
        ]

    return MemberNeeds(
        parameters=sum(tensor.size for tensor in model.tensors),
        server_bytes=_servers_bytes(model, spec.cluster.replicas or 1) // max(1, servers),
        cpu=passes(gpu=False),
        gpu=passes(gpu=True),
        cpu_share_is_fixed=workers == 1 or spec.cluster.balance == "off",
    )


def _workload(spec: JobSpec, graph: Graph, model: Model, workers: int, servers: int) -> Workload:
    share = share_of(spec, workers)
    if model.samples and not spec.train.wrap:  # Otherwise a batch may go round the set several times.
        share = min(share, model.samples)
    served = servers > 0 and spec.cluster.update != "workers"
    return Workload(graph, _sources(spec, graph), spec.train, spec.optimizer, spec.sync, False, share, served)


def _servers_bytes(model: Model, replicas: int) -> int:
    """Returns what all servers hold together: two versions of the weights and of the optimiser's state."""
    return (
        2 * (1 + len(RULES[model.rule].state)) * replicas * 4 * sum(tensor.size for tensor in model.tensors)
    )


def _sources(spec: JobSpec, graph: Graph) -> dict[str, SetSize]:
    """Returns the job's sets, with the smallest form that each input can have."""
    assert spec.data
    return {
        phase: SetSize(
            {name: Form(shape, np.uint8) for name, (shape, _) in graph.phases[phase].inputs.items()},
            None,
            source.batch,
        )
        for phase, source in spec.data.sources.items()
    }


def _demands(
    model: Model, deployment: Deployment, hosts: Mapping[str, Devices], replicas: int
) -> Iterator[MemoryDemand]:
    copy, servers = 4 * sum(tensor.size for tensor in model.tensors), deployment.of("server")
    versions = _servers_bytes(model, replicas)
    for name, host in hosts.items():
        devices = [slot.device for slot in deployment.of("worker") if slot.host == name]
        for gpu in host.gpus:
            if gpu.memory_bytes and (count := devices.count(f"cuda:{gpu.index}")):
                where = f"GPU {gpu.index} of {name} has {size(gpu.free_bytes)} free"
                yield MemoryDemand(where, gpu.free_bytes, 0, count, gpu=True)
        held = versions * sum(slot.host == name for slot in servers) // max(1, len(servers))
        held += copy * (len(devices) - devices.count("cpu"))
        room = host.memory_bytes + (psutil.swap_memory().total if len(hosts) == 1 else 0)
        yield MemoryDemand(f"{name} has {size(room)}", room, held, devices.count("cpu"), gpu=False)
