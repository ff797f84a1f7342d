"""Joins its inputs along one axis: by default, vectors end to end and images by channel."""

import itertools

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import Shape, describe, logical
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class ConcatOptions(Options):
    axis: int | None = None


@register("concat", ConcatOptions)
class Concat(Layer[ConcatOptions]):
    arity = (2, None)
    precision = "either"
    reads = "neither"

    def set_up(self) -> Shape:
        first, at = self.input_shapes[0], self.class_axis(self.options.axis) - 1
        for index, shape in enumerate(self.input_shapes):
            if len(shape) != len(first) or (shape[:at], shape[at + 1 :]) != (first[:at], first[at + 1 :]):
                raise InputError(
                    f"{self.name} cannot join {describe(first)} and {describe(shape)}; the inputs must be "
                    f"alike in all but axis {at + 1}, such as images of one height and width (adjust padding "
                    "or stride)",
                    key=("inputs", index),
                )
        edges = [0, *itertools.accumulate(shape[at] for shape in self.input_shapes)]
        self.parts = [(*[slice(None)] * (at + 1), slice(*pair)) for pair in itertools.pairwise(edges)]
        return (*first[:at], edges[-1], *first[at + 1 :])

    def forward(self, call: Call) -> None:
        for part, x in zip(self.parts, call.inputs, strict=True):
            logical(call.output)[part] = logical(x)

    def backward(self, call: Call) -> None:
        for part, dx in zip(self.parts, call.dx, strict=True):
            if dx is not None:
                logical(dx)[...] = logical(call.dy)[part]
