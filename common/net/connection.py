"""What Linux's kernel knows of one TCP connection. It keeps counting while no Python code runs."""

import socket
import struct
from typing import NamedTuple

PULSE_SECONDS = 0.1
"""ZeroMQ's own thread, which needs no GIL, sends a ping to the coordinator this often."""
_SO_COOKIE = 57
_TCP_INFO = struct.Struct("=52xI12xII16xI24xQQ12xII")


class Facts(NamedTuple):
    """Some fields of `tcp_info`, under the kernel's names. Round trips are in microseconds."""

    last_data_recv: int
    """Milliseconds since data last came."""
    rtt: int
    rttvar: int
    rcv_rtt: int
    bytes_acked: int
    bytes_received: int
    min_rtt: int
    data_segs_in: int
    """Packets with data, even those that wait behind a lost one."""


class Connection:
    """Looks at a connection whose descriptor another owns, and may close at any time."""

    def __init__(self, descriptor: int, port: int) -> None:
        """Raises OSError unless the connection has `port` at one end, or if the kernel is not Linux."""
        self.socket = _Borrowed(fileno=descriptor)
        self._cookie = self.socket.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8)
        here, there = self.socket.getsockname(), self.socket.getpeername()
        self.host = there[0]
        if port not in (here[1], there[1]):
            raise OSError("the connection has closed")
        self.is_remote = here[0] != there[0]

    def facts(self) -> Facts:
        """Raises OSError if the connection is gone, even if another one has its descriptor."""
        if self.socket.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8) != self._cookie:
            raise OSError("the connection has closed")
        found = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        if len(found) < _TCP_INFO.size:
            raise OSError("this kernel tells too little")
        return Facts(*_TCP_INFO.unpack(found))


class _Borrowed(socket.socket):
    """A socket that never closes its descriptor."""

    def __del__(self) -> None:
        self.detach()
