"""Layers that take a sample's last axes together."""

import math

from pydantic import Field

from pscluster.worker.engine.base.shapes import Array, Shape, logical
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import Options


class SumOptions(Options):
    axis: int = 1
    mean: bool = False


class StandardizeOptions(Options):
    axis: int = 1
    variance: bool = True
    eps: float = Field(1e-9, ge=0)


@register("sum", SumOptions)
class Sum(Layer[SumOptions]):
    reads = "neither"

    def set_up(self) -> Shape:
        shape, first = self.input_shapes[0], self.check_axis(self.options.axis)
        self.axes, self.kept = tuple(range(first, len(shape) + 1)), shape[: first - 1]
        self.factor = 1 / math.prod(shape[first - 1 :]) if self.options.mean else 1
        return self.kept or (1,)

    def forward(self, call: Call) -> None:
        y = logical(call.output)
        y[...] = logical(call.inputs[0]).sum(axis=self.axes).reshape(y.shape) * self.factor

    def backward(self, call: Call) -> None:
        spread = logical(call.dy).reshape(call.use.n, *self.kept, *[1] * len(self.axes))
        logical(call.dx[0])[...] = spread * self.factor


@register("standardize", StandardizeOptions)
class Standardize(Layer[StandardizeOptions]):
    """y = (x - mean) / (deviation + eps)."""

    reads = "output"

    def set_up(self) -> Shape:
        shape, first = self.input_shapes[0], self.check_axis(self.options.axis)
        self.axes, self.kept = tuple(range(first, len(shape) + 1)), shape[: first - 1]
        return shape

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"deviation": Room((use.n, *self.kept, *[1] * len(self.axes)))}

    def forward(self, call: Call) -> None:
        x, y = logical(call.inputs[0]), logical(call.output)
        call.xp.subtract(x, self._mean(x), out=y)
        if self.options.variance:
            y /= call.xp.sqrt(self._mean(y * y), out=call.rooms["deviation"]) + self.options.eps

    def backward(self, call: Call) -> None:
        y, dy, dx = logical(call.output), logical(call.dy), logical(call.dx[0])
        call.xp.subtract(dy, self._mean(dy), out=dx)
        if self.options.variance:
            deviation = call.rooms["deviation"]
            dx /= deviation + self.options.eps
            dx -= y * (self._mean(dy * y) / (deviation + (deviation == 0)))

    def _mean(self, values: Array) -> Array:
        return values.mean(axis=self.axes, keepdims=True)
