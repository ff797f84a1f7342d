"""As torch.nn.functional.cross_entropy, for a vector of scores, or for each pixel or step."""

from typing import Literal

from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, register
from pscluster.worker.engine.layers.score import ClassScore, LossOptions


class SoftmaxCrossEntropyOptions(LossOptions):
    axis: int | None = None
    ignore_label: int | None = None
    reduce: Literal["mean", "mean_of_all", "sum"] = "mean"
    """The mean over the batch's labels that are not ignored, or over all; or each sample's sum."""


@register("softmax_cross_entropy", SoftmaxCrossEntropyOptions)
class SoftmaxCrossEntropy(ClassScore[SoftmaxCrossEntropyOptions]):
    precision = "either"

    def set_up(self) -> Shape:
        options = self.options
        shape = self.set_up_classes(options.axis, options.ignore_label)
        self.counts_vary = options.ignore_label is not None and options.reduce == "mean"
        self.summed = self.positions if options.reduce == "sum" else 1
        return shape

    def score(self, call: Call) -> None:
        rows, dx = self.rows(call), call.dx[0]
        drows = None if dx is None else call.rooms.get("drows", dx).reshape(rows.logits.shape)
        call.device.softmax_cross_entropy(rows, not self.counts_vary, call.dy, drows, call.output)
        if drows is not None and self.moves:
            moved = self.classes_last(call, dx)
            moved[...] = drows.reshape(moved.shape)
