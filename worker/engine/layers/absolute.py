"""y = |x|."""

from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


@register("abs")
class Absolute(Layer[Options]):
    reads = "inputs"

    def forward(self, call: Call) -> None:
        call.xp.absolute(call.inputs[0], out=call.output)

    def backward(self, call: Call) -> None:
        dx = call.xp.sign(call.inputs[0], out=call.dx[0])
        dx *= call.dy
