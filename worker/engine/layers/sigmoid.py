"""y = 1 / (1 + exp(-x))."""

from types import ModuleType

from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


def sigmoid(xp: ModuleType, x: Array, out: Array) -> Array:
    """Fills `out`. Far below zero exp overflows to infinity, whose reciprocal is still right."""
    xp.exp(xp.negative(x, out=out), out=out)
    out += 1
    return xp.reciprocal(out, out=out)


@register("sigmoid")
class Sigmoid(Layer[Options]):
    reads = "output"

    def forward(self, call: Call) -> None:
        sigmoid(call.xp, call.inputs[0], call.output)

    def backward(self, call: Call) -> None:
        dx = call.xp.subtract(1, call.output, out=call.dx[0])
        dx *= call.output
        dx *= call.dy
