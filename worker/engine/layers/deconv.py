"""The transpose of a convolution, which enlarges an image, as torch.nn.ConvTranspose2d."""

import math

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.operations import ConvPass
from pscluster.worker.engine.base.packing import ConvPacking
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, Use, register
from pscluster.worker.engine.layers.conv import Conv, ConvOptions


@register("deconv", ConvOptions)
class Deconv(Conv):
    def set_up(self) -> Shape:
        options, channels = self.options, self.set_up_window()
        window, shape = self.window, (channels, options.filters // options.groups, *self.window[:2])
        self.add_weight_and_bias(options, shape, options.filters, math.prod(shape[1:]))
        axes = zip(self.input_shapes[0][1:], window[2:4], window.reach, window[4:6], strict=True)
        sizes = [(size - 1) * stride + reach - 2 * pad for size, stride, reach, pad in axes]
        if min(sizes) < 1:
            raise InputError(f"leaves nothing of the output of {self.name}; lower it", key=("padding",))
        return (options.filters, *sizes)

    def packing(self, use: Use) -> ConvPacking:
        return ConvPacking(self.window, self.options.filters // self.options.groups)

    def passes(self, call: Call, packing: ConvPacking) -> tuple[ConvPass, ConvPass, ConvPass]:
        """Returns a convolution's passes, with the input and the output in each other's places."""
        return (
            ConvPass("x", self.window, call.output, call.rooms["filters"], call.inputs[0]),
            ConvPass("filters", self.window, call.dy, call.rooms.get("dfilters"), call.inputs[0]),
            ConvPass("y", self.window, call.dy, call.rooms["filters"], call.dx[0]),
        )

    def forward(self, call: Call) -> None:
        super().forward(call)
        self.finish_forward(call, self.options.filters)
