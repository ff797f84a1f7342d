"""Sending a version to the coordinator, for a checkpoint or the final model, while steps go on."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Version
from pscluster.common.protocol.messages import COORDINATOR, Part, Refused, Send
from pscluster.common.protocol.view import Stamp

if TYPE_CHECKING:
    from pscluster.common.codec.runs import PackedLayout

WINDOW = 4
"""Parts on their way, so that the coordinator's memory and the control link's queue stay small."""
SLAB_VALUES = 9 << 20
"""Parts that must wait are cut from arrays so large that they get huge pages, and go back to the system."""


def lend_part(view: int, stamp: Stamp, chunk: int, version: Version) -> tuple[Part, list[Floats]]:
    if version.packed is not None:
        return Part(view, stamp, chunk, tuple(version.counts), is_packed=True), [version.packed]
    published = [] if version.published is None else [version.published]
    part = Part(view, stamp, chunk, tuple(version.counts), version.pending)
    return part, [version.weights, *version.state, *published]


def check_part(
    plan: Plan, state_rows: int, part: Part, arrays: list[Floats], packing: "PackedLayout | None" = None
) -> None:
    """Only with a `packing` may the part be packed."""
    form = packing if part.is_packed else plan
    if (
        form is None
        or part.chunk not in plan.chunks
        or len(part.counts) != len(plan.segments[part.chunk])
        or len(arrays) not in (1, 1 + state_rows, 2 + state_rows)
        or any(len(array) != form.length(part.chunk) for array in arrays)
    ):
        raise Refused("a part that does not fit the model")


class SnapshotQueue:
    """Owns the parts that wait to be sent to the coordinator. They are copies, since steps go on.

    One thread may add parts while another releases them.
    """

    def __init__(self, more: Callable[[], Send | None] = lambda: None) -> None:
        """`more` gives parts that are made only when there is room for them."""
        self._more = more
        self._waiting: deque[Send] = deque()
        self._room, self._lock = WINDOW, threading.RLock()
        self._slab = np.empty(0, np.float32)

    def add(self, part: Part, arrays: list[Floats]) -> list[Send]:
        with self._lock:
            self._waiting.append(Send(COORDINATOR, part, [self._copy(array) for array in arrays]))
            return self.release()

    def stored(self) -> list[Send]:
        with self._lock:
            self._room += 1
            return self.release()

    def _copy(self, array: Floats) -> Floats:
        if not self._waiting:
            return array.copy()
        if len(self._slab) < len(array):
            self._slab = np.empty(max(SLAB_VALUES, len(array)), np.float32)
        copy, self._slab = np.split(self._slab, [len(array)])
        copy[:] = array
        return copy

    def release(self) -> list[Send]:
        with self._lock:
            sends = [self._waiting.popleft() for _ in range(min(self._room, len(self._waiting)))]
            while len(sends) < self._room and (send := self._more()):
                sends.append(send)
            self._room -= len(sends)
            if not self._waiting:
                self._slab = np.empty(0, np.float32)
            return sends
