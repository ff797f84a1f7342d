"""The one-against-all hinge loss of a linear SVM, summed over the classes."""

from pscluster.common.errors import InputError
from pscluster.worker.engine.layers.base import register
from pscluster.worker.engine.layers.call import Call
from pscluster.worker.engine.layers.score import ClassScore, LossOptions
from pscluster.worker.engine.shapes import Shape, describe


class HingeOptions(LossOptions):
    squared: bool = False


@register("hinge", HingeOptions)
class Hinge(ClassScore[HingeOptions]):
    def set_up(self) -> Shape:
        if len(shape := self.input_shapes[0]) != 1:
            raise InputError(f"{self.name} needs a vector of scores, but gets {describe(shape)}; flatten it")
        return self.set_up_classes(None, None)

    def score(self, call: Call) -> None:
        xp, x, dx = call.xp, call.inputs[0], call.dx[0]
        sign = 1 - 2 * (self.labels(call)[:, None] == xp.arange(x.shape[1])).astype(x.dtype)
        lacking = xp.maximum(1 + sign * x, 0)
        call.output[:, 0, 0] = (lacking * lacking if self.options.squared else lacking).sum(axis=1)
        call.output[:, 0, 1].fill(1)
        if dx is not None:
            xp.multiply(sign, 2 * lacking if self.options.squared else xp.sign(lacking), out=dx)
            dx *= call.dy
