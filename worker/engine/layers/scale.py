"""Multiplies by a tensor, adds one, or both. Each spans some axes, and is repeated along the others.

A second input takes the place of the multiplier, or in `bias` of the term. It is then each sample's own.
"""

import math

from pydantic import Field

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.initial import Init
from pscluster.worker.engine.base.shapes import Array, Shape, describe, logical
from pscluster.worker.engine.layers.base import Call, Layer, OptionsT, Room, Use, register
from pscluster.worker.engine.layers.options import LearnedOptions, TrainedOptions


class ScaleOptions(LearnedOptions):
    axis: int = 1
    axes: int = Field(1, ge=-1)
    """-1 is all from `axis` on, and 0 gives a single number."""
    init: Init = 1.0


class BiasOptions(TrainedOptions):
    axis: int = 1
    axes: int = Field(1, ge=-1)
    init: Init = 0.0


class Spanning(Layer[OptionsT]):
    arity = (1, 2)

    def set_up_span(self, axis: int, axes: int) -> Shape:
        """Returns the shape of a tensor."""
        shape, second = self.input_shapes[0], self.input_shapes[1:]
        start = self.check_axis(axis) - 1
        if second and (given := sorted(self.options.model_fields_set & {"axes", "init"})):
            raise InputError("has no effect with a second input; remove one of the two", key=(given[0],))
        if second:
            axes = len(second[0]) if math.prod(second[0]) > 1 else 0
        span = shape[start:] if axes < 0 else shape[start : start + axes]
        if len(span) < axes or (second and axes and span != second[0]):
            wanted = describe(second[0]) if second else f"{axes} axes"
            problem = (
                f"{self.name} gets {describe(shape)}, which does not have {wanted} from axis {start + 1} on"
            )
            raise InputError(problem, key=("axis",))
        self.spread = (*[1] * start, *span, *[1] * (len(shape) - start - len(span)))
        self.repeated = tuple(axis + 1 for axis, size in enumerate(self.spread) if size == 1)
        self.by_channel = len(span) == 1 and start == (0 if len(shape) == 3 else len(shape) - 1)
        return span or (1,)

    def operand(self, array: Array, *, of_samples: bool = False) -> Array:
        return logical(array).reshape(-1, *self.spread) if of_samples else array.reshape(self.spread)

    def sum_over_batch(self, call: Call, terms: Array, out: Array) -> None:
        if self.by_channel:
            return call.device.column_sums(terms.reshape(-1, out.size), out)
        out[...] = logical(terms).sum(axis=(0, *self.repeated)).reshape(out.shape)

    def sum_each_sample(self, terms: Array, out: Array) -> None:
        logical(out)[...] = logical(terms).sum(axis=self.repeated).reshape(logical(out).shape)


@register("scale", ScaleOptions)
class Scale(Spanning[ScaleOptions]):
    reads = "inputs"

    def set_up(self) -> Shape:
        options = self.options
        span = self.set_up_span(options.axis, options.axes)
        if len(self.input_shapes) == 1:
            self.add_tensor("weight", span, options.init)
        if options.bias:
            self.add_tensor("bias", span, options.bias_init)
        return self.input_shapes[0]

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"terms": self.like_input(use, "backward")}

    def forward(self, call: Call) -> None:
        y = call.xp.multiply(logical(call.inputs[0]), self._multiplier(call), out=logical(call.output))
        if self.options.bias:
            y += self.operand(call.params[-1])

    def backward(self, call: Call) -> None:
        terms = call.xp.multiply(call.dy, call.inputs[0], out=call.rooms["terms"])
        if len(call.inputs) == 1 and call.grads:
            self.sum_over_batch(call, terms, call.grads[0])
        if len(call.inputs) == 2 and call.dx[1] is not None:
            self.sum_each_sample(terms, call.dx[1])
        if self.options.bias and call.grads:
            self.sum_over_batch(call, call.dy, call.grads[-1])
        if call.dx[0] is not None:
            call.xp.multiply(logical(call.dy), self._multiplier(call), out=logical(call.dx[0]))

    def _multiplier(self, call: Call) -> Array:
        given = len(call.inputs) == 2
        return self.operand(call.inputs[1] if given else call.params[0], of_samples=given)


@register("bias", BiasOptions)
class Bias(Spanning[BiasOptions]):
    reads = "neither"

    def set_up(self) -> Shape:
        span = self.set_up_span(self.options.axis, self.options.axes)
        if len(self.input_shapes) == 1:
            self.add_tensor("bias", span, self.options.init)
        return self.input_shapes[0]

    def forward(self, call: Call) -> None:
        term = self.operand((call.params or call.inputs)[-1], of_samples=not call.params)
        call.xp.add(logical(call.inputs[0]), term, out=logical(call.output))

    def backward(self, call: Call) -> None:
        if call.grads:
            self.sum_over_batch(call, call.dy, call.grads[0])
        if len(call.inputs) == 2 and call.dx[1] is not None:
            self.sum_each_sample(call.dy, call.dx[1])
        if call.dx[0] is not None:
            call.dx[0][...] = call.dy
