"""A server's or worker's tie to the job: its session, and its link to whichever coordinator leads."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from pscluster.common.errors import EXIT_STATUS, Ended, JobFailed
from pscluster.common.model.tensors import Floats
from pscluster.common.net import shm
from pscluster.common.net.keys import Keys
from pscluster.common.net.transport import Link, Network, Waker, is_loopback
from pscluster.common.node import NodeConfig
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.view import Member, View
from pscluster.common.registry import open_registry
from pscluster.common.registry.base import GATE, Registry, Terms

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
LEAVE_SECONDS = 25.0
"""A member that was asked to leave exits anyway if handing over makes no progress for this long."""
STILL_WAITING = "before it goes, it waits for"
REMIND_SECONDS = 8.0


class Reminder:
    """Logs now and then why a member is slow to exit, which keeps `ps-node` from killing it."""

    def __init__(self) -> None:
        self._told_at: float | None = None

    def tell(self, what: str) -> None:
        now = time.monotonic()
        self._told_at = self._told_at or now
        if now - self._told_at > REMIND_SECONDS:
            self._told_at = now
            log.info("%s %s", STILL_WAITING, what)


class MemberLink:
    """Owns a server's or worker's session in the registry, and its link to the coordinator that leads.

    Only one thread may call it, apart from `leave`. Making one waits for a coordinator, up to a deadline.
    """

    def __init__(self, config: NodeConfig) -> None:
        self.config = config
        keys, detour = Keys(config.secret, config.job_id), None
        if config.registry.startswith(GATE):
            from pscluster.common.net.detour_process import DetourProcess

            detour = DetourProcess(config.registry, keys, config.direct)
        self.waker = Waker()
        self._changed = threading.Event()
        self._registry = self._open(keys, config.session_timeout)
        self.terms = self._await_terms()
        if self.terms.session_timeout != config.session_timeout:
            self._registry.close()
            self._registry = self._open(keys, self.terms.session_timeout)
        self._registry.register(config.id)
        self.network = Network(
            config.id, keys, encrypt=self.terms.encrypt, link_timeout=self.terms.link_timeout
        )
        self.network.ports = self.terms.ports
        if detour:
            self.network.detour, detour.link_timeout = detour, self.terms.link_timeout
        self.segment: shm.SharedSegment | None = None
        domain = ""
        if self.terms.shared_memory:
            try:
                domain, self.segment = shm.memory_domain(config.host), shm.SharedSegment(config.id)
            except OSError as error:
                log.warning("cannot share memory (%s), so sockets are used within this host too", error)
        path = self.segment.path if self.segment else ""
        who = config.id, config.name, config.role, config.host, os.getpid(), config.device
        self.member = Member(*who, "", domain, path, self.network.threads)
        self.link: Link | None = None
        self._lane: Link | None = None
        """Carries the `BULK` messages, unless the coordinator is on loopback, where nothing queues."""
        self._leader = ""
        self._ready: m.Ready | None = None
        self._leave_by: float | None = None
        self._leave_sent, self._reminder = False, Reminder()
        self._in_touch = time.monotonic()
        self._ended_at: float | None = None

    def _open(self, keys: Keys, timeout: float) -> Registry:
        def on_change() -> None:
            self._changed.set()
            self.waker.wake()

        return open_registry(self.config.registry, self.config.job_id, keys, timeout, on_change)

    def _await_terms(self) -> Terms:
        began = told = time.monotonic()
        while (leader := self._registry.leader) is None:
            now = time.monotonic()
            reason = self._registry.problem or f"job {self.config.job_id} has no coordinator yet"
            if self._registry.ended:
                raise Ended(0, "the job has ended")
            if now - began > self.config.start_timeout:
                raise JobFailed(f"gave up after {self.config.start_timeout:g} s: {reason}")
            if now - told > max(5, told - began):
                log.warning("waiting: %s", reason)
                told = now
            self._changed.wait(0.25)
            self._changed.clear()
        return leader.terms

    @property
    def connected(self) -> bool:
        return self.link is not None and self.link.connected

    @property
    def links(self) -> list[Link]:
        return [link for link in (self.link, self._lane) if link]

    def declare(self, ready: m.Ready) -> None:
        if self.config.role == "server":
            self._registry.register(self.config.id, self.member.endpoint)
        self._ready = ready
        self.send(ready)

    def leave(self) -> None:
        """Asks the coordinator to let this member go. A signal handler may call it."""
        self._leave_by = self._leave_by or time.monotonic() + LEAVE_SECONDS
        self.waker.wake()

    def stay_for(self, what: str) -> None:
        """Gives a member that is leaving more time, because it still waits for `what`."""
        if self._leave_by is not None:
            self._leave_by = time.monotonic() + LEAVE_SECONDS
            self._reminder.tell(what)

    def send(self, message: m.Message, arrays: Sequence[Floats] = ()) -> None:
        """Sends to the coordinator.

        If the link is broken, the message is lost, and the view change that follows the next `Hello` makes up
        for that.
        """
        if link := self._lane if self._lane and isinstance(message, m.BULK) else self.link:
            link.send(message, arrays)

    def receive(self, news: set[Any]) -> Iterator[tuple[m.Message, list[Floats]]]:
        """Yields the coordinator's messages. Raises `Ended` for one that tells this member to exit."""
        for message, arrays in chain(*(link.receive() for link in self.links if link.socket in news)):
            if isinstance(message, m.Stop):
                raise Ended(EXIT_STATUS[message.outcome], f"the job has ended: {message.outcome}")
            if isinstance(message, m.Dismiss):
                raise Ended(message.status, message.reason, restart=message.status == 1)
            if self.link and not self._lane and (self.network.detour or not is_loopback(self.link.endpoint)):
                self._lane = Link(self.network, self.link.endpoint, "bulk")  # `Hello` has come through.
            if isinstance(message, m.Stored | m.Read):
                self.stay_for("the model to be written to disk")
            yield message, arrays

    def maintain(self, busy: bool) -> None:
        """Connects to a new leader. Raises `JobFailed` if there is none for too long, unless steps go on."""
        now, leader = time.monotonic(), self._registry.leader
        for link in self.links:
            link.check()
        broken = self.link is None or any(link.broken for link in self.links)
        unread = self.link is not None and self.link.socket.poll(0)  # A last `Stop` may be among them.
        if leader and not unread and (broken or leader.id != self._leader):
            self._connect(leader.id, leader.endpoint)
        if self._registry.ended:
            self._ended_at = self._ended_at or now
            if now - self._ended_at > 1:
                raise Ended(0, "the job has ended")
        if busy or (leader and self.connected):
            self._in_touch = now
        elif now - self._in_touch > self.terms.recovery_timeout:
            detail = f"; {self._registry.problem}" if self._registry.problem else ""
            raise JobFailed(f"no coordinator for {self.terms.recovery_timeout:g} s{detail}")
        if self._leave_by is not None:
            if not self.connected or now > self._leave_by:
                raise Ended(0, "it was asked to leave, and did not wait for the coordinator")
            if not self._leave_sent:
                self._leave_sent = True
                self.send(m.Leave())

    def _connect(self, leader: str, endpoint: str) -> None:
        for link in self.links:
            link.close()
        self.link, self._lane = Link(self.network, endpoint, "control"), None
        self._leader, self._leave_sent = leader, False
        self.send(m.Hello(self.member, self.config.note if self._ready is None else ""))
        if self._ready:
            self.send(self._ready)

    def close(self) -> None:
        self._registry.close()
        self.network.close()


