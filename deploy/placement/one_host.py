"""Which process runs where, on which device and with how many threads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pscluster.common.errors import InputError
from pscluster.common.protocol.view import Role
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.common.spec.sync import SyncSpec
from pscluster.deploy.placement.devices import Devices

MAX_FIRST_SERVERS, MAX_SERVERS_ON_A_HOST = 4, 16
"""By default a job begins with few servers, and gets more once its model is known to need them."""


@dataclass(frozen=True)
class Slot:
    """The place of one member: its host, its device and its threads."""

    role: Role
    name: str
    host: str
    device: str = "cpu"
    threads: int = 1
    entry: str = ""
    """In a job across hosts, the label of the hosts file's entry that starts it."""


@dataclass(frozen=True)
class Deployment:
    """The places of all members of a job, and what the user should know about them."""

    slots: list[Slot]
    notices: list[str] = field(default_factory=list)
    reserve: list[list[Slot]] = field(default_factory=list)
    """Servers that are started only if the model needs them, in tiers that have one for each host."""

    def of(self, role: Role) -> list[Slot]:
        return [slot for slot in self.slots if slot.role == role]


def check_gpus(
    wanted: Sequence[int], devices: Devices, without: str = "use `gpus: auto` to train on the CPU"
) -> None:
    """Raises InputError, without a key, unless these GPUs can be used.

    `without` tells the user how to do without a GPU.
    """
    present = [gpu.index for gpu in devices.gpus]
    for gpu in wanted:
        if gpu not in present:
            has = f"GPUs {', '.join(map(str, present))}" if len(present) > 1 else "no GPU"
            has = f"only GPU {present[0]}" if len(present) == 1 else has
            within = f" within CUDA_VISIBLE_DEVICES={devices.visible}" if devices.visible is not None else ""
            cure = "ps-devices lists them" if present else without
            lines = [f"there is no GPU {gpu}: {devices.host} has {has}{within}; {cure}", *devices.faults]
            raise InputError(". Note that ".join(lines))
    if devices.gpu_problem and not set(wanted) <= set(devices.usable):
        raise InputError(devices.gpu_problem)


def thread_budget(cluster: ClusterSpec, cores: int, workers: Sequence[str], servers: int) -> int:
    """Returns the threads for each CPU worker.

    Servers and GPU workers keep a core each, if there are enough.
    """
    cpu_workers = workers.count("cpu")
    reserved = min(servers + len(workers) - cpu_workers, cores // 2)
    return cluster.threads or max(1, (cores - (reserved if cores > 2 else 0)) // max(cpu_workers, 1))


def room_for_servers(cores: int, workers: int) -> int:
    """Each worker keeps two cores. A CPU worker's further threads are idle while the servers sum."""
    return min(MAX_SERVERS_ON_A_HOST, cores - 2 * workers)


def _in_words(gpus: Sequence[int]) -> str:
    return f"GPU {', '.join(map(str, gpus))}" if gpus else "the CPU"


def _on_available_gpus(
    cluster: ClusterSpec, wanted: list[int], devices: Devices, notices: list[str]
) -> ClusterSpec:
    """Returns the section of a job with `gpus_optional`, changed to the GPUs that the host has."""
    workers = cluster.workers or len(wanted)
    present = devices.usable
    gpus = wanted = wanted[:workers]
    if lacking := [gpu for gpu in wanted if gpu not in present]:
        gpus = sorted(present, key=lambda gpu: gpu not in wanted)[:workers]
        why = devices.gpu_problem or f"the job asks for GPU {lacking[0]}, which {devices.host} lacks"
        notices.append(f"training on {_in_words(gpus)}: {why}")
    return cluster.model_copy(update={"workers": workers, "gpus": gpus or "none"})


def worker_devices(cluster: ClusterSpec, devices: Devices, notices: list[str]) -> list[str]:
    """Returns the device of each worker on one host. Raises InputError with a key."""
    if cluster.gpus != "none":
        notices += devices.faults
    if cluster.gpus_optional and isinstance(cluster.gpus, list):
        cluster = _on_available_gpus(cluster, cluster.gpus, devices, notices)
    gpus = cluster.gpus if isinstance(cluster.gpus, list) else devices.usable
    if cluster.gpus == "none":
        gpus = []
    elif devices.gpu_problem and not isinstance(cluster.gpus, list):
        notices.append(f"training on {_in_words(gpus)}: {devices.gpu_problem}")
    first = [gpu.index for gpu in devices.gpus[:1]] or [0]
    try:
        check_gpus(gpus or (first if cluster.gpus == "only" else []), devices)
    except InputError as error:
        raise InputError(str(error), key=("cluster", "gpus")) from None
    workers = cluster.workers or len(gpus) or (0 if cluster.cpu_workers else 1)
    if isinstance(cluster.gpus, list) and workers < len(gpus):
        raise InputError(
            f"cluster.gpus asks for {len(gpus)} workers, one for each entry; remove this key or list fewer",
            key=("cluster", "workers"),
        )
    main = [f"cuda:{gpus[index % len(gpus)]}" if gpus else "cpu" for index in range(workers)]
    return main + ["cpu"] * cluster.cpu_workers


def check_counts(cluster: ClusterSpec, workers: int, servers: int) -> None:
    if not servers and workers > 1:
        raise InputError(f"{workers} workers need at least one server", key=("cluster", "servers"))
    if cluster.replicas and cluster.replicas > max(servers, 1):
        raise InputError(
            f"{cluster.replicas} copies need as many servers, and the job has {servers}; add servers",
            key=("cluster", "replicas"),
        )


def check_sync(sync: SyncSpec, workers: int, servers: int) -> None:
    """Raises InputError, with a key, if the `sync` section needs more servers or workers than these."""
    if sync.needs_servers and not servers:
        key = "codec" if sync.kind.is_lockstep else "mode"
        raise InputError("this needs a server, and the job has none; add one", key=("sync", key))
    if (sync.group_size or 1) > workers:
        raise InputError(f"the job has only {workers} workers; lower it", key=("sync", "group_size"))


def on_this_host(cluster: ClusterSpec, devices: Devices, *, needs_servers: bool) -> Deployment:
    notices: list[str] = []
    workers = worker_devices(cluster, devices, notices)
    servers = cluster.servers
    if servers is None:
        alone = len(workers) == 1 and not cluster.zookeeper and (cluster.replicas or 1) == 1
        alone = alone and cluster.transport == "auto" and not needs_servers and not cluster.listen
        servers = 0 if alone else max(cluster.replicas or 1, min(len(workers), MAX_FIRST_SERVERS))
    check_counts(cluster, len(workers), servers)
    threads, host = thread_budget(cluster, devices.cores, workers, servers), devices.host
    slots = [Slot("coordinator", "coordinator", host)]
    slots += [Slot("server", f"server-{index}", host) for index in range(servers)]
    slots += [
        Slot("worker", f"worker-{i}", host, d, threads if d == "cpu" else 1) for i, d in enumerate(workers)
    ]
    most = room_for_servers(devices.cores, len(workers)) if servers and cluster.servers is None else 0
    return Deployment(slots, notices, [[Slot("server", f"server-{i}", host)] for i in range(servers, most)])
