"""How a new ssh connection reaches a program that an earlier one has started on the same host.

The program listens on a socket in a private folder. The newcomer hands it its own input and outputs, and
then only waits, which keeps the connection open.
"""

import contextlib
import os
import socket
from pathlib import Path

ANSWER_SECONDS = 10.0
_NAME = "door"


class Door:
    """Owns the listening socket, and the tie to the newcomer that came last. An `Uplink` calls it."""

    def __init__(self, folder: Path) -> None:
        """Raises OSError."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._guest: socket.socket | None = None
        with contextlib.chdir(folder):  # A socket's path may have only about 100 characters.
            Path(_NAME).unlink(missing_ok=True)
            self._socket.bind(_NAME)
        self._socket.listen()
        self.descriptor = self._socket.fileno()

    def admit(self) -> bool:
        """Makes a newcomer's input and outputs this process's own. Returns False if it has gone again."""
        guest, descriptors = self._socket.accept()[0], list[int]()
        with contextlib.suppress(OSError):
            guest.settimeout(ANSWER_SECONDS)
            guest.send(b"?")
            descriptors = socket.recv_fds(guest, 1, 3)[1]
        for own, descriptor in enumerate(descriptors):
            os.dup2(descriptor, own)
            os.close(descriptor)
        if descriptors:
            self.see_off()
            self._guest = guest
        else:
            guest.close()
        return bool(descriptors)

    def see_off(self) -> None:
        """Lets the last newcomer exit."""
        if self._guest:
            self._guest.close()


def hand_over(folder: Path) -> bool:
    """Returns False if no program answers in that folder, and otherwise True once that is done with us."""
    with socket.socket(socket.AF_UNIX) as door:
        try:
            door.settimeout(ANSWER_SECONDS)
            with contextlib.chdir(folder):
                door.connect(_NAME)
            if not door.recv(1):
                return False
            socket.send_fds(door, [b"!"], [0, 1, 2])
        except OSError:
            return False
        door.settimeout(None)  # The other program keeps the deadlines.
        with contextlib.suppress(OSError):
            door.recv(1)
        return True
