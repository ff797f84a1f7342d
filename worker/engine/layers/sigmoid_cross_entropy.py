"""As torch.nn.functional.binary_cross_entropy_with_logits."""

from typing import Literal

from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, register
from pscluster.worker.engine.layers.score import LossOptions, ValueScore
from pscluster.worker.engine.layers.sigmoid import sigmoid


class SigmoidCrossEntropyOptions(LossOptions):
    ignore_label: int | None = None
    reduce: Literal["mean", "mean_of_all", "sum"] = "mean"


@register("sigmoid_cross_entropy", SigmoidCrossEntropyOptions)
class SigmoidCrossEntropy(ValueScore[SigmoidCrossEntropyOptions]):
    def set_up(self) -> Shape:
        self.ignore = self.options.ignore_label
        self.counts_vary = self.ignore is not None and self.options.reduce == "mean"
        return super().set_up()

    def score(self, call: Call) -> None:
        xp, x, target = call.xp, call.inputs[0], self.targets(call)
        terms, slope = call.rooms["terms"], call.rooms["slope"]
        counted = None if self.ignore is None else target != self.ignore
        xp.logaddexp(0, x, out=terms)
        terms -= xp.multiply(x, target, out=slope)
        if counted is not None:
            terms *= counted
        self.give_mean(call, terms)
        if counted is not None and self.counts_vary:
            call.output[:, 0, 1] = counted.reshape(len(x), -1).mean(axis=1)
        for index, dx in enumerate(call.dx):
            if dx is None:
                continue
            out = slope if index else dx
            if index:
                xp.negative(x, out=out)
            else:
                xp.subtract(sigmoid(xp, x, out), target, out=out)
            out *= call.dy
            out /= self.size
            if counted is not None:
                out *= counted
            if index:
                self.give_targets_gradient(call, out)
