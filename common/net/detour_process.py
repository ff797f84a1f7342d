"""A member's detour through the gate, in a process of its own.

A thread would pass nothing on while the member's script holds the GIL. The member's pulse would stop, and
its connections would fill up and break.
"""

import contextlib
import os
import signal
import socket
import struct
from collections.abc import Collection

from pscluster.common.net.detour import CLOSE_SECONDS, Detour, Entrances
from pscluster.common.net.keys import Keys

_REQUEST = struct.Struct("=d500p")
"""The link timeout and the endpoint. The entrance's descriptor travels with them."""


class DetourProcess(Entrances):
    """Owns a fork that runs a `Detour`. Make it while the process has only one thread.

    The fork ends when it is closed, or with the member. If it is killed, `entrance` raises OSError.
    """

    def __init__(self, gate: str, keys: Keys, direct: Collection[str]) -> None:
        super().__init__(gate, direct)
        self.link_timeout = 0.0
        """The member sets this when it has learnt the job's terms."""
        self._requests, far_end = socket.socketpair()
        if not os.fork():
            try:
                self._requests.close()
                _serve(far_end, gate, keys)
            finally:
                os._exit(0)
        far_end.close()

    def lead(self, entrance: socket.socket, endpoint: str) -> None:
        with entrance:
            request = _REQUEST.pack(self.link_timeout, endpoint.encode())
            socket.send_fds(self._requests, [request], [entrance.fileno()])

    def close(self) -> None:
        with self._requests, contextlib.suppress(OSError):
            self._requests.shutdown(socket.SHUT_WR)
            self._requests.settimeout(2 * CLOSE_SECONDS)
            self._requests.recv(1)  # This returns when the fork has passed on the last messages, and ended.


def _serve(requests: socket.socket, gate: str, keys: Keys) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # A member that leaves needs its links.
        signal.signal(number, signal.SIG_IGN)
    detour = None
    while (received := socket.recv_fds(requests, _REQUEST.size, 1))[0]:
        link_timeout, endpoint = _REQUEST.unpack(received[0])
        detour = detour or Detour(gate, keys, link_timeout)
        detour.lead(socket.socket(fileno=received[1][0]), endpoint.decode())
    if detour:
        detour.close()
