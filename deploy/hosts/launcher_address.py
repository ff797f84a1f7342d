"""Finds the address at which a job's hosts reach the launcher's machine."""

from collections.abc import Iterator, Sequence

from pscluster.common.errors import InputError
from pscluster.common.registry import address_towards
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts import addresses, probe
from pscluster.deploy.hosts.preflight import Survey
from pscluster.deploy.placement.multi_host import HostEntry
from pscluster.worker.data.fetch.files import blame


def far_hosts(surveys: Sequence[Survey]) -> list[tuple[HostEntry, probe.Facts]]:
    """Returns the hosts that are not this machine."""
    here = probe.machine_id()
    return [(s.entry, s.facts) for s in surveys if s.facts and s.facts.machine != here]


def launcher_address(cluster: ClusterSpec, surveys: Sequence[Survey]) -> str:
    """Returns the loopback's address if no host can reach another one. Raises InputError."""
    far = far_hosts(surveys)
    if cluster.address:
        with blame("cluster", "address"):
            named = addresses.own_address(cluster.address)
            if far and addresses.is_loopback(named):
                raise InputError(f"other hosts cannot reach {named}; remove this key")
        return named
    for address in _candidates(far):
        if not addresses.is_loopback(address) and addresses.is_own(address):
            return address
    if far and any(survey.route.via == "srun" for survey in surveys):  # Slurm has no tunnels.
        raise InputError(
            f"cannot tell at which address {far[0][0].label} reaches this machine, "
            "where the coordinator runs; name it with --set cluster.address=ADDRESS"
        )
    return "127.0.0.1"


def _candidates(far: Sequence[tuple[HostEntry, probe.Facts]]) -> Iterator[str]:
    for entry, facts in far:
        if facts.launcher and not entry.addr:
            yield facts.launcher
        for target in [facts.address] if facts.address else addresses.resolve(entry.name):
            try:
                yield address_towards(f"[{target}]" if ":" in target else target)
            except InputError:
                continue
