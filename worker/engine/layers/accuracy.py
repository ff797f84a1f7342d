"""The share of labels that are among the `top_k` best scores. A tie counts against the label."""

from pydantic import Field

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, register
from pscluster.worker.engine.layers.options import Options
from pscluster.worker.engine.layers.score import ClassScore


class AccuracyOptions(Options):
    top_k: int = Field(1, ge=1)
    axis: int | None = None
    ignore_label: int | None = None


@register("accuracy", AccuracyOptions)
class Accuracy(ClassScore[AccuracyOptions]):
    precision = "either"
    is_loss = False

    def set_up(self) -> Shape:
        shape = self.set_up_classes(self.options.axis, self.options.ignore_label)
        if self.options.top_k > (self.classes or 0):
            raise InputError(f"must be at most the number of classes, {self.classes}", key=("top_k",))
        return shape

    def score(self, call: Call) -> None:
        call.device.accuracy(self.rows(call), self.options.top_k, call.output)
