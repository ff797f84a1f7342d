"""Unix sockets between the workers of a pool, for one view. Unlike ZeroMQ's, they carry file descriptors."""

import contextlib
import hashlib
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence

from pscluster.common.protocol.view import Member

POLL_SECONDS = 0.002
MEETING_SECONDS = 25.0
"""All workers wait for the view while they meet, so one that takes this long will not come."""
MESSAGE_BYTES = 1 << 17


class Disbanded(Exception):
    """A worker of the pool has died or left, or the view has changed. Either way, a new view is coming."""


def _address(member: Member, view: int) -> str:
    """An abstract address is no file, so nothing is left behind."""
    return f"\0pscluster-{hashlib.sha256(member.id.encode()).hexdigest()[:24]}-{view}"


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _process_behind(link: socket.socket) -> int:
    """Any process of the host can bind or call an abstract address, and only a worker may get memory."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", credentials)[0])


class Mesh:
    """Owns a link to each other worker, by its rank in the pool. One thread at a time calls it.

    Every wait raises `Disbanded` once `is_wanted` returns False, and TimeoutError at the meeting's deadline.
    """

    def __init__(self, rank: int, is_wanted: Callable[[], bool]) -> None:
        self.rank, self._is_wanted = rank, is_wanted
        self.links: dict[int, socket.socket] = {}
        self._deadline = time.monotonic() + MEETING_SECONDS
        self._sockets = contextlib.ExitStack()

    def connect(self, members: Sequence[Member], view: int) -> None:
        """Each worker calls those before it, and is called by those after it."""
        with _new_socket() as listener:
            listener.bind(_address(members[self.rank], view))
            listener.listen(len(members))
            for rank in range(self.rank):
                self.links[rank] = self._call(members[rank], view)
            awaited = {member.pid: rank for rank, member in enumerate(members) if rank > self.rank}
            while awaited:
                self._check()
                self._await(listener)
                link = listener.accept()[0]
                if (caller := awaited.pop(_process_behind(link), None)) is None:
                    link.close()
                else:
                    self.links[caller] = self._sockets.enter_context(link)

    def meet(self) -> None:
        """Returns when every worker has made this call."""
        for rank in self.links:
            self.send(rank, b".")
        for link in self.links.values():
            self._await(link)
            self.receive(link)

    def swap(self, descriptor: int, closing: contextlib.ExitStack) -> dict[int, int]:
        """Gives every worker this file descriptor, and returns theirs, which `closing` will close."""
        theirs = {}
        try:
            for link in self.links.values():
                socket.send_fds(link, [b"."], [descriptor])
            for rank, link in self.links.items():
                self._await(link)
                data, descriptors, _, _ = socket.recv_fds(link, 1, 1)
                if not data:
                    raise Disbanded
                if not descriptors:
                    raise OSError("this process may open no more files")
                theirs[rank] = descriptors[0]
                closing.callback(os.close, descriptors[0])
        except ConnectionError:
            raise Disbanded from None
        return theirs

    def send(self, rank: int, data: bytes) -> None:
        try:
            self.links[rank].send(data, socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise Disbanded from None

    def receive(self, link: socket.socket) -> bytes:
        with contextlib.suppress(ConnectionError):
            if data := link.recv(MESSAGE_BYTES):
                return data
        raise Disbanded

    def hang_up(self) -> None:
        """Any thread may call this. It ends a `send` that waits for a frozen worker."""
        for link in self.links.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._sockets.close()

    def _call(self, member: Member, view: int) -> socket.socket:
        link = self._sockets.enter_context(_new_socket())
        link.setblocking(False)  # A listener whose queue is full would hold the call for ever.
        while link.connect_ex(_address(member, view)):  # That worker has yet to hear of the view.
            self._check()
            time.sleep(POLL_SECONDS)
        link.setblocking(True)
        if _process_behind(link) != member.pid:
            raise OSError("another process has taken a worker's socket")
        return link

    def _await(self, end: socket.socket) -> None:
        poller = select.poll()
        poller.register(end, select.POLLIN)
        while not poller.poll(1000 * POLL_SECONDS):
            self._check()

    def _check(self) -> None:
        if not self._is_wanted():
            raise Disbanded
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"another worker did not answer within {MEETING_SECONDS:g} s")
