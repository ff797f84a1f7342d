"""Which hosts let a job outlive the launcher's machine: one for the deputy, and two for ZooKeeper."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts.port_check import LAUNCHER_PORTS
from pscluster.deploy.hosts.preflight import Survey
from pscluster.deploy.hosts.probe import machine_id
from pscluster.deploy.membership.ensemble import Ensemble, Peer, find_peer, is_in_reach
from pscluster.deploy.placement.one_host import Deployment

LEAST_HOSTS = 3
MOST_MISSES = 2
"""After so many hosts out of this machine's reach no more are tried, since each may cost a second."""
_ENDS = "the job ends if this machine goes"


@dataclass(frozen=True)
class StandbyPlan:
    deputy: str
    """The label of the host that keeps a copy of the run, and runs the standby coordinator."""
    ensemble: Ensemble | None = None
    """It is None if the job has a ZooKeeper of the user's."""
    own: Peer | None = None
    peers: dict[str, Peer] = field(default_factory=dict)
    """The ensemble's other servers, by their hosts' labels."""


def plan_standby(
    cluster: ClusterSpec, surveys: Sequence[Survey], deployment: Deployment, address: str, notices: list[str]
) -> StandbyPlan | None:
    """Returns None for a job that ends with its launcher. If it has enough hosts, a notice says why.

    `address` is this machine's. Under Slurm there is no plan, since the job's steps end with `srun`.
    """
    used, serving = (
        {slot.entry for slot in deployment.slots},
        {slot.entry for slot in deployment.of("server")},
    )
    machines = {s.facts.machine: s for s in surveys if s.facts and s.entry.label in used}
    if len(machines) < LEAST_HOSTS or any(survey.route.via == "srun" for survey in surveys):
        return None
    members = Counter(slot.host for slots in (deployment.slots, *deployment.reserve) for slot in slots)
    wanted = 2 * (max(members.values()) + LAUNCHER_PORTS)
    if (ports := cluster.port_range) and ports[1] - ports[0] + 1 < wanted:
        notices.append(f"{_ENDS}; to outlive it, widen cluster.ports to {wanted} ports")
        return None
    trains_here = machines.pop(machine_id(), None) is not None
    # All members must reach a host with a server anyway. The first host, with the chief, is spared.
    far = sorted(machines.values(), key=lambda survey: survey.entry.label in serving)
    far.reverse()
    if cluster.zookeeper:
        if far[0].entry.label in serving:
            return StandbyPlan(far[0].entry.label)
        notices.append(f"{_ENDS}, since no other host has a server; give one `servers=1`")
        return None
    offers = {survey.entry.label: survey.facts.peer for survey in far if survey.facts and survey.facts.peer}
    peers, own = _in_reach(offers), find_peer(address, cluster.port_range)
    if len(offers) < 2:
        notices.append(
            f"{_ENDS}; to outlive it, install ZooKeeper on two hosts (`apt-get install zookeeper`), "
            "or name an ensemble with --zookeeper"
        )
    elif len(peers) < 2 or own is None:
        notices.append(
            f"{_ENDS}, since it reaches fewer than two hosts with ZooKeeper other than by ssh; "
            "to outlive it, name an ensemble with --zookeeper"
        )
    else:
        # The loss of ZooKeeper's leader delays a view change, so it should not lead where members run.
        order = (own, *peers.values()) if trains_here else (*peers.values(), own)
        ensemble = Ensemble(order, secrets.token_hex(32), cluster.session_timeout)
        return StandbyPlan(next(iter(peers)), ensemble, own, peers)
    return None


def _in_reach(offers: dict[str, Peer]) -> dict[str, Peer]:
    """Returns the first two that this machine reaches."""
    found: dict[str, Peer] = {}
    for tried, (label, peer) in enumerate(offers.items()):
        if len(found) < 2 and tried - len(found) < MOST_MISSES and is_in_reach(peer):
            found[label] = peer
    return found
