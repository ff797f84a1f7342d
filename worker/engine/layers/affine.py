"""What dense and conv layers share: a bias, and the ReLU that may follow, in one pass over memory."""

from typing import TypeVar

from pscluster.worker.engine.base.operations import Finish
from pscluster.worker.engine.layers.base import Call, Layer
from pscluster.worker.engine.layers.options import LearnedOptions

LearnedT = TypeVar("LearnedT", bound=LearnedOptions)


class Affine(Layer[LearnedT]):
    precision = "narrow"
    fuses_relu = True
    reads = "inputs"

    def finish(self, call: Call) -> Finish:
        return Finish(call.params[1] if self.options.bias else None, call.use.relu)

    def finish_forward(self, call: Call, outputs: int) -> None:
        if self.options.bias or call.use.relu:
            y = call.output.reshape(-1, outputs)
            call.device.bias_relu(y, *self.finish(call), y)

    def begin_backward(self, call: Call, outputs: int) -> None:
        """Leaves in `dy` the gradient of the product."""
        dy = call.dy.reshape(-1, outputs)
        dbias = call.grads[1] if self.options.bias and call.grads else None
        if call.use.relu:
            call.device.relu_gradient(dy, call.output.reshape(dy.shape), dy, dbias)
        elif dbias is not None:
            with call.device.aside():
                call.device.column_sums(dy, dbias)
