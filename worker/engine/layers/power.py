"""y = (shift + scale x)^power."""

from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class PowerOptions(Options):
    power: float = 1.0
    scale: float = 1.0
    shift: float = 0.0


@register("power", PowerOptions)
class Power(Layer[PowerOptions]):
    reads = "inputs"

    def forward(self, call: Call) -> None:
        self._raise(call, self.options.power, call.output)

    def backward(self, call: Call) -> None:
        dx, factor = call.dx[0], self.options.power * self.options.scale
        self._raise(call, self.options.power - 1 if factor else 0, dx)
        dx *= factor
        dx *= call.dy

    def _raise(self, call: Call, power: float, out: Array) -> None:
        call.xp.multiply(call.inputs[0], self.options.scale, out=out)
        out += self.options.shift
        if power != 1:
            call.xp.power(out, power, out=out)
