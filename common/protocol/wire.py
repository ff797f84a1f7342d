"""Messages as ZeroMQ frames: a header, then one raw little-endian float32 frame for each array.

The header is the three letters `PSC`, a byte for the protocol version, the job's 16-byte tag, and the
message as MessagePack.
"""

import functools
import hmac
import operator
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages
from pscluster.common.protocol.messages import InView, Message, Refused

PROTOCOL = 1
MAX_FRAME_BYTES = 16 << 20
TAG_BYTES = 16
_MAGIC = b"PSC"
_PREFIX_BYTES = len(_MAGIC) + 1 + TAG_BYTES

MESSAGES = [
    kind
    for kind in vars(messages).values()
    if isinstance(kind, type) and issubclass(kind, Message) and kind not in (Message, InView)
]


class Wire:
    """Encodes and decodes one job's messages."""

    def __init__(self, tag: bytes, kinds: Sequence[type[Message]] = MESSAGES) -> None:
        self._prefix = _MAGIC + bytes([PROTOCOL]) + tag
        self._decoder: Any = msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds))

    def encode(self, message: Message) -> bytes:
        return self._prefix + msgspec.msgpack.encode(message)

    def decode(self, header: bytes, frames: Sequence[Any] = ()) -> tuple[Message, list[Floats]]:
        """Returns a well-typed message and views of its frames, or raises `Refused`."""
        if not hmac.compare_digest(header[:_PREFIX_BYTES], self._prefix):
            raise Refused(_why_foreign(header))
        try:
            message = self._decoder.decode(header[_PREFIX_BYTES:])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Refused(f"a malformed message ({error})") from None
        return message, [_floats(frame) for frame in frames]


def _why_foreign(header: bytes) -> str:
    if len(header) < _PREFIX_BYTES or not header.startswith(_MAGIC):
        return "a frame that is no pscluster message"
    if header[len(_MAGIC)] != PROTOCOL:
        return f"a message of protocol version {header[len(_MAGIC)]}, not {PROTOCOL}"
    return "a message of another job"


def _floats(frame: Any) -> Floats:
    if len(frame) % 4:
        raise Refused("a frame that is no float32 array")
    values = np.frombuffer(frame, np.float32)
    return values if values.flags.aligned else values.copy()
