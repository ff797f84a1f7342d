"""A stretch of one axis: from `start` to `stop`, or one of so many equal parts."""

from typing import Self

from pydantic import Field, model_validator

from pscluster.common.errors import InputError
from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.base.shapes import Shape, logical
from pscluster.worker.engine.layers.base import Call, Layer, register
from pscluster.worker.engine.layers.options import Options


class SliceOptions(Options):
    axis: int | None = None
    start: int | None = None
    stop: int | None = None
    part: int | None = Field(None, ge=0)
    parts: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.part is None) != (self.parts is None) or (self.part or 0) >= (self.parts or 1):
            raise Refusal("give both `parts` and a `part` below that, counted from 0", "part")
        if self.parts and (self.start, self.stop) != (None, None):
            raise Refusal("give `start` and `stop`, or `part` and `parts`", "parts")
        return self


@register("slice", SliceOptions)
class Slice(Layer[SliceOptions]):
    precision = "either"
    reads = "neither"

    def set_up(self) -> Shape:
        options, shape, at = self.options, self.input_shapes[0], self.class_axis(self.options.axis) - 1
        size, wanted = shape[at], slice(options.start, options.stop)
        if options.parts and options.part is not None:
            if size % options.parts:
                problem = f"{options.parts} equal parts cannot be cut from the {size} values of axis {at + 1}"
                raise InputError(problem, key=("parts",))
            wanted = slice(size // options.parts * options.part, size // options.parts * (options.part + 1))
        if not range(size)[wanted] or any(abs(edge or 0) > size for edge in (wanted.start, wanted.stop)):
            raise InputError(f"{self.name} must take some of the {size} values of axis {at + 1}, and no more")
        self.part = (*[slice(None)] * (at + 1), wanted)
        return (*shape[:at], len(range(size)[wanted]), *shape[at + 1 :])

    def forward(self, call: Call) -> None:
        logical(call.output)[...] = logical(call.inputs[0])[self.part]

    def backward(self, call: Call) -> None:
        call.dx[0].fill(0)
        logical(call.dx[0])[self.part] = logical(call.dy)