class Peers:
    """Owns a member's links to the servers of its view, and a worker's link to its team's lead."""

    def __init__(self, network: Network, me: Member) -> None:
        self._network, self._me = network, me
        self.links: dict[str, Link] = {}
        self._endpoints: dict[str, str] = {}
        self._reported: set[str] = set()
        self._view, self._lead = 0, ""

    def enter(self, view: View) -> None:
        """Closes broken links, and with them whatever was queued for an old view.

        A member that has missed a view closes all. If it was cut off, TCP may wait for seconds before it
        tries them again, or give them up in the new view, and the member would be blamed for that.
        """
        if view.number > self._view:
            was_away = 0 < self._view < view.number - 1
            self._view, self._reported = view.number, set()
            called = [seat.member for seat in view.servers]
            if self._me.role == "worker":
                called.append(view.team(self._me)[0])
                self._lead = called[-1].id
            self._endpoints = {member.id: member.endpoint for member in called}
            for peer, link in list(self.links.items()):
                link.check()
                if link.broken or was_away or peer not in self._endpoints:
                    self.links.pop(peer).close()

    def add(self, servers: Sequence[Member]) -> None:
        """Makes these servers reachable until the next view, as a probe before the first one needs."""
        self._endpoints |= {server.id: server.endpoint for server in servers}

    def __contains__(self, peer: str) -> bool:
        return peer in self._endpoints

    def link(self, peer: str) -> Link:
        if peer not in self.links:
            self.links[peer] = Link(self._network, self._endpoints[peer], local=peer == self._lead)
        return self.links[peer]

    def breaks(self, news: set[Any]) -> list[m.Broken]:
        """Returns a report for each link that has broken since the last call."""
        for link in self.links.values():
            if link.monitor in news or not link.connected:
                link.check()
        fresh = [peer for peer, link in self.links.items() if link.broken and peer not in self._reported]
        self._reported.update(fresh)
        return [m.Broken(self._view, peer) for peer in fresh]
