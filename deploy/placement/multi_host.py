"""Which process runs on which of several hosts. A host's own line wins over the job."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.host.gpus import Gpu
from pscluster.common.spec.cluster import MAX_MEMBERS, ClusterSpec
from pscluster.deploy.placement.devices import Devices
from pscluster.deploy.placement.one_host import (
    Deployment,
    Slot,
    check_counts,
    check_gpus,
    room_for_servers,
    thread_budget,
    worker_devices,
)

UNKNOWN_DEVICE = "auto"
SERVER_MEGABITS = 10_000
"""About what one server moves through its sockets in a second."""


@dataclasses.dataclass(frozen=True)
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


class Site(NamedTuple):
    entry: HostEntry
    devices: Devices
    """Entries for one machine have the same `devices.host`."""


def _gpus(cluster: ClusterSpec, entry: HostEntry) -> str | list[int]:
    return cluster.gpus if entry.gpus is None else list(entry.gpus) or "none"


def may_use_gpus(cluster: ClusterSpec, entry: HostEntry) -> bool:
    return _gpus(cluster, entry) != "none"


def needs_gpu(cluster: ClusterSpec, entry: HostEntry) -> bool:
    return _gpus(cluster, entry) == "only"


def unseen(cluster: ClusterSpec, entry: HostEntry) -> Site:
    """Returns a guess at a host for a dry run. It has the GPUs that are asked of it, or else one."""
    gpus = _gpus(cluster, entry)
    count = max(gpus) + 1 if isinstance(gpus, list) else 1
    return Site(entry, Devices(entry.label, 1, 0, tuple(Gpu(i, "", 0, 0) for i in range(count)), None))


def gpu_problem(cluster: ClusterSpec, site: Site) -> str | None:
    gpus = _gpus(cluster, site.entry)
    if site.entry.workers == 0 or (cluster.gpus_optional and site.entry.gpus is None):
        return None
    try:
        without = "write gpus=none on its line to train on the CPU"
        check_gpus(gpus if isinstance(gpus, list) else [], site.devices, without)
    except InputError as error:
        return str(error)
    return site.devices.gpu_problem if gpus == "only" and not site.devices.usable else None


def _deal(key: str, total: int, fixed: Mapping[str, int], room: Mapping[str, int]) -> dict[str, int]:
    """Shares out what the `fixed` counts leave of `total`, first to the hosts that have `room` for more."""
    left = total - sum(fixed.values())
    if left < 0 or (left and not room):
        raise InputError(
            f"the hosts' own lines give {sum(fixed.values())} {key}; drop this option, or change those lines",
            key=("cluster", key),
        )
    turns = [label for turn in range(max(room.values(), default=0)) for label in room if room[label] > turn]
    dealt = list(itertools.islice(itertools.cycle(turns), left))
    return {label: dealt.count(label) for label in room}


def _with_counts(cluster: ClusterSpec, sites: Sequence[Site], insisted: Collection[str]) -> list[Site]:
    """Returns the hosts with the workers and servers that `--set` has asked for shared out among them."""
    workers = {e.label: len(e.gpus or ()) if e.workers is None else e.workers for e, _ in sites}
    counts: dict[str, dict[str, Any]] = {entry.label: {} for entry, _ in sites}
    if "workers" in insisted and cluster.workers is not None:
        room = {
            e.label: max(len(d.usable), 1) if may_use_gpus(cluster, e) else 1
            for e, d in sites
            if e.workers is None and not e.gpus
        }
        for label, count in _deal("workers", cluster.workers, workers, room).items():
            counts[label]["workers"] = count
    if "servers" in insisted and cluster.servers is not None:
        fixed = {e.label: e.servers for e, _ in sites if e.servers is not None}
        room = {e.label: 1 for e, _ in sites if e.servers is None}
        for label, count in _deal("servers", cluster.servers, fixed, room).items():
            counts[label]["servers"] = count
    return [Site(dataclasses.replace(entry, **counts[entry.label]), devices) for entry, devices in sites]


def _usable(cluster: ClusterSpec, sites: Sequence[Site], notices: list[str]) -> list[Site]:
    """Returns the hosts that take part.

    With `gpus: only`, a host without a GPU gets no worker, and stays only if its line asks for servers.
    """
    without = [e for e, devices in sites if needs_gpu(cluster, e) and not devices.gpus and e.workers != 0]
    faults = [f"{e.label}: {fault}" for e, devices in sites if e in without for fault in devices.faults]
    if len(without) == sum(entry.workers != 0 for entry, _ in sites) and without:
        lines = ["no host has a GPU; use `gpus: auto` to train on CPUs", *faults]
        raise InputError("\n  ".join(lines), key=("cluster", "gpus"))
    notices += faults
    if without:
        notices.append(
            f"cluster.gpus is `only`, so there is no worker on {', '.join(e.label for e in without)}"
        )
    return [
        Site(dataclasses.replace(entry, workers=0) if entry in without else entry, devices)
        for entry, devices in sites
        if entry not in without or entry.servers
    ]


def across_hosts(
    cluster: ClusterSpec,
    sites: Sequence[Site],
    source: str,
    insisted: Collection[str] = (),
    *,
    seen: bool = True,
) -> Deployment:
    """Returns the servers and workers of a job on these hosts.

    `source` names the list of hosts. `insisted` has the keys that `--set` gave. Unless they are among those,
    `cluster.workers` and `cluster.servers` apply only to a job on one host, and a notice says so.
    """
    notices: list[str] = []
    sites = _with_counts(cluster, _usable(cluster, sites, notices), insisted)
    servers = [site for site in sites for _ in range(1 if site.entry.servers is None else site.entry.servers)]
    workers: list[tuple[Site, str]] = []
    for site in sites:
        if site.entry.workers != 0:
            own = cluster.model_copy(
                update={"workers": site.entry.workers, "gpus": _gpus(cluster, site.entry)}
            )
            said: list[str] = []
            guess = not seen and own.gpus in ("auto", "only")
            workers += [
                (site, UNKNOWN_DEVICE if guess and d != "cpu" else d)
                for d in worker_devices(own, site.devices, said)
            ]
            notices += [f"{site.entry.label}: {notice}" for notice in said]
    _check(cluster, source, len(workers), len(servers))
    counts = {"workers": len(workers), "servers": len(servers)}
    if overruled := [
        k for k, n in counts.items() if k not in insisted and getattr(cluster, k) not in (None, n)
    ]:
        notices.append(
            f"{source} decides how many {' and '.join(overruled)} there are, not the job's "
            f"{' and '.join(f'cluster.{key}: {getattr(cluster, key)}' for key in overruled)}"
        )
    if cluster.gpus == "none" and (chosen := [entry.label for entry, _ in sites if entry.gpus]):
        notices.append(f"the GPUs that {source} lists for {', '.join(chosen)} overrule cluster.gpus: none")
    slots = [
        Slot("server", f"server-{i}", s.devices.host, entry=s.entry.label) for i, s in enumerate(servers)
    ]
    for index, ((entry, devices), device) in enumerate(workers):
        beside = [d for other, d in workers if other.devices.host == devices.host]
        threads = thread_budget(
            cluster, devices.cores, beside, sum(s.devices.host == devices.host for s in servers)
        )
        slots.append(
            Slot(
                "worker",
                f"worker-{index}",
                devices.host,
                device,
                threads if device == "cpu" else 1,
                entry.label,
            )
        )
    return Deployment(slots, notices, _reserve(servers, [site for site, _ in workers]))


def _reserve(servers: Sequence[Site], workers: Sequence[Site]) -> list[list[Slot]]:
    """Returns the further servers that all hosts have the cores and the link for.

    Every server gets as many chunks, so unequal numbers would load the links unequally. A number on any
    host's line is therefore a choice for all.
    """
    if not servers or any(entry.servers is not None for entry, _ in servers):
        return []
    most = MAX_MEMBERS // len(servers)
    for _, devices in servers:
        beside = sum(other.host == devices.host for _, other in workers)
        room = min(room_for_servers(devices.cores, beside), -(-devices.link_megabits // SERVER_MEGABITS))
        most = min(most, room // sum(other.host == devices.host for _, other in servers))
    return [
        [
            Slot("server", f"server-{number}", devices.host, entry=entry.label)
            for number, (entry, devices) in enumerate(servers, tier * len(servers))
        ]
        for tier in range(1, most)
    ]


def _check(cluster: ClusterSpec, source: str, workers: int, servers: int) -> None:
    if not workers:
        raise InputError(f"{source} gives the job no worker; remove `workers=0` from a line")
    if workers > 1 and not servers:
        raise InputError(f"{source}: {workers} workers need at least one server; give a host `servers=1`")
    if max(workers, servers) > MAX_MEMBERS:
        raise InputError(f"{source} gives more than {MAX_MEMBERS:,} workers or servers; list fewer")
    check_counts(cluster, workers, servers)
