"""y = x above 0, and `slope` times x below."""

from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class LeakyOptions(Options):
    slope: float = 0.01


@register("relu")
class Relu(Layer[Options]):
    precision = "either"
    reads = "output"

    def forward(self, call: Call) -> None:
        call.device.bias_relu(call.inputs[0], None, True, call.output)

    def backward(self, call: Call) -> None:
        call.device.relu_gradient(call.dy, call.output, call.dx[0], None)


@register("leaky_relu", LeakyOptions)
class LeakyRelu(Layer[LeakyOptions]):
    reads = "inputs"

    def forward(self, call: Call) -> None:
        x, slope = call.inputs[0], self.options.slope
        choose = call.xp.maximum if slope <= 1 else call.xp.minimum
        choose(x, call.xp.multiply(x, slope, out=call.output), out=call.output)

    def backward(self, call: Call) -> None:
        dx = call.xp.greater(call.inputs[0], 0, out=call.dx[0])
        dx *= 1 - self.options.slope
        dx += self.options.slope
        dx *= call.dy
