"""One number in a shape of its own, as for padding channels. Its input only tells the batch."""

from pydantic import Field

from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, Opaque, register
from pscluster.worker.engine.layers.options import Options, Width


class ConstantOptions(Options):
    shape: list[Width] = Field(min_length=1, max_length=8)
    value: float = 0.0


@register("constant", ConstantOptions)
class Constant(Opaque[ConstantOptions]):
    def set_up(self) -> Shape:
        return tuple(self.options.shape)

    def forward(self, call: Call) -> None:
        call.output.fill(self.options.value)
