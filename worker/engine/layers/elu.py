"""y = x above 0, and alpha (exp(x) - 1) below."""

from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import Options


class EluOptions(Options):
    alpha: float = 1.0


@register("elu", EluOptions)
class Elu(Layer[EluOptions]):
    def rooms(self, use: Use) -> dict[str, Room]:
        return {"above": self.like_input(use, "both")}

    def forward(self, call: Call) -> None:
        xp, x, y = call.xp, call.inputs[0], call.output
        xp.expm1(xp.minimum(x, 0, out=y), out=y)
        y *= self.options.alpha
        y += xp.maximum(x, 0, out=call.rooms["above"])

    def backward(self, call: Call) -> None:
        xp = call.xp
        dx = xp.add(call.output, self.options.alpha - 1, out=call.dx[0])
        dx *= xp.less_equal(call.inputs[0], 0, out=call.rooms["above"])
        dx += 1
        dx *= call.dy
