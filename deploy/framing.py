"""How messages travel through the pipes between a command and a process that it has started.

A frame is a header line that gives a length, then that many bytes of MessagePack, then a newline. Lines of
plain text may come between frames, since login scripts and libraries print what they like.
"""

import os
import re
import select
import threading
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

READ_BYTES = 1 << 16
LONGEST_LINE = 1 << 16
"""A longer line of text is passed on in parts."""
_HEADER = re.compile(rb"pscluster-frame ([0-9]{1,10})")


def frame(message: msgspec.Struct) -> bytes:
    """Returns the message as it travels.

    The first newline ends a line that somebody left unfinished. The last one makes srun, which forwards only
    whole lines, pass the frame on at once.
    """
    body = msgspec.msgpack.encode(message)
    return b"".join([b"\npscluster-frame %d\n" % len(body), body, b"\n"])


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class FrameDecoder:
    """Turns what is read from one pipe back into messages and lines of text. It holds the unfinished rest."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()
        self._length: int | None = None
        """The length of the message whose header has been read."""

    def feed(self, data: bytes) -> list[Any]:
        """Returns the messages, and the lines that are not empty, which `data` completes.

        Empty `data` is the end of the stream. Raises ValueError if a frame holds no message of the type.
        """
        if not data and self._length is not None:
            return []  # The writer died in the middle of a frame.
        buffer, found = self._buffer, list[Any]()
        buffer += data or b"\n"
        while True:
            if self._length is not None:
                if len(buffer) < self._length:
                    return found
                try:
                    found.append(self._decoder.decode(self._take(self._length)))
                except msgspec.DecodeError:
                    raise ValueError("something else writes to its output") from None
                self._length = None
            end = buffer.find(b"\n", 0, LONGEST_LINE)
            if end < 0 and len(buffer) < LONGEST_LINE:
                return found
            line = self._take(end + 1 if end >= 0 else LONGEST_LINE).rstrip(b"\r\n")
            if header := _HEADER.fullmatch(line):
                self._length = int(header[1])
            elif line:
                found.append(line.decode(errors="replace"))

    def _take(self, count: int) -> bytearray:
        taken = self._buffer[:count]
        del self._buffer[:count]
        return taken


def listen(message_type: Any, take: Callable[[Any], None], patience: float | None = None) -> None:
    """Starts a thread that passes the messages on standard input to `take`.

    It ends the whole process when the input ends, or is silent for `patience` seconds. A message that has a
    `patience` of its own sets that anew.
    """

    def read(patience: float | None) -> None:
        decoder = FrameDecoder(message_type)
        try:
            while select.select([0], [], [], patience)[0] and (data := os.read(0, READ_BYTES)):
                for message in decoder.feed(data):
                    patience = getattr(message, "patience", patience)
                    take(message)
        except Exception:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=read, args=(patience,), daemon=True).start()
