"""y = outer tanh(inner x)."""

from typing import Self

from pydantic import model_validator

from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class TanhOptions(Options):
    inner: float = 1.0
    outer: float = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.outer:
            raise Refusal("must not be 0: the output is multiplied by it", "outer")
        return self


@register("tanh", TanhOptions)
class Tanh(Layer[TanhOptions]):
    reads = "output"

    def forward(self, call: Call) -> None:
        x, y, inner = call.inputs[0], call.output, self.options.inner
        call.xp.tanh(x if inner == 1 else call.xp.multiply(x, inner, out=y), out=y)
        if self.options.outer != 1:
            y *= self.options.outer

    def backward(self, call: Call) -> None:
        inner, outer = self.options.inner, self.options.outer
        dx = call.xp.multiply(call.output, call.output, out=call.dx[0])
        call.xp.subtract(outer * outer, dx, out=dx)
        if inner != outer:
            dx *= inner / outer
        dx *= call.dy
