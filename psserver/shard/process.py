"""A server process: the sockets and the clock around a `Shard`."""

import signal
import time
from typing import Any

from msgspec.structs import replace

from pscluster.common.member_link import BEAT_SECONDS, MemberLink, Peers
from pscluster.common.model.tensors import Floats
from pscluster.common.net import shm
from pscluster.common.net.outboxes import Outboxes
from pscluster.common.net.transport import Listener, wait
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Refused
from pscluster.common.registry import address_towards
from pscluster.common.tables.memory import Allowance
from pscluster.common.tables.terms import Limits
from pscluster.psserver.shard.machine import Shard


class ServerProcess:
    """Owns a server's sockets. Its one thread passes each message to the `Shard`, and sends the answers."""

    def __init__(self, config: NodeConfig, on_progress: OnProgress) -> None:
        shm.keep_freed_memory()
        self._member_link = member_link = MemberLink(config)
        self._network = member_link.network
        address = config.address or address_towards(config.registry)
        self._listener = Listener(self._network, address, config.port, bind=config.bind)
        self._me = member_link.member = replace(member_link.member, endpoint=self._listener.endpoint)
        self._peers = Peers(self._network, self._me)
        self._allowance = Allowance()
        self._shard = Shard(self._me, member_link.segment, Limits(self._allowance))
        self._on_progress = on_progress
        self._outboxes = Outboxes(self._me)
        self._moved = 0
        """Messages that have come from workers and other servers."""
        self._shared_in = self._shared_out = 0
        """Bytes that have passed through shared memory, which the sockets' counts miss."""
        self._busy = 0.0
        member_link.declare(m.Ready())

    def run(self) -> None:
        """Ends by raising `Ended` or `JobFailed`."""
        member_link, listener = self._member_link, self._listener
        signal.signal(signal.SIGTERM, lambda *_: member_link.leave())
        next_beat, moved_at_beat = 0.0, 0
        news: set[Any] = set()
        try:
            while True:
                now = time.monotonic()
                for message, arrays in member_link.receive(news):
                    self._handle(COORDINATOR, message, arrays)
                if listener.socket in news:
                    for sender, message, arrays in listener.receive():
                        self._moved += 1
                        self._handle(sender if sender != COORDINATOR else "", message, arrays)
                if news != {listener.socket} or now >= next_beat:
                    listener.lost()
                    for report in self._peers.breaks(news):
                        member_link.send(report)
                    member_link.maintain(busy=self._moved != moved_at_beat)
                if now >= next_beat:
                    self._beat(stepped=self._moved != moved_at_beat)
                    next_beat, moved_at_beat = now + BEAT_SECONDS, self._moved
                self._busy += time.monotonic() - now
                links = [*self._peers.links.values(), *member_link.links]
                news = wait([listener, *links], member_link.waker, next_beat - time.monotonic())
        finally:
            member_link.close()

    def _beat(self, stepped: bool) -> None:
        shard, network = self._shard, self._network
        if shard.stepper and (stepped or not shard.steps):
            self._on_progress(min(shard.steps, default=None))
        if self._member_link.connected:
            tables = shard.keeper.figures() if shard.keeper else ()
            beat = m.Beat(
                "serving" if shard.stepper else "restoring" if shard.view else "ready",
                min(shard.steps, default=0),
                moved=self._moved + network.paths.arrivals,
                bytes_held=shard.store.bytes_held + sum(size for _, size in tables) if shard.store else 0,
                bytes_received=network.bytes_received + self._shared_in,
                bytes_sent=network.bytes_sent + self._shared_out,
                refused=network.refused,
                busy=self._busy,
                tables=tables,
            )
            self._member_link.send(beat)

    def _handle(self, sender: str, message: m.Message, arrays: list[Floats]) -> None:
        if isinstance(message, m.Welcome):
            if sender == COORDINATOR:
                self._allowance.set_limit(message.job)
            return
        if isinstance(message, m.Fetch | m.FetchRows):
            self._member_link.stay_for("another server to copy its chunks")
        shard, before = self._shard, self._shard.view
        try:
            if isinstance(message, m.Push) and not arrays and sender in self._outboxes and shard.store:
                arrays = self._outboxes.read(sender, message, shard.store.payloads)
                self._shared_in += sum(array.nbytes for array in arrays)
            sends = shard.handle(sender, message, arrays)
        except Refused as why:
            return self._network.refuse(why)
        except OSError:
            if not isinstance(message, m.Push):
                raise
            return self._member_link.send(m.Broken(message.view, sender))
        if shard.view and shard.view is not before:
            self._peers.enter(shard.view)
            self._outboxes.enter(shard.view)
        if isinstance(message, m.Part) and shard.stepper:
            shm.return_freed_memory()  # The first version comes with no window, so all of it may have queued.
        for to, reply, lent in sends:
            if to == COORDINATOR:
                if isinstance(reply, m.RowsSaved):  # The last status then has the final figures.
                    self._beat(stepped=False)
                self._member_link.send(reply, lent)
            elif to in self._peers:
                self._peers.link(to).send(reply, lent)
            else:
                self._listener.send(to, reply, lent)
                if isinstance(reply, m.Values) and not lent and reply.form == "whole" and shard.store:
                    self._shared_out += 4 * sum(map(shard.store.plan.length, reply.chunks))
