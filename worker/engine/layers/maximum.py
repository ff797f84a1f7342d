"""The largest of inputs of one shape. Of several equal ones, the first gets the gradient."""

from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import Options


@register("maximum")
class Maximum(Layer[Options]):
    arity = (2, None)

    def set_up(self) -> Shape:
        return self.check_alike("compare")

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"unwanted": self.like_input(use, "backward")}

    def forward(self, call: Call) -> None:
        largest = call.inputs[0]
        for x in call.inputs[1:]:
            largest = call.xp.maximum(largest, x, out=call.output)

    def backward(self, call: Call) -> None:
        left = call.dy
        for x, dx in zip(call.inputs, call.dx, strict=True):
            taken = call.xp.equal(x, call.output, out=call.rooms["unwanted"] if dx is None else dx)
            taken *= left
            left -= taken
