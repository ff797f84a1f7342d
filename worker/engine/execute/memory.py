"""The static memory plan: where in one block each array of a pass lies. It needs no device.

Inputs are loaded at time 0, stage i runs forward at 1 + i, and backward takes the times after that in
reverse. Arrays whose lives do not overlap may share memory.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from pscluster.worker.engine.base.device import SIDE_LANES
from pscluster.worker.engine.base.shapes import Array, Shape, stored_shape
from pscluster.worker.engine.graph.stages import Schedule, Stage, is_learned

ALIGNMENT = 512
SMALL_SAMPLE_BYTES = 2 << 20
"""A net whose sample needs less leaves a GPU half idle, so it finds its tensors' gradients on the side."""
MIN_WORKSPACE_BYTES = 32 << 20
"""A workspace has this size, or that of the largest value. With less, cuDNN may have only very slow plans."""

Place = tuple[str | int, ...]


@dataclass(frozen=True)
class Buffer:
    """One array of a pass, with the first and the last time at which it is needed."""

    shape: Shape
    dtype: type
    first: int
    last: int
    layer: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def within(self, block: Array, offset: int) -> Array:
        return block[offset : offset + self.nbytes].view(self.dtype).reshape(self.shape)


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
        self.schedule, self.n, self.accumulate = schedule, n, accumulate
        self.buffers: dict[Place, Buffer] = {}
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
            self._value("y", name, self._end, name)
        sample = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in schedule.values.values())
        self.concurrent = schedule.gpu and schedule.training and sample <= SMALL_SAMPLE_BYTES
        for key, buffer in self.buffers.items():
            if self.concurrent and buffer.last > len(stages):  # Work on the side may read it until the end.
                self.buffers[key] = replace(buffer, last=self._end)
        workspace = max(MIN_WORKSPACE_BYTES, *(b.nbytes for key, b in self.buffers.items() if key[0] == "y"))
        # Gradients that are added to others must come in order, which one lane keeps.
        ordered = any(key[0] == "grad" for key in self.buffers)
        lanes = 1 if schedule.gpu else 0
        if self.concurrent:
            lanes += 1 if ordered else SIDE_LANES
        for lane in range(lanes):
            self.buffers["workspace", lane] = Buffer((workspace,), np.uint8, 0, self._end, "")
        self.offsets, self.nbytes = _pack(self.buffers)

    def _value(self, kind: str, name: str, time: int, layer: str) -> None:
        """Begins the life of a value or a gradient, or extends it."""
        shape, dtype = self.schedule.values[name]
        own = self.buffers.get((kind, name)) or Buffer(stored_shape(self.n, shape), dtype, time, time, layer)
        self.buffers[kind, name] = replace(own, last=time) if time > own.last else own

    def _forward(self, index: int, stage: Stage) -> None:
        name, use, back = stage.layer.name, self.schedule.use(stage, self.n), self._end - 1 - index
        now = back if stage.scores else 1 + index
        reads_inputs, reads_output = stage.layer.needs(use) if stage.goes_back else (False, False)
        for source in stage.inputs:
            self._value("y", source, back if reads_inputs else now, name)
        self._value("y", stage.output, now, name)
        self._value("y", stage.output, back if reads_output else now, name)
        for room, (shape, span, dtype) in stage.layer.rooms(use).items():
            if span != "lasting" and (stage.goes_back or span != "backward"):
                first = back if span == "backward" else now
                last = back if span != "forward" and stage.goes_back else now
                self.buffers["room", index, room] = Buffer(shape, dtype, first, last, name)
        for slot, tensor in enumerate(stage.tensors):
            if self.schedule.training and self.schedule.tensors[tensor].kind == "buffer":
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
            if stage.learns and (spec := self.schedule.tensors[tensor]).kind == "param":
                self._tensor(index, stage, slot, now, direct=is_learned(spec))

    def _tensor(self, index: int, stage: Stage, slot: int, now: int, *, direct: bool) -> None:
        if self.accumulate or not direct or stage.tensors[slot] in self._written:
            shape = stage.layer.tensors[slot].spec.shape
            self.buffers["grad", index, slot] = Buffer(shape, np.float32, now, now, stage.layer.name)
        self._written.add(stage.tensors[slot])


def _pack(buffers: dict[Place, Buffer]) -> tuple[dict[Place, int], int]:
    """Returns the offsets and the total size. The largest buffer goes first, each as low as it fits."""
    keys = sorted(buffers, key=lambda key: -buffers[key].nbytes)
    firsts, lasts = np.array([(buffers[key].first, buffers[key].last) for key in keys]).T
    starts, stops = np.zeros(len(keys), object), np.zeros(len(keys), object)
    for index, key in enumerate(keys):
        offset, size = 0, -(-buffers[key].nbytes // ALIGNMENT) * ALIGNMENT
        rivals = np.flatnonzero((firsts[:index] <= lasts[index]) & (lasts[:index] >= firsts[index]))
        for start, stop in sorted(zip(starts[rivals], stops[rivals], strict=True)):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        starts[index], stops[index] = offset, offset + size
    return dict(zip(keys, starts, strict=True)), int(stops.max())
