"""Probabilities along one axis: by default, the channels of an image or the last axis of anything else."""

from pscluster.worker.engine.base.shapes import Shape, logical
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class SoftmaxOptions(Options):
    axis: int | None = None


@register("softmax", SoftmaxOptions)
class Softmax(Layer[SoftmaxOptions]):
    reads = "output"

    def set_up(self) -> Shape:
        self.axis = self.class_axis(self.options.axis)
        return self.input_shapes[0]

    def forward(self, call: Call) -> None:
        x, y = logical(call.inputs[0]), logical(call.output)
        call.xp.exp(call.xp.subtract(x, x.max(axis=self.axis, keepdims=True), out=y), out=y)
        y /= y.sum(axis=self.axis, keepdims=True)

    def backward(self, call: Call) -> None:
        y, dy, dx = logical(call.output), logical(call.dy), logical(call.dx[0])
        common = call.xp.multiply(dy, y, out=dx).sum(axis=self.axis, keepdims=True)
        call.xp.subtract(dy, common, out=dx)
        dx *= y
