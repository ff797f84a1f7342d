"""The exponential, the logarithm, and the smooth ReLU that is made of both."""

from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


@register("exp")
class Exponential(Layer[Options]):
    reads = "output"

    def forward(self, call: Call) -> None:
        call.xp.exp(call.inputs[0], out=call.output)

    def backward(self, call: Call) -> None:
        call.xp.multiply(call.dy, call.output, out=call.dx[0])


@register("log")
class Logarithm(Layer[Options]):
    reads = "inputs"

    def forward(self, call: Call) -> None:
        call.xp.log(call.inputs[0], out=call.output)

    def backward(self, call: Call) -> None:
        call.xp.divide(call.dy, call.inputs[0], out=call.dx[0])


@register("softplus")
class Softplus(Layer[Options]):
    """y = log(1 + exp(x)), whose slope is 1 - exp(-y)."""

    reads = "output"

    def forward(self, call: Call) -> None:
        call.xp.logaddexp(call.inputs[0], 0, out=call.output)

    def backward(self, call: Call) -> None:
        xp, dx = call.xp, call.dx[0]
        xp.expm1(xp.negative(call.output, out=dx), out=dx)
        dx *= call.dy
        xp.negative(dx, out=dx)
