"""Losses of one vector of scores and one class number a sample."""

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import Array, Shape, describe
from pscluster.worker.engine.layers.base import Call, OptionsT, register
from pscluster.worker.engine.layers.score import ClassScore, LossOptions

LEAST_CHANCE = 1e-20


class HingeOptions(LossOptions):
    squared: bool = False


class VectorLoss(ClassScore[OptionsT]):
    def set_up(self) -> Shape:
        if len(shape := self.input_shapes[0]) != 1:
            raise InputError(f"{self.name} needs a vector of scores, but gets {describe(shape)}; flatten it")
        return self.set_up_classes(None, None)

    def one_hot(self, call: Call) -> Array:
        x, labels, _ = self.rows(call)
        return (labels[:, None] == call.xp.arange(x.shape[1])).astype(x.dtype)

    def give_with_slopes(self, call: Call, values: Array, slopes: Array) -> None:
        self.give(call, values)
        if call.dx[0] is not None:
            call.xp.multiply(slopes, call.dy, out=call.dx[0])


@register("hinge", HingeOptions)
class Hinge(VectorLoss[HingeOptions]):
    """The loss of a linear SVM: one class against all, summed over the classes."""

    def score(self, call: Call) -> None:
        sign = 1 - 2 * self.one_hot(call)
        lacking = call.xp.maximum(1 + sign * call.inputs[0], 0)
        if self.options.squared:
            self.give_with_slopes(call, (lacking * lacking).sum(axis=1), 2 * sign * lacking)
        else:
            self.give_with_slopes(call, lacking.sum(axis=1), sign * call.xp.sign(lacking))


@register("log_loss", LossOptions)
class LogLoss(VectorLoss[LossOptions]):
    """The cross-entropy of scores that are probabilities already."""

    def score(self, call: Call) -> None:
        chosen = self.one_hot(call)
        chance = call.xp.maximum((chosen * call.inputs[0]).sum(axis=1), LEAST_CHANCE)
        self.give_with_slopes(call, -call.xp.log(chance), -chosen / chance[:, None])
