"""A worker's network thread. It owns the sockets, so pushes, replies and beats go on during compute."""

import logging
import os
import queue
import threading
import time
from collections import deque
from typing import Any

from msgspec.structs import replace

from pscluster.common.errors import Ended
from pscluster.common.member_link import BEAT_SECONDS, MemberLink, Peers
from pscluster.common.net.outboxes import Outboxes
from pscluster.common.net.transport import Link, Listener, wait
from pscluster.common.process.vigil import Vigil
from pscluster.common.protocol.messages import (
    AWAITING_DOWNLOAD,
    COORDINATOR,
    DOWNLOADING,
    Assignment,
    Pong,
    Probe,
    Send,
)
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.heartbeat import REPORT_SECONDS, BeatNow, Heartbeat, Progress
from pscluster.worker.protocol.link_meter import LinkMeter
from pscluster.worker.protocol.machine import Worker

log = logging.getLogger(__name__)

HUNG_SECONDS = 2.0
"""A worker that is told to restart exits by force if its computing thread has not stopped after so long."""
STANDSTILL_SECONDS = 0.6
"""A round of the loop takes longer only if the thread has stood still. Nobody is left out for less."""
OUTSIDE_LOOP = ("starting", DOWNLOADING, AWAITING_DOWNLOAD, "finishing")
"""In these states `step_timeout` does not limit a call that holds the GIL."""


