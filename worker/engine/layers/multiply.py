"""The product of inputs of one shape."""

from collections.abc import Sequence

from pscluster.worker.engine.base.shapes import Array, Shape
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


@register("multiply")
class Multiply(Layer[Options]):
    arity = (2, None)
    reads = "inputs"

    def set_up(self) -> Shape:
        return self.check_alike("multiply")

    def forward(self, call: Call) -> None:
        _product(call, call.inputs, call.output)

    def backward(self, call: Call) -> None:
        for index, dx in enumerate(call.dx):
            if dx is not None:
                _product(call, [call.dy, *call.inputs[:index], *call.inputs[index + 1 :]], dx)


def _product(call: Call, factors: Sequence[Array], out: Array) -> None:
    call.xp.multiply(factors[0], factors[1], out=out)
    for factor in factors[2:]:
        out *= factor
