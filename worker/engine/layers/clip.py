"""Keeps values within a range, as torch.clamp."""

from typing import Self

from pydantic import model_validator

from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class ClipOptions(Options):
    min: float
    max: float

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max < self.min:
            raise Refusal(f"must be at least min, which is {self.min:g}", "max")
        return self


@register("clip", ClipOptions)
class Clip(Layer[ClipOptions]):
    def forward(self, call: Call) -> None:
        xp, y = call.xp, call.output
        xp.minimum(xp.maximum(call.inputs[0], self.options.min, out=y), self.options.max, out=y)

    def backward(self, call: Call) -> None:
        dx = call.xp.equal(call.inputs[0], call.output, out=call.dx[0])
        dx *= call.dy
