"""Keys and rows as a message's frames, which are float32 and of a limited size."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol.messages import Refused
from pscluster.common.protocol.wire import MAX_FRAME_BYTES
from pscluster.common.tables.terms import Keys

FRAME_VALUES = MAX_FRAME_BYTES // 8


def to_frames(arrays: Iterable[Any]) -> list[Floats]:
    """Returns contiguous arrays as frames, without copying them. An empty array takes no frame."""
    flats = [array.reshape(-1).view(np.float32) for array in arrays if array.size]
    return [flat[at : at + FRAME_VALUES] for flat in flats for at in range(0, len(flat), FRAME_VALUES)]


class Frames:
    """Reads the arrays back in their order. Raises `Refused` for frames of other lengths."""

    def __init__(self, frames: Sequence[Floats]) -> None:
        self._frames, self._next = frames, 0

    def rows(self, *shape: int) -> Floats:
        size, first = math.prod(shape), self._next
        self._next += -(-size // FRAME_VALUES)
        own = self._frames[first : self._next]
        if self._next > len(self._frames) or sum(map(len, own)) != size:
            raise Refused("rows that do not fit their table")
        if len(own) == 1:
            return own[0].reshape(shape)
        return np.concatenate(own).reshape(shape) if own else np.empty(shape, np.float32)

    def keys(self, count: int) -> Keys:
        keys = self.rows(2 * count).view(np.int64)
        return keys if keys.flags.aligned else keys.copy()

    def end(self) -> None:
        if self._next != len(self._frames):
            raise Refused("more frames than there are rows")


def one_array(frames: Sequence[Floats], count: int, width: int) -> Floats:
    reader = Frames(frames)
    records = reader.rows(count, width)
    reader.end()
    return records
