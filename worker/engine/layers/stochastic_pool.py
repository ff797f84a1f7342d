"""Picks one value of each window, with a chance in proportion to it (Zeiler and Fergus, 2013).

In inference it gives the expected pick. The inputs must not be negative, as after a ReLU.
"""

from collections.abc import Iterator

import numpy as np

from pscluster.worker.engine.base.shapes import stored_shape
from pscluster.worker.engine.layers.base import Call, Room, Use, register
from pscluster.worker.engine.layers.pool import Pooling, WindowOptions

TINY = float(np.finfo(np.float32).tiny)

Index = tuple[slice, slice, slice]


@register("stochastic_pool", WindowOptions)
class StochasticPool(Pooling[WindowOptions]):
    reads = "neither"
    random = True

    def rooms(self, use: Use) -> dict[str, Room]:
        shape = stored_shape(use.n, self.output_shape)
        return {"sum": Room(shape, "forward"), "left": Room(shape, "forward"), "picked": Room(shape)}

    def forward(self, call: Call) -> None:
        xp, x, y = call.xp, call.inputs[0], call.output
        total, left, picked = (call.rooms[name] for name in ("sum", "left", "picked"))
        for array, value in ((total, 0), (y, 0), (picked, -1)):
            array.fill(value)
        for _, pixels, windows in self._places():
            total[windows] += x[pixels]
            if not call.training:
                y[windows] += x[pixels] * x[pixels]
        if not call.training:
            y /= total + TINY
            return
        call.device.uniform(call.key, left.reshape(len(x), -1))
        left *= total
        for place, pixels, windows in self._places():
            left[windows] -= x[pixels]
            now = (left[windows] <= 0) & (picked[windows] < 0)
            picked[windows] += now * xp.float32(place + 1)
            y[windows] += now * x[pixels]

    def backward(self, call: Call) -> None:
        dx, picked = call.dx[0], call.rooms["picked"]
        dx.fill(0)
        for place, pixels, windows in self._places():
            dx[pixels] += call.dy[windows] * (picked[windows] == place)

    def _places(self) -> Iterator[tuple[int, Index, Index]]:
        """Yields each place in the window, with the pixels that take it and the windows in which they do."""
        height, width = self.window[:2]
        for place in range(height * width):
            rows, columns = self._along(0, place // width), self._along(1, place % width)
            if rows and columns:
                yield place, (slice(None), rows[0], columns[0]), (slice(None), rows[1], columns[1])

    def _along(self, axis: int, offset: int) -> tuple[slice, slice] | None:
        stride, start = self.window[2 + axis], offset - self.window[4 + axis]
        first = max(0, -(start // stride))
        stop = min(self.output_shape[1 + axis], (self.input_shapes[0][1 + axis] - 1 - start) // stride + 1)
        if stop <= first:
            return None
        return slice(start + first * stride, start + (stop - 1) * stride + 1, stride), slice(first, stop)
