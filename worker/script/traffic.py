"""Measures whether a script's download is moving, whichever library or program does the work."""

import contextlib
import os
import socket
import struct

import psutil

_TCP_BYTES_RECEIVED = struct.Struct("=128xQ")
"""The place of `tcpi_bytes_received` in Linux's `tcp_info`."""


class Traffic:
    """Counts what the script's connections have received, and what its process and their children wrote."""

    def __init__(self) -> None:
        self._connections: dict[int, int] = {}
        """The descriptors by inode. TLS replaces a socket's object, and keeps both of these."""
        self._counts: dict[tuple[str, int], int] = {}

    def watch(self, connection: socket.socket) -> None:
        self._connections[os.fstat(connection.fileno()).st_ino] = connection.fileno()

    def open_connections(self) -> dict[int, int]:
        for inode, descriptor in list(self._connections.items()):
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    continue
            self._connections.pop(inode, None)
        return dict(self._connections)

    def new_bytes(self) -> int:
        """Returns the count since the last call."""
        counts, me = {}, psutil.Process()
        for process in (me, *me.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError, AttributeError):  # A kernel may keep no counts.
                counts["written", process.pid] = process.io_counters().write_chars
        for inode, descriptor in self.open_connections().items():
            with (
                contextlib.suppress(OSError, struct.error),
                # With a default timeout, a plain copy would switch the script's socket to non-blocking.
                socket.socket(
                    type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(descriptor)
                ) as copy,
            ):
                facts = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES_RECEIVED.size)
                (counts["received", inode],) = _TCP_BYTES_RECEIVED.unpack(facts)
        before, self._counts = self._counts, counts
        return sum(max(count - before.get(key, 0), 0) for key, count in counts.items())


def is_open(path: str) -> bool:
    """Returns whether this process has the file open."""
    real = os.path.realpath(path)
    return any(file.path == real for file in psutil.Process().open_files())
