"""One number in a shape of its own, as for padding channels. Its input only tells the batch."""

from pydantic import Field

from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options, Width


class ConstantOptions(Options):
    shape: list[Width] = Field(min_length=1, max_length=8)
    value: float = 0.0


@register("constant", ConstantOptions)
class Constant(Layer[ConstantOptions]):
    opaque = True
    reads = "neither"

    def set_up(self) -> Shape:
        return tuple(self.options.shape)

    def forward(self, call: Call) -> None:
        call.output.fill(self.options.value)

    def backward(self, call: Call) -> None:
        raise AssertionError("a constant has no gradient")
