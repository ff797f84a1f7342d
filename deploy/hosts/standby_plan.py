"""Which hosts let a job outlive the launcher's machine: one for the deputy, and two for ZooKeeper."""

import secrets
from collections import Counter
from collections.abc import Sequence

import msgspec

from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts.link_check import Links
from pscluster.deploy.hosts.port_check import LAUNCHER_PORTS
from pscluster.deploy.hosts.preflight import Survey
from pscluster.deploy.hosts.probe import machine_id
from pscluster.deploy.membership.ensemble import Ensemble, Peer, find_peer, is_in_reach
from pscluster.deploy.placement.one_host import Deployment

LEAST_HOSTS = 3
MOST_PEERS = 4
"""So many hosts may come to run ZooKeeper, two at a time. Every member knows all of their addresses."""
MOST_MISSES = 2
"""After so many hosts out of this machine's reach no more are tried, since each may cost a second."""
_ENDS = "the job ends if this machine goes"


class StandbyPlan(msgspec.Struct, frozen=True):
    deputies: list[str]
    """The labels of the hosts that may keep a copy of the run, and run the standby coordinator."""
    ensemble: Ensemble | None = None
    """It is None if the job has a ZooKeeper of the user's."""
    peers: dict[str, Peer] = {}
    """The ensemble's servers on other machines, by their hosts' labels."""


def plan_standby(
    cluster: ClusterSpec, surveys: Sequence[Survey], deployment: Deployment, address: str, links: Links
) -> StandbyPlan | None:
    """Returns None for a job that ends with its launcher. If it has enough hosts, a notice says why.

    `address` is this machine's. Under Slurm there is no plan, since the job's steps end with `srun`.
    """
    notices, used = deployment.notices, {slot.entry for slot in deployment.slots}
    taking_part = [(s.facts.machine, s) for s in surveys if s.facts and s.entry.label in used]
    if len(dict(taking_part)) < LEAST_HOSTS or any(survey.route.via == "srun" for survey in surveys):
        return None
    direct = [(machine, survey) for machine, survey in taking_part if survey.entry.label not in links.tunnels]
    if len(dict(direct)) < LEAST_HOSTS:
        notices.append(f"{_ENDS}, since fewer than three hosts can do without a tunnel to it")
        return None
    lasting = {survey.entry.label: (machine, survey) for machine, survey in direct if machine != machine_id()}
    for role in ("worker", "server"):
        if not any(slot.entry in lasting for slot in deployment.of(role)):
            notices.append(
                f"{_ENDS}, since no other host with direct links has a {role}; give one `{role}s=1`"
            )
            return None
    members = Counter(slot.host for slots in (deployment.slots, *deployment.reserve) for slot in slots)
    wanted = 2 * (max(members.values()) + LAUNCHER_PORTS)
    if (ports := cluster.port_range) and ports[1] - ports[0] + 1 < wanted:
        notices.append(f"{_ENDS}; to outlive it, widen cluster.ports to {wanted} ports")
        return None
    # All members must reach a host with a server anyway. The first host, with the chief, is spared.
    serving = {slot.entry for slot in deployment.of("server")}
    in_reach = [own for label, own in lasting.items() if label not in links.unreachable]
    far = list(dict(sorted(in_reach, key=lambda own: own[1].entry.label in serving)).values())[::-1]
    if cluster.zookeeper:
        return StandbyPlan([survey.entry.label for survey in far if survey.entry.label in serving])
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
        order, port = (own, *peers.values()), own.quorum_port
        # The loss of ZooKeeper's leader delays a view change, so it should not lead where members run.
        if machine_id() in dict(taking_part) and (more := find_peer(address, cluster.port_range)):
            order, port = (*peers.values(), own), min({*more.ports} - {*own.ports}, default=port)
        ensemble = Ensemble(order, own, port, (own,), secrets.token_hex(32), cluster.session_timeout)
        return StandbyPlan(list(peers), ensemble, peers)
    return None


def _in_reach(offers: dict[str, Peer]) -> dict[str, Peer]:
    """Returns the first few that this machine reaches."""
    found: dict[str, Peer] = {}
    for tried, (label, peer) in enumerate(offers.items()):
        if len(found) < MOST_PEERS and tried - len(found) < MOST_MISSES and is_in_reach(peer):
            found[label] = peer
    return found
