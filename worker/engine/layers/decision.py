"""Layers that turn scores into decisions. No gradient passes through them."""

from pscluster.worker.engine.base.shapes import Shape, logical
from pscluster.worker.engine.layers.base import Call, Opaque, register
from pscluster.worker.engine.layers.options import Options


class ThresholdOptions(Options):
    threshold: float = 0.0


class ArgmaxOptions(Options):
    axis: int | None = None


@register("threshold", ThresholdOptions)
class Threshold(Opaque[ThresholdOptions]):
    def forward(self, call: Call) -> None:
        call.xp.greater(call.inputs[0], self.options.threshold, out=call.output)


@register("argmax", ArgmaxOptions)
class Argmax(Opaque[ArgmaxOptions]):
    """Of equal values it takes the last, as Caffe does."""

    def set_up(self) -> Shape:
        shape, self.axis = self.input_shapes[0], self.class_axis(self.options.axis)
        return (*shape[: self.axis - 1], 1, *shape[self.axis :])

    def forward(self, call: Call) -> None:
        backwards = call.xp.flip(logical(call.inputs[0]), self.axis)
        last = backwards.shape[self.axis] - 1
        logical(call.output)[...] = last - backwards.argmax(axis=self.axis, keepdims=True)
