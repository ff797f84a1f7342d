"""Gives some of a sample's axes another shape, with the values in the users' order."""

import math
from typing import Annotated

from pydantic import Field

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import Shape, copy_in_order, describe
from pscluster.worker.engine.layers.base import Call, Layer, OptionsT, register
from pscluster.worker.engine.layers.options import Options

MAX_AXES = 8


class FlattenOptions(Options):
    axis: int = 1
    end_axis: int = -1


class ReshapeOptions(Options):
    shape: list[Annotated[int, Field(ge=-1)]] = Field(max_length=MAX_AXES)
    """0 keeps the size that the axis has, and -1 takes what is left."""
    axis: int = 1
    """The first axis to replace. -1 is the place after the last."""
    axes: int | None = Field(None, ge=0)
    """How many axes to replace. By default, all from `axis` on are."""


class Rearrangement(Layer[OptionsT]):
    precision = "either"
    reads = "neither"

    def forward(self, call: Call) -> None:
        copy_in_order(call.inputs[0], call.output, self.output_shape)

    def backward(self, call: Call) -> None:
        copy_in_order(call.dy, call.dx[0], self.input_shapes[0])


@register("flatten", FlattenOptions)
class Flatten(Rearrangement[FlattenOptions]):
    def set_up(self) -> Shape:
        shape = self.input_shapes[0]
        first, last = self.check_axis(self.options.axis), self.check_axis(self.options.end_axis, "end_axis")
        if last < first:
            raise InputError(f"must not come before axis {first}", key=("end_axis",))
        return (*shape[: first - 1], math.prod(shape[first - 1 : last]), *shape[last:])


@register("reshape", ReshapeOptions)
class Reshape(Rearrangement[ReshapeOptions]):
    def set_up(self) -> Shape:
        options, shape = self.options, self.input_shapes[0]
        start = options.axis + len(shape) + 1 if options.axis < 0 else options.axis - 1
        stop = len(shape) if options.axes is None else start + options.axes
        if not 0 <= start <= stop <= len(shape):
            raise InputError(f"{self.name} gets {describe(shape)}, which lacks these axes", key=("axis",))
        kept = [*shape[start:], *[0] * MAX_AXES]
        sizes = [size or kept[index] for index, size in enumerate(options.shape)]
        values, known = math.prod(shape[start:stop]), abs(math.prod(sizes))
        if sizes.count(-1) == 1 and known:
            sizes[sizes.index(-1)] = values // known
        result = (*shape[:start], *sizes, *shape[stop:]) or (1,)
        if -1 in sizes or math.prod(sizes) != values or len(result) > MAX_AXES:
            raise InputError(
                f"{self.name} cannot make {describe(tuple(options.shape))} of {describe(shape[start:stop])}; "
                f"keep the number of values, with at most one -1 and {MAX_AXES} axes",
                key=("shape",),
            )
        return result
