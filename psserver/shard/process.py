"""A server process: the sockets and the clock around a `Shard`."""

import signal
import time
from typing import Any

from msgspec.structs import replace

from pscluster.common.member_link import BEAT_SECONDS, Attendance, Peers
from pscluster.common.model.tensors import Floats
from pscluster.common.net import shm
from pscluster.common.net.transport import Listener, wait
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Refused
from pscluster.common.protocol.payload import Outboxes
from pscluster.common.registry import address_towards
from pscluster.common.tables.memory import Allowance
from pscluster.common.tables.terms import Limits
from pscluster.psserver.shard.machine import Shard


class Server:
    def __init__(self, config: NodeConfig, on_progress: OnProgress) -> None:
        shm.keep_freed_memory()
        self._attendance = attendance = Attendance(config)
        self._network = attendance.network
        address = config.address or address_towards(config.registry)
        self._listener = Listener(self._network, address, config.port, bind=config.bind)
        self._me = attendance.member = replace(attendance.member, endpoint=self._listener.endpoint)
        self._peers = Peers(self._network, self._me)
        self._allowance = Allowance()
        self._shard = Shard(self._me, attendance.segment, Limits(self._allowance))
        self._on_progress = on_progress
        self._outboxes = Outboxes(self._me)
        self._moved = self._shared_in = self._shared_out = 0
        self._busy = 0.0
        attendance.declare(m.Ready())

    def run(self) -> None:
        """Ends by raising `Ended` or `JobFailed`."""
        attendance, listener = self._attendance, self._listener
        signal.signal(signal.SIGTERM, lambda *_: attendance.leave())
        next_beat, moved_at_beat = 0.0, 0
        news: set[Any] = set()
        try:
            while True:
                now = time.monotonic()
                if attendance.link and attendance.link.socket in news:
                    for message, arrays in attendance.receive():
                        self._handle(COORDINATOR, message, arrays)
                if listener.socket in news:
                    for sender, message, arrays in listener.receive():
                        self._moved += 1
                        self._handle(sender if sender != COORDINATOR else "", message, arrays)
                if news != {listener.socket} or now >= next_beat:
                    listener.lost()
                    for report in self._peers.breaks(news):
                        attendance.send(report)
                    attendance.maintain(busy=self._moved != moved_at_beat)
                if now >= next_beat:
                    self._beat(stepped=self._moved != moved_at_beat)
                    next_beat, moved_at_beat = now + BEAT_SECONDS, self._moved
                self._busy += time.monotonic() - now
                links = [*self._peers.links.values(), *filter(None, [attendance.link])]
                news = wait([listener, *links], attendance.waker, next_beat - time.monotonic())
        finally:
            attendance.close()

    def _beat(self, stepped: bool) -> None:
        shard, network = self._shard, self._network
        if shard.rounds and (stepped or not shard.steps):
            self._on_progress(min(shard.steps, default=None))
        if self._attendance.connected:
            tables = shard.keeper.figures() if shard.keeper else ()
            beat = m.Beat(
                "serving" if shard.rounds else "restoring" if shard.view else "ready",
                min(shard.steps, default=0),
                moved=self._moved,
                bytes_held=shard.store.bytes_held + sum(size for _, size in tables) if shard.store else 0,
                bytes_received=network.bytes_received + self._shared_in,
                bytes_sent=network.bytes_sent + self._shared_out,
                refused=network.refused,
                busy=self._busy,
                tables=tables,
            )
            self._attendance.send(beat)

    def _handle(self, sender: str, message: m.Message, arrays: list[Floats]) -> None:
        if isinstance(message, m.Welcome):
            if sender == COORDINATOR:
                self._allowance.set_limit(message.job)
            return
        shard, before = self._shard, self._shard.view
        try:
            if isinstance(message, m.Push) and not arrays and sender in self._outboxes:
                arrays = self._outboxes.read(sender, message, shard.payloads)
                self._shared_in += sum(array.nbytes for array in arrays)
            sends = shard.handle(sender, message, arrays)
        except Refused as why:
            return self._network.refuse(why)
        except OSError:
            if not isinstance(message, m.Push):
                raise
            return self._attendance.send(m.Broken(message.view, sender))
        if shard.view and shard.view is not before:
            self._peers.enter(shard.view)
            self._outboxes.enter(shard.view)
        if isinstance(message, m.Part) and shard.rounds:
            shm.return_freed_memory()  # The first version comes with no window, so all of it may have queued.
        for to, reply, lent in sends:
            if to == COORDINATOR:
                if isinstance(reply, m.RowsSaved):  # The last status then has the final figures.
                    self._beat(stepped=False)
                self._attendance.send(reply, lent)
            elif to in self._peers:
                self._peers.link(to).send(reply, lent)
            else:
                self._listener.send(to, reply, lent)
                if isinstance(reply, m.Values) and not lent and reply.form == "whole":
                    self._shared_out += 4 * sum(map(shard.plan.length, reply.chunks))
