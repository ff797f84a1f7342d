"""Decides, from who reaches whom, which hosts can hold servers and which need a tunnel to the job's gate.

Every connection of a job leads to a server, to the coordinator or to the registry. A host that cannot make
one of them directly makes it through the gate, which runs on the launcher's machine.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

HERE = ""
"""Stands for the launcher's machine among the hosts' labels."""


class Wiring(NamedTuple):
    serving: set[str]
    """The hosts that keep their servers."""
    tunnelled: set[str]


def wire(
    reaches: Mapping[str, Collection[str]],
    serving: Collection[str],
    *,
    without_registry: Collection[str] = (),
    members_here: bool = False,
    joiners: bool = False,
) -> Wiring:
    """`reaches` has, for `HERE` and for each other host, the hosts that it can connect to.

    `serving` has the hosts that would hold servers. A server is kept if all members reach it directly, or
    else if the gate can lead to it. The gate leads only to what the launcher's machine reaches, and never to
    a server whose own session passes through it. `joiners` may come from anywhere, so they need the gate.
    """
    hosts = set(reaches) - {HERE}
    callers = hosts | {HERE} if members_here else hosts

    def tunnelled(kept: set[str]) -> set[str]:
        cut_off = {host for host in hosts if not {HERE, *kept} <= {host, *reaches[host]}}
        return cut_off | (hosts & set(without_registry))

    def in_reach_of_all(server: str) -> bool:
        return not joiners and all(server in reaches[caller] for caller in callers)

    kept = {host for host in serving if host == HERE or host in reaches[HERE] or in_reach_of_all(host)}
    kept -= {host for host in tunnelled(kept) if not in_reach_of_all(host)}
    return Wiring(kept, tunnelled(kept))
