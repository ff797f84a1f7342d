"""Tries the links between a job's hosts before it starts, and the tunnels that stand in for missing ones."""

import contextlib
import queue
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts import preflight, reach
from pscluster.deploy.hosts.addresses import is_loopback
from pscluster.deploy.hosts.preflight import Survey
from pscluster.deploy.hosts.probe import machine_id
from pscluster.deploy.hosts.reach import Beacon, BeaconServer, Call, Called, Listen, Listening
from pscluster.deploy.hosts.remote_process import ProcessEnd, RemoteProcess, end_all
from pscluster.deploy.hosts.routes import HostRoute, quote, with_tunnel
from pscluster.deploy.hosts.tunnel import Tunnel
from pscluster.deploy.hosts.wiring import HERE, wire
from pscluster.worker.data.fetch.files import blame


@dataclass
class Links:
    """What the check has found. All is by the hosts' labels."""

    tunnels: dict[str, Tunnel] = field(default_factory=dict)
    unreachable: set[str] = field(default_factory=set)
    """The hosts that must do without the servers that they would have had."""
    addresses: dict[str, str] = field(default_factory=dict)
    """Where each host was found to listen."""
    notices: list[str] = field(default_factory=list)


def check_links(
    cluster: ClusterSpec, surveys: Mapping[str, Survey], serving: Collection[str], launcher: str
) -> Links:
    """Raises InputError. `surveys` has the hosts that take part, and `launcher` is this machine's address."""
    here = machine_id()
    far = {k: s for k, s in surveys.items() if s.facts and s.facts.machine != here and s.route.via == "ssh"}
    if not far:
        return Links()
    machines = {label: survey.facts.machine for label, survey in far.items() if survey.facts}
    lines = Counter(machines.values())
    with blame("cluster", "ports"):
        own = BeaconServer(launcher, cluster.port_range)
    with contextlib.closing(own), _conversation(far, {}, cluster.start_timeout) as talk:
        orders = {
            k: Listen(s.facts.address, launcher, cluster.port_range, k in serving, lines[machines[k]])
            for k, s in far.items()
            if s.facts
        }
        listening: dict[str, Listening] = talk.ask(orders)
        _report(far, talk, "its links could not be tried")
        beacons = {HERE: own.beacon} | {k: found.beacon for k, found in listening.items() if found.beacon}
        talk.send({label: Call(_beacons_for(label, beacons), cluster.zookeeper) for label in far})
        reaches = {HERE: reach.call(Call(_beacons_for(HERE, beacons))).reached}
        called: dict[str, Called] = talk.answers()
        _report(far, talk, "its links could not be tried")
    reaches |= {label: answer.reached for label, answer in called.items()}
    wiring = wire(
        reaches,
        {label if label in far else HERE for label in serving},
        without_registry={label for label, answer in called.items() if answer.zookeeper_problem},
        members_here=len(far) < len(surveys),
        joiners=bool(cluster.listen),
    )
    links = Links(addresses={label: beacon.address for label, beacon in beacons.items() if label != HERE})
    links.unreachable = {label for label in serving if label in far} - wiring.serving
    cure = (
        f"open {f'ports {cluster.ports}' if cluster.ports else 'a range of ports, named in cluster.ports,'}"
    )
    for label in sorted(links.unreachable):
        where = f" at {beacons[label].address}" if label in beacons else ""
        callers = [k or "this machine" for k in reaches if k != label and label not in reaches[k]]
        why = f"{', '.join(callers) or 'outside machines'} cannot connect to it{where}"
        if far[label].entry.servers or far[label].entry.addr:
            far[label].add_problem(f"{why}; {cure} or correct `addr=`, or write servers=0 on its line")
        links.notices.append(f"{label} gets no server, since {why}")
    lacks, spares = {}, _share_ports({k: machines[k] for k in sorted(wiring.tunnelled)}, listening)
    for label in sorted(wiring.tunnelled):
        missed = [k or "this machine" for k in sorted({HERE, *wiring.serving} - reaches[label] - {label})]
        lacks[label] = f"cannot connect to {', '.join(missed) or f'ZooKeeper at {cluster.zookeeper}'}"
        direct = {beacons[k].address for k in reaches[label] & {HERE, *wiring.serving}}
        if len(spare := spares[label]) < 2:
            far[label].add_problem(f"it {lacks[label]}, and has no ports for a tunnel; widen cluster.ports")
        else:
            links.tunnels[label] = Tunnel(tuple(spare[:-1]), tuple(sorted(direct)))
        links.notices.append(f"{label} {lacks[label]}, so it gets a tunnel through ssh")
    preflight.report(list(surveys.values()))
    # A shared ssh connection keeps a tunnel after its client has gone, so the trial takes another port.
    trials = {label: spares[label][-1] for label in links.tunnels}
    for label, why in _try_tunnels(cluster, {label: far[label] for label in trials}, trials).items():
        far[label].add_problem(
            f"it {lacks[label]}, and a tunnel through ssh does not work ({why}); set "
            f"`AllowTcpForwarding yes` for its sshd, or {cure} between the machines, or name this one with "
            "cluster.address"
        )
    preflight.report(list(surveys.values()))
    return links


