"""The static memory plan: where in one block each array of a pass lies. It needs no device.

Inputs are loaded at time 0, stage i runs forward at 1 + i, and backward takes the times after that in
reverse. Arrays whose lives do not overlap may share memory.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from pscluster.worker.engine.base.device import SIDE_LANES
from pscluster.worker.engine.base.shapes import Array, Shape, stored_shape
from pscluster.worker.engine.graph.stages import Schedule, Stage, is_learned

ALIGNMENT = 512
SMALL_SAMPLE_BYTES = 2 << 20
"""A net whose sample needs less leaves a GPU half idle, so it finds its tensors' gradients on the side."""
MIN_WORKSPACE_BYTES = 32 << 20
"""A workspace has this size, or that of the largest value. With less, cuDNN may have only very slow plans."""


@dataclass
class Buffer:
    """One array of a pass, with the first and the last time at which it is needed."""

    shape: Shape
    dtype: type
    first: int
    last: int
    layer: str
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def within(self, block: Array) -> Array:
        return block[self.offset : self.offset + self.nbytes].view(self.dtype).reshape(self.shape)


class MemoryPlan:
    """Gives each array of a pass its offset, for `Net`.

    `buffers` has these keys, where i is a stage's number:
    ("y", value), ("dy", value)  a value and its gradient
    ("dx", i, input)             a gradient that must be added to another reader's
    ("grad", i, tensor)          likewise for a tensor; or the gradient of a frozen one
    ("room", i, name)            what the layer asked for
    ("workspace", lane)          for a GPU's libraries
    """

    def __init__(self, schedule: Schedule, n: int, *, accumulate: bool = False) -> None:
        self._schedule, self._n, self._accumulate = schedule, n, accumulate
        self.buffers: dict[Hashable, Buffer] = {}
        stages, self._end = schedule.stages, 2 * len(schedule.stages) + 1
        self._written: set[int] = set()
        for name in schedule.loads:
            self._value("y", name, 0, name)
        for index, stage in enumerate(stages):
            self._forward(index, stage)
        for index, stage in reversed(list(enumerate(stages))):
            if stage.goes_back:
                self._backward(index, stage)
        for name in schedule.results.values():
            self.buffers["y", name].last = self._end
        sample = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in schedule.values.values())
        self.concurrent = schedule.gpu and schedule.training and sample <= SMALL_SAMPLE_BYTES
        for buffer in self.buffers.values():
            if self.concurrent and buffer.last > len(stages):  # Work on the side may read it until the end.
                buffer.last = self._end
        largest = max(buffer.nbytes for key, buffer in self.buffers.items() if key[0] == "y")  # type: ignore[index]
        workspace = max(MIN_WORKSPACE_BYTES, largest)
        # Gradients that are added to others must come in order, which one lane keeps.
        ordered = any(key[0] == "grad" for key in self.buffers)  # type: ignore[index]
        lanes = 1 if schedule.gpu else 0
        if self.concurrent:
            lanes += 1 if ordered else SIDE_LANES
        for lane in range(lanes):
            self.buffers["workspace", lane] = Buffer((workspace,), np.uint8, 0, self._end, "")
        self.nbytes = _pack(list(self.buffers.values()))

    def _value(self, kind: str, name: str, time: int, layer: str) -> None:
        """Begins the life of a value or a gradient, or extends it."""
        shape, dtype = self._schedule.values[name]
        buffer = self.buffers.setdefault(
            (kind, name), Buffer(stored_shape(self._n, shape), dtype, time, time, layer)
        )
        buffer.last = max(buffer.last, time)

    def _forward(self, index: int, stage: Stage) -> None:
        name, use, back = stage.layer.name, self._schedule.use(stage, self._n), self._end - 1 - index
        now = back if stage.scores else 1 + index
        reads_inputs, reads_output = stage.layer.needs(use) if stage.goes_back else (False, False)
        for source in stage.inputs:
            self._value("y", source, back if reads_inputs else now, name)
        self._value("y", stage.output, now, name)
        self._value("y", stage.output, back if reads_output else now, name)
        for room, (shape, span, dtype) in stage.layer.rooms(use).items():
            if stage.goes_back or span != "backward":
                first, last = back if span == "backward" else now, now if span == "forward" else back
                self.buffers["room", index, room] = Buffer(
                    shape, dtype, first, last if stage.goes_back else now, name
                )
        for slot, tensor in enumerate(stage.tensors):
            if self._schedule.training and self._schedule.tensors[tensor].kind == "buffer":
                self._tensor(index, stage, slot, now, direct=True)

    def _backward(self, index: int, stage: Stage) -> None:
        name, now = stage.layer.name, self._end - 1 - index
        if not stage.scores:
            self._value("dy", stage.output, now, name)
        for slot, (source, wanted) in enumerate(zip(stage.inputs, stage.wants, strict=True)):
            if wanted and (earlier := self.buffers.get(("dy", source))):
                self.buffers["dx", index, slot] = Buffer(earlier.shape, earlier.dtype, now, now, name)
            if wanted:
                self._value("dy", source, now, self.buffers["y", source].layer)
        for slot, tensor in enumerate(stage.tensors):
            if stage.learns and (spec := self._schedule.tensors[tensor]).kind == "param":
                self._tensor(index, stage, slot, now, direct=is_learned(spec))

    def _tensor(self, index: int, stage: Stage, slot: int, now: int, *, direct: bool) -> None:
        if self._accumulate or not direct or stage.tensors[slot] in self._written:
            shape = stage.layer.tensors[slot].spec.shape
            self.buffers["grad", index, slot] = Buffer(shape, np.float32, now, now, stage.layer.name)
        self._written.add(stage.tensors[slot])


def _pack(buffers: list[Buffer]) -> int:
    """Places the largest buffer first, each at the lowest offset that is free throughout its life.

    Returns the total size.
    """
    buffers.sort(key=lambda buffer: -buffer.nbytes)
    firsts, lasts = np.array([b.first for b in buffers]), np.array([b.last for b in buffers])
    starts, stops = np.zeros(len(buffers), object), np.zeros(len(buffers), object)
    for index, buffer in enumerate(buffers):
        size = -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
        rivals = np.flatnonzero((firsts[:index] <= buffer.last) & (lasts[:index] >= buffer.first))
        for start, stop in sorted(zip(starts[rivals], stops[rivals], strict=True)):
            if buffer.offset + size <= start:
                break
            buffer.offset = max(buffer.offset, stop)
        starts[index], stops[index] = buffer.offset, buffer.offset + size
    return int(stops.max())
