"""The example of docs/layers.md."""

from pscluster.layers import Layer, TrainedOptions, register


class SwishOptions(TrainedOptions):
    beta: float = 1.0


@register("swish", SwishOptions)
class Swish(Layer):
    """y = x sigmoid(beta x), which learns beta."""

    def set_up(self):
        self.add_tensor("beta", (1,), self.options.beta)
        return self.input_shapes[0]

    def forward(self, call):
        x, beta = call.inputs[0], call.params[0]
        call.output[...] = x / (1 + call.xp.exp(-beta * x))

    def backward(self, call):
        x, beta = call.inputs[0], call.params[0]
        gate = 1 / (1 + call.xp.exp(-beta * x))
        slope = call.dy * x * gate * (1 - gate)
        if call.grads:
            call.grads[0][...] = (slope * x).sum()
        if call.dx[0] is not None:
            call.dx[0][...] = call.dy * gate + slope * beta
