"""The maximum or the mean of each window, as torch.nn.MaxPool2d and AvgPool2d."""

from typing import Literal, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from pscluster.common.errors import InputError
from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.base.shapes import Shape, describe, stored_shape
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import Extents, Margins, Options, make_window


class WindowOptions(Options):
    kernel: Extents | None = None
    stride: Extents | None = None
    padding: Margins = 0
    ceil: bool = False
    whole_image: bool = Field(False, alias="global")

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if not self.whole_image and self.kernel is None:
            raise Refusal("this key is required, unless `global: true` pools the whole image", "kernel")
        for key in ("kernel", "stride", "padding", "ceil"):
            if self.whole_image and key in self.model_fields_set:
                raise Refusal("has no effect with `global: true`; remove one of the two", key)
        return self


class PoolOptions(WindowOptions):
    mode: Literal["max", "avg", "average"] = "max"
    count_padding: bool = True

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "max" and "count_padding" in self.model_fields_set:
            raise Refusal("has no effect on a maximum; remove it, or use `mode: avg`", "count_padding")
        return self


WindowT = TypeVar("WindowT", bound=WindowOptions)


class Pooling(Layer[WindowT]):
    def set_up(self) -> Shape:
        options, (channels, *size) = self.options, self.image_shape()
        kernel = options.kernel or size
        self.window = window = make_window(kernel, options.stride or kernel, options.padding)
        # This rule is what keeps at least one real pixel in every window.
        if window.pad_y >= window.height or window.pad_x >= window.width:
            raise InputError(
                f"the padding {describe(window[4:6])} must be less than the kernel {describe(window[:2])}",
                key=("padding",),
            )
        return (channels, *self.window_positions(window, ceil=options.ceil))


@register("pool", PoolOptions)
class Pool(Pooling[PoolOptions]):
    precision = "either"
    reads = "neither"

    def rooms(self, use: Use) -> dict[str, Room]:
        dtype = np.uint8 if use.gpu and self.window.height * self.window.width <= 256 else np.int32
        winners = Room(stored_shape(use.n, self.output_shape), "both", dtype)
        return {"winners": winners} if self.options.mode == "max" else {}

    def forward(self, call: Call) -> None:
        if self.options.mode == "max":
            call.device.max_pool(self.window, call.inputs[0], call.output, call.rooms["winners"])
        else:
            call.device.average_pool(self.window, self.options.count_padding, call.inputs[0], call.output)

    def backward(self, call: Call) -> None:
        if self.options.mode == "max":
            call.device.max_pool_gradient(self.window, call.dy, call.rooms["winners"], call.dx[0])
        else:
            call.device.average_pool_gradient(self.window, self.options.count_padding, call.dy, call.dx[0])