def _share_ports(machines: Mapping[str, str], listening: Mapping[str, Listening]) -> dict[str, list[int]]:
    """Deals each machine's spare ports round its labels, since all of them have found the same ones free."""
    shares = {}
    for label, machine in machines.items():
        same = [other for other in machines if machines[other] == machine]
        shares[label] = listening[same[0]].spare_ports[same.index(label) :: len(same)]
    return shares


def _beacons_for(caller: str, beacons: Mapping[str, Beacon]) -> dict[str, Beacon]:
    """Returns the beacons that a host should call. Another machine's loopback is not among them."""
    return {k: beacon for k, beacon in beacons.items() if k == caller or not is_loopback(beacon.address)}


def _try_tunnels(cluster: ClusterSpec, far: Mapping[str, Survey], ports: Mapping[str, int]) -> dict[str, str]:
    """Returns, for each host whose tunnel does not work, what ssh has said."""
    if not far:
        return {}
    with contextlib.closing(BeaconServer("127.0.0.1", cluster.port_range)) as own:
        end = own.beacon.address, own.beacon.port
        routes = {label: with_tunnel(survey.route, ports[label], end) for label, survey in far.items()}
        with _conversation(far, routes, cluster.start_timeout) as talk:
            called = talk.ask({k: Call({HERE: replace(own.beacon, port=ports[k])}) for k in far})
    return {label: talk.last_words(label) for label in far if not (label in called and called[label].reached)}


def _report(far: Mapping[str, Survey], talk: "_Conversation", text: str) -> None:
    for label in talk.silent:
        far[label].add_problem(f"{text}: {talk.last_words(label)}; check its connection, and start again")
    preflight.report(list(far.values()))


class _Conversation:
    """Owns the `reach` program of each host, and what it has printed."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.processes: dict[str, RemoteProcess] = {}
        self.silent: set[str] = set()
        """The hosts that have failed to answer."""
        self._inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._said: dict[str, str] = {}

    def start(self, label: str, route: HostRoute, python: str) -> None:
        def deliver(news: Any) -> None:
            self._inbox.put((label, news))

        self.processes[label] = RemoteProcess(route, Listening | Called, deliver, login_seconds=self._seconds)
        self.processes[label].start(f"exec {quote(python)} -P -m {reach.__name__}")

    def send(self, orders: Mapping[str, Struct]) -> None:
        for label, order in orders.items():
            self.processes[label].send(order)

    def ask(self, orders: Mapping[str, Struct]) -> dict[str, Any]:
        self.send(orders)
        return self.answers()

    def answers(self) -> dict[str, Any]:
        """Waits for one answer from each host, for as long as some host has answered lately."""
        found, due, deadline = {}, set(self.processes), time.monotonic() + self._seconds
        with contextlib.suppress(queue.Empty):
            while due - self.silent:
                label, news = self._inbox.get(timeout=max(0.0, deadline - time.monotonic()))
                if isinstance(news, str):
                    self._said[label] = news.strip()[:300] or self.last_words(label)
                elif isinstance(news, ProcessEnd):
                    self.silent.add(label)
                else:
                    found[label], deadline = news, time.monotonic() + self._seconds
                    due.discard(label)
        self.silent |= due
        return found

    def last_words(self, label: str) -> str:
        return self._said.get(label, "no answer")


@contextlib.contextmanager
def _conversation(
    far: Mapping[str, Survey], routes: Mapping[str, HostRoute], seconds: float
) -> Iterator[_Conversation]:
    """`routes` overrules the hosts' own. No thread is left afterwards, so the caller may fork."""
    talk = _Conversation(seconds)
    try:
        for label, survey in far.items():
            assert survey.facts
            talk.start(label, routes.get(label, survey.route), survey.facts.python)
        yield talk
    finally:
        end_all(talk.processes.values())
        for process in talk.processes.values():
            process.join()