class NetworkThread:
    """Owns the sockets, the protocol machine and the heartbeat, and turns messages into events and back.

    Other threads reach it through queues alone: they `post` to it, and read `tasks`, `answers` and
    `assignments`. When the thread ends, each of those gets the exception that ended it.
    """

    def __init__(self, member_link: MemberLink) -> None:
        self._member_link = member_link
        self._listener = Listener(member_link.network, "127.0.0.1") if member_link.segment else None
        """The other workers of this host call here, should this one come to lead them."""
        if self._listener:
            member_link.member = replace(member_link.member, endpoint=self._listener.endpoint)
        self._peers = Peers(member_link.network, member_link.member)
        self._machine = Worker(member_link.member, Outboxes(member_link.member), time.monotonic)
        self._heartbeat = Heartbeat()
        self._meter = LinkMeter(member_link.member, time.monotonic)
        self._moved = self._moved_when_tended = 0
        """Counts the messages from servers and workers."""
        self._beat_at = self._tended_at = 0.0
        self._round_at, self._stood_still_at = time.monotonic(), 0.0
        self._posted: deque[e.Posted] = deque()
        self.tasks: queue.SimpleQueue[e.Task | BaseException] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[e.Answered | BaseException] = queue.SimpleQueue()
        self.assignments: queue.SimpleQueue[Assignment | BaseException] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="network", daemon=True)
        self._thread.start()

    def post(self, item: e.Posted) -> None:
        """Any thread may call this. Items are handled in the order in which they were posted."""
        self._posted.append(item)
        if not isinstance(item, Progress):
            self._member_link.waker.wake()

    def beat_now(self) -> None:
        """Waits until a beat has left, so that the caller may then keep the GIL."""
        sent = threading.Event()
        self.post(BeatNow(sent.set))
        if self._thread.is_alive():
            sent.wait(STANDSTILL_SECONDS)

    def stood_still_since(self, moment: float) -> bool:
        """Whether the process may have been frozen since then. Any thread may call this."""
        return time.monotonic() - self._round_at > STANDSTILL_SECONDS or self._stood_still_at > moment

    def close(self) -> None:
        self._closing.set()
        self._member_link.waker.wake()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._loop()
        except BaseException as error:
            self.tasks.put(error)
            self.answers.put(error)
            self.assignments.put(error)
            if isinstance(error, Ended) and error.restart and not self._closing.wait(HUNG_SECONDS):
                log.error("%s", error)
                os._exit(error.status)
        finally:
            Vigil.sign(None)
            self._member_link.close()

    def _loop(self) -> None:
        member_link = self._member_link
        news: set[Any] = set()
        while not self._closing.is_set():
            self._receive(news)
            had_events = self._take_posted()
            for report in self._peers.breaks(news):
                member_link.send(report)
            now = time.monotonic()
            if now - self._round_at > STANDSTILL_SECONDS:
                self._stood_still_at = now
            self._round_at = now
            # A signal or a change in the registry wakes the thread without posting anything.
            woken = member_link.waker.descriptor in news and not had_events
            changed = any(link.monitor in news for link in member_link.links)
            if woken or changed or now - self._tended_at > REPORT_SECONDS:
                self._tend(now)
            if now - self._beat_at >= (REPORT_SECONDS if self._heartbeat.has_reports else BEAT_SECONDS):
                self._beat()
            ends: list[Link | Listener | None] = [
                *self._peers.links.values(),
                *member_link.links,
                self._listener,
            ]
            news = wait([end for end in ends if end], member_link.waker, self._heartbeat.sleep_seconds)

    def _receive(self, news: set[Any]) -> None:
        listener = self._listener
        for message, arrays in self._member_link.receive(news):
            if isinstance(message, Probe):
                self._peers.add(message.servers)
                self._send(*self._meter.probe(message))
            else:
                self._feed(e.Ordered(message, arrays))
        for peer, link in list(self._peers.links.items()):
            if link.socket in news:
                for message, arrays in link.receive():
                    self._send(*self._meter.received(peer, message))
                    if not isinstance(message, Pong):
                        self._moved += 1
                        self._feed(e.Replied(peer, message, arrays))
        if listener and listener.socket in news:
            for received in listener.receive():
                self._moved += 1
                self._feed(e.Called(*received))
        if listener and listener.monitor in news:
            listener.lost()

    def _take_posted(self) -> bool:
        """Returns whether any of the items was one that wakes the thread."""
        had_events = False
        while self._posted:
            item = self._posted.popleft()
            if isinstance(item, Progress):
                self._heartbeat.note(item)
                continue
            had_events = True
            if isinstance(item, BeatNow):
                self._beat()
                item.when_sent()
            else:
                self._feed(item)
        return had_events

    def _feed(self, event: e.Event) -> None:
        for effect in self._machine.handle(event):
            match effect:
                case Send():
                    self._send(*self._meter.sending(effect), effect)
                case e.Answered():
                    self.answers.put(effect)
                case Assignment():
                    self.assignments.put(effect)
                case e.Connect():
                    self._peers.enter(effect.view)
                    self._meter.enter(effect.view)
                case e.Declare():
                    self._member_link.declare(effect.ready)
                case e.Refusal():
                    self._member_link.network.refuse(effect.why)
                case _:
                    self.tasks.put(effect)

    def _send(self, *sends: Send) -> None:
        for to, message, arrays in sends:
            if to == COORDINATOR:
                self._member_link.send(message, arrays)
            elif to in self._peers:
                self._peers.link(to).send(message, arrays)
            elif self._listener:
                self._listener.send(to, message, arrays)

    def _tend(self, now: float) -> None:
        """Follows the coordinator that leads, and raises if a deadline has passed."""
        busy = self._heartbeat.busy
        if busy and self._machine.has_state:
            self._member_link.stay_for("its step to end, so that the model can be saved")
        self._member_link.maintain(busy=busy or self._moved != self._moved_when_tended)
        self._tended_at, self._moved_when_tended = now, self._moved

    def _beat(self) -> None:
        """Sends a beat. While no coordinator listens, the steps that it would report are kept."""
        self._beat_at, in_loop = time.monotonic(), False
        if self._member_link.connected:
            network = self._member_link.network
            beat = self._heartbeat.beat(self._moved + network.paths.arrivals, network.refused)
            self._member_link.send(replace(beat, transfers=self._meter.take()))
            in_loop = beat.state not in OUTSIDE_LOOP
        Vigil.sign(self._member_link.terms.step_timeout if in_loop else None)
