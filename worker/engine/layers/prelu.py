"""A leaky ReLU that learns its slope, for each channel or for all, as torch.nn.PReLU."""

from pscluster.worker.engine.base.initial import Init
from pscluster.worker.engine.base.shapes import Array, Shape, logical
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import TrainedOptions


class PreluOptions(TrainedOptions):
    shared: bool = False
    init: Init = 0.25


@register("prelu", PreluOptions)
class Prelu(Layer[PreluOptions]):
    reads = "inputs"

    def set_up(self) -> Shape:
        shape = self.input_shapes[0]
        self.add_tensor("weight", (1,) if self.options.shared else shape[:1], self.options.init)
        return shape

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"below": self.like_input(use, "both")}

    def forward(self, call: Call) -> None:
        xp, x = call.xp, call.inputs[0]
        below = xp.minimum(x, 0, out=call.rooms["below"])
        xp.multiply(logical(below), self._slopes(call) - 1, out=logical(call.output))
        xp.add(call.output, x, out=call.output)

    def backward(self, call: Call) -> None:
        xp, below, dx = call.xp, call.rooms["below"], call.dx[0]
        if call.grads:
            below *= call.dy
            others = tuple(axis for axis in range(below.ndim) if axis != 1 or self.options.shared)
            call.grads[0][...] = logical(below).sum(axis=others)
        if dx is not None:
            xp.less_equal(call.inputs[0], 0, out=dx)
            xp.multiply(logical(dx), self._slopes(call) - 1, out=logical(dx))
            dx += 1
            dx *= call.dy

    def _slopes(self, call: Call) -> Array:
        return call.params[0].reshape(-1, *[1] * (len(self.output_shape) - 1))
