"""A worker's network thread. It owns the sockets, so pushes, replies and beats go on during compute."""

import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from pscluster.common.errors import Ended
from pscluster.common.member_link import BEAT_SECONDS, MemberLink, Peers
from pscluster.common.model.tensors import Floats
from pscluster.common.net.outboxes import Outboxes
from pscluster.common.net.transport import Link, Listener, Received, wait
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.worker.protocol.exchange import Exchange
from pscluster.worker.runtime.local_shard import Holder

if TYPE_CHECKING:
    from pscluster.worker.protocol.lookups import Answer, Lookups

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.05
"""Finished steps are reported at most so often."""
QUIET_SECONDS = 0.25
MAX_UNREPORTED, MAX_IN_A_BEAT = 100_000, 5000
HUNG_SECONDS = 2.0


class Arrived(NamedTuple):
    """Chunks of version `step` are in place; with `complete`, all are."""

    view: int
    step: int
    chunks: Sequence[int]
    complete: bool
    form: m.Form = "whole"
    handout: m.Handout | None = None


class Order(NamedTuple):
    """A message from the coordinator."""

    message: m.Message
    arrays: list[Floats]


News = Arrived | Order | BaseException


class Channel:
    """The computing thread gives it work through `post`, and hears from it through `inbox`."""

    def __init__(self, attendance: MemberLink) -> None:
        self.attendance = attendance
        self._listener = Listener(attendance.network, "127.0.0.1") if attendance.segment else None
        """For the other workers of this host, should this one come to lead them."""
        if self._listener:
            attendance.member = replace(attendance.member, endpoint=self._listener.endpoint)
        self.peers = Peers(attendance.network, attendance.member)
        self._outboxes = Outboxes(attendance.member)
        self._early: list[Received] = []
        """What the team has sent in a view that this worker has yet to enter."""
        self.inbox: queue.SimpleQueue[News] = queue.SimpleQueue()
        self.exchange: Exchange | None = None
        self.solo: Holder | None = None
        self.lookups: Lookups | None = None
        self.answers: queue.SimpleQueue[Answer | BaseException] = queue.SimpleQueue()
        self.tables: tuple[tuple[int, int], ...] = ()
        """The figures of a worker that holds the tables itself."""
        self.announce_each = False
        """Whether `inbox` hears of every chunk, or only of complete versions."""
        self.quiet = False
        """Whether to wake less often, since each time takes the GIL from a thread that feeds a GPU."""
        self.state, self.step = "starting", 0
        self.records: deque[m.StepRecord] = deque(maxlen=MAX_UNREPORTED)
        self.logs: deque[m.Logged] = deque(maxlen=MAX_UNREPORTED)
        self._work: deque[Callable[[], Iterable[Send]]] = deque()
        self.newest_view = self._entered = self._moved = 0
        self._beat_at = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="channel", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def post(self, work: Callable[[], Iterable[Send]]) -> None:
        """Runs `work` on the network thread, and sends what it returns."""
        self._work.append(work)
        self.attendance.waker.wake()

    def close(self) -> None:
        self._closing.set()
        self.attendance.waker.wake()
        self._thread.join()

    def activate(self, order: m.Activate) -> list[Send]:
        """To be posted once the view's shared memory is mapped."""
        view = order.next
        if view.number != self.newest_view or self.exchange is None:
            return []
        self.peers.enter(view)
        self._outboxes.enter(view)
        pulls = self.exchange.activate(view, order.stamp)
        present = [chunk for chunk in self.exchange.chunks if chunk not in self.exchange.missing]
        self.inbox.put(Arrived(view.number, order.stamp.step, present, not self.exchange.missing))
        self._entered, early, self._early = view.number, self._early, []
        for received in early:
            self._take_from_team(received)
        return pulls

    def flush(self) -> list[Send]:
        """A beat, with the steps that have not been reported. They wait while no coordinator listens."""
        self._beat_at = time.monotonic()
        if not self.attendance.connected:
            return []
        records = tuple(self.records.popleft() for _ in range(min(len(self.records), MAX_IN_A_BEAT)))
        logs = tuple(self.logs.popleft() for _ in range(min(len(self.logs), MAX_IN_A_BEAT)))
        refused = self.attendance.network.refused
        beat = m.Beat(
            self.state, self.step, records, self._moved, refused=refused, logs=logs, tables=self.tables
        )
        return [Send(COORDINATOR, beat)]

    def _run(self) -> None:
        try:
            self._loop()
        except BaseException as error:
            self.inbox.put(error)
            self.answers.put(error)
            if isinstance(error, Ended) and error.restart:
                self._end_if_hung(error)
        finally:
            self.attendance.close()

    def _end_if_hung(self, why: Ended) -> None:
        if not self._closing.wait(HUNG_SECONDS):
            log.error("%s", why)
            os._exit(why.status)

    def _loop(self) -> None:
        attendance = self.attendance
        news: set[Any] = set()
        tended_at, moved = 0.0, 0
        while not self._closing.is_set():
            control = attendance.link
            if control and control.socket in news:
                for message, arrays in attendance.receive():
                    self._take_order(message, arrays)
            for peer, link in list(self.peers.links.items()):
                for message, arrays in link.receive() if link.socket in news else ():
                    self._take_reply(peer, message, arrays)
            if self._listener and self._listener.socket in news:
                for received in self._listener.receive():
                    self._take_from_team(received)
            if self._listener and self._listener.monitor in news:
                self._listener.lost()
            posted = bool(self._work)
            while self._work:
                self._send(self._work.popleft()())
            if self.lookups and (answer := self.lookups.take()):
                self.answers.put(answer)
            for report in self.peers.breaks(news):
                attendance.send(report)
            now = time.monotonic()
            woken = attendance.waker.descriptor in news and not posted
            if woken or now - tended_at > REPORT_SECONDS or (control and control.monitor in news):
                if self.solo and self.state in m.BUSY:
                    attendance.stay_for("its step to end, so that the model can be saved")
                attendance.maintain(busy=self.state in m.BUSY or self._moved != moved)
                tended_at, moved = now, self._moved
            if now - self._beat_at >= (REPORT_SECONDS if self.records or self.logs else BEAT_SECONDS):
                self._send(self.flush())
            ends: list[Link | Listener | None] = [*self.peers.links.values(), attendance.link, self._listener]
            seconds = QUIET_SECONDS if self.quiet else REPORT_SECONDS
            news = wait([end for end in ends if end], attendance.waker, seconds)

    def _send(self, sends: Iterable[Send]) -> None:
        for to, message, arrays in sends:
            if to == COORDINATOR:
                self.attendance.send(message, arrays)
            elif to in self.peers:
                self.peers.link(to).send(message, arrays)
            elif self._listener:
                self._listener.send(to, message, arrays)

    def _take_order(self, message: m.Message, arrays: list[Floats]) -> None:
        # A lone worker's checkpoint goes on during a long step. Only tables are not copied for it.
        if isinstance(message, m.Stored) and (solo := self.solo) and not solo.tables:
            return self._send(solo.handle(message, arrays))
        if isinstance(message, m.Activate):
            if message.next.number <= self.newest_view:
                return
            self.newest_view = message.next.number
            if self.exchange:  # Nothing may be written to the weights while they are mapped anew.
                self.exchange.pause()
        # The computing thread may be waiting for rows, and obeys nothing until it has them.
        if self.lookups and isinstance(message, m.Seed):
            self.lookups.enter(None)
        elif self.lookups and isinstance(message, m.Activate) and not message.next.solo:
            self.peers.enter(message.next)
            self._send(self.lookups.enter(message.next))
        self.inbox.put(Order(message, arrays))

    def _take_from_team(self, received: Received) -> None:
        sender, message, arrays = received
        if not isinstance(message, m.Push | m.Pull):
            return self.attendance.network.refuse(f"an unexpected {type(message).__name__}")
        if message.view > self._entered:
            return self._early.append(received)
        if isinstance(message, m.Push) and self.exchange and sender in self._outboxes:
            try:
                arrays = self._outboxes.read(sender, message, self.exchange.payloads)
            except OSError:
                return self.attendance.send(m.Broken(message.view, sender))
        self._take_reply(sender, message, arrays)

    def _take_reply(self, peer: str, message: m.Message, arrays: list[Floats]) -> None:
        exchange = self.exchange
        if exchange is None:
            return
        self._moved += 1
        missing = len(exchange.missing)
        try:
            if self.lookups and isinstance(message, m.Rows):
                return self.lookups.handle(peer, message, arrays)
            self._send(exchange.handle(peer, message, arrays))
        except Refused as why:
            return self.attendance.network.refuse(why)
        fresh = len(exchange.missing) < missing
        if isinstance(message, m.Values) and fresh and (self.announce_each or not exchange.missing):
            view, step, chunks = message.view, message.step, message.chunks
            chunks = chunks if chunks[0] in exchange.chunks else ()
            self.inbox.put(Arrived(view, step, chunks, not exchange.missing, message.form, message.handout))
