"""Makes a loss of any layer's values: their mean, or their sum."""

import math

from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, register
from pscluster.worker.engine.layers.score import ReducedOptions, Score


@register("total", ReducedOptions)
class Total(Score[ReducedOptions]):
    arity = (1, 1)

    def set_up(self) -> Shape:
        self.size = math.prod(self.input_shapes[0])
        self.summed = self.size if self.options.reduce == "sum" else 1
        return (1, 2)

    def score(self, call: Call) -> None:
        self.give(call, call.inputs[0].reshape(call.use.n, -1).mean(axis=1))
        if call.dx[0] is not None:
            call.dx[0][...] = call.dy / self.size
