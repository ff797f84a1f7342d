"""Checks before a launch that `cluster.ports` has room for all that will listen on a host."""

from collections import Counter
from collections.abc import Collection, Mapping

from pscluster.common.errors import InputError
from pscluster.common.net.ports import PortRange, free_ports
from pscluster.common.spec.cluster import MAX_MEMBERS, ClusterSpec
from pscluster.deploy.placement.one_host import Deployment

MOST_NEEDED = 2 * MAX_MEMBERS + 16
LAUNCHER_PORTS = 3
"""Beside the coordinator's own: those of the registry, the status, and a coordinator that takes over."""
GATE_PORTS = 2


def check_ports(
    cluster: ClusterSpec, deployment: Deployment, free: Mapping[str, int], tunnelled: Collection[str] = ()
) -> None:
    """Raises InputError. `free` has the other hosts' numbers of free ports, by the slots' `host`.

    Each member listens on one port, and so does each server that may be added later, and the
    tunnel of each entry that is `tunnelled`.
    """
    if ports := cluster.port_range:
        needed = Counter(slot.host for slots in (deployment.slots, *deployment.reserve) for slot in slots)
        here = deployment.slots[0].host
        needed[here] += LAUNCHER_PORTS + (GATE_PORTS if cluster.listen or tunnelled else 0)
        needed.update(
            {slot.entry: slot.host for slot in deployment.slots if slot.entry in tunnelled}.values()
        )
        free = {**free, here: len(free_ports(ports, MOST_NEEDED))}
        for host, count in needed.most_common():
            if free[host] < count:
                raise InputError(_shortage(ports, free[host], count, host), key=("cluster", "ports"))


def _shortage(ports: PortRange, free: int, needed: int, host: str) -> str:
    first, last = ports
    size, start = last - first + 1, min(first, 65536 - needed)
    need = f"the job needs {needed} {'port' if needed == 1 else 'ports'} on {host}"
    if size < needed:
        return f"{need}, and {first}-{last} has {size}; widen it to {start}-{start + needed - 1} or more"
    return (
        f"{need}, and only {free} of {first}-{last} are free; choose another range, "
        "or stop what listens there (`ss -ltnp` shows it)"
    )
