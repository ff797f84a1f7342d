"""Normalises each channel over the samples of one pass, as torch.nn.BatchNorm1d and BatchNorm2d.

One vector alone has no variance. PyTorch refuses it, but a worker's share can be that small, so such a
pass normalises with the running statistics and leaves them as they are.
"""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from pscluster.common.errors import InputError
from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.base.initial import Init
from pscluster.worker.engine.base.shapes import Array, Shape, describe
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import LearnedOptions


class BatchNormOptions(LearnedOptions):
    init: Init = 1.0
    eps: float = Field(1e-5, ge=1e-30)
    momentum: float = Field(0.1, ge=0, le=1)
    affine: bool = True
    statistics: Literal["auto", "batch", "running"] = "auto"
    """What it normalises with. `auto` takes the batch's in training, and the running ones otherwise."""
    running: Literal["means", "sums"] = "means"
    """`sums` keeps decaying sums and their weight, as Caffe does. They owe nothing to a starting value."""

    @model_validator(mode="after")
    def _check_affine(self) -> Self:
        for key in ("init", "bias_init", "bias", "lr_mult", "decay_mult"):
            if not self.affine and key in self.model_fields_set:
                raise Refusal("has no effect with `affine: false`; remove one of the two", key)
        return self


@register("batch_norm", BatchNormOptions)
class BatchNorm(Layer[BatchNormOptions]):
    reads = "neither"

    def set_up(self) -> Shape:
        options, shape = self.options, self.input_shapes[0]
        if len(shape) not in (1, 3):
            raise InputError(
                f"{self.name} needs a vector or an image, but gets {describe(shape)}; reshape it"
            )
        self.channels = shape[:1]
        if options.affine:
            self.add_weight_and_bias(options, self.channels, shape[0], fan_in=1)
        self.learned, sums = len(self.tensors), options.running == "sums"
        kind: Literal["constant", "buffer"] = "constant" if options.statistics == "running" else "buffer"
        self.add_tensor("mean_sum" if sums else "running_mean", self.channels, 0.0, kind=kind)
        self.add_tensor("var_sum" if sums else "running_var", self.channels, float(not sums), kind=kind)
        if sums:
            self.add_tensor("sum_weight", (1,), 0.0, kind=kind)
        return shape

    def rooms(self, use: Use) -> dict[str, Room]:
        rooms = dict.fromkeys(("mean", "variance", "deviation"), Room(self.channels))
        rooms |= dict.fromkeys(("dweight", "dbias", "factor"), Room(self.channels, "backward"))
        return rooms | {"normal": self.like_input(use, "both"), "terms": self.like_input(use, "backward")}

    def forward(self, call: Call) -> None:
        xp, x, y = call.xp, self._rows(call.inputs[0]), self._rows(call.output)
        normal, mean, variance = self._rows(call.rooms["normal"]), call.rooms["mean"], call.rooms["variance"]
        if self._measures(call):
            call.device.column_sums(x, mean)
            mean /= len(x)
            xp.subtract(x, mean, out=normal)
            call.device.column_sums(xp.multiply(normal, normal, out=y), variance)
            variance /= len(x)
        else:
            mean[...], variance[...] = call.params[self.learned : self.learned + 2]
            if self.options.running == "sums":
                weight = call.params[-1]
                for statistic in (mean, variance):
                    statistic *= (weight != 0) / (weight + (weight == 0))
            xp.subtract(x, mean, out=normal)
        deviation = xp.add(variance, self.options.eps, out=call.rooms["deviation"])
        normal /= xp.sqrt(deviation, out=deviation)
        xp.multiply(normal, call.params[0] if self.learned else 1, out=y)
        if self.learned == 2:
            y += call.params[1]

    def statistics(self, call: Call, new: Sequence[Array]) -> None:
        momentum, count = self.options.momentum, len(self._rows(call.inputs[0]))
        take = 1.0 if self.options.running == "sums" else momentum
        for index, (running, old) in enumerate(zip(new, call.params[self.learned :], strict=True)):
            running[...] = old
            if self._measures(call):
                running *= 1 - momentum
                if index == 2:
                    running += 1
                else:
                    measured = call.rooms["variance" if index else "mean"]
                    measured *= take * (count / (count - 1) if index else 1)
                    running += measured

    def backward(self, call: Call) -> None:
        xp, dy, normal = call.xp, self._rows(call.dy), self._rows(call.rooms["normal"])
        dweight, dbias, factor = (call.rooms[name] for name in ("dweight", "dbias", "factor"))
        call.device.column_sums(xp.multiply(dy, normal, out=self._rows(call.rooms["terms"])), dweight)
        call.device.column_sums(dy, dbias)
        for grad, value in zip(call.grads[: self.learned], (dweight, dbias), strict=False):
            grad[...] = value
        if call.dx[0] is None:
            return
        dx = self._rows(call.dx[0])
        if self._measures(call):
            # Take out of dy what would only move the batch's mean and variance.
            xp.multiply(normal, xp.divide(dweight, len(dy), out=factor), out=dx)
            dx += xp.divide(dbias, len(dy), out=factor)
            dy = xp.subtract(dy, dx, out=dx)
        xp.divide(call.params[0] if self.learned else 1, call.rooms["deviation"], out=factor)
        xp.multiply(dy, factor, out=dx)

    def _rows(self, array: Array) -> Array:
        return array.reshape(-1, *self.channels)

    def _measures(self, call: Call) -> bool:
        wanted = self.options.statistics == "batch" or (self.options.statistics == "auto" and call.training)
        return wanted and call.inputs[0].size > self.channels[0]
