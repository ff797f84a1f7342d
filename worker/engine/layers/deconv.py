"""The transpose of a convolution, which enlarges an image, as torch.nn.ConvTranspose2d."""

import math

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.packing import ConvPacking
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, Room, Use, register
from pscluster.worker.engine.layers.conv import Convolution, ConvOptions


@register("deconv", ConvOptions)
class Deconv(Convolution):
    def set_up(self) -> Shape:
        options, channels = self.options, self.set_up_window()
        window, shape = self.window, (channels, options.filters // options.groups, *self.window[:2])
        self.packing = ConvPacking(window, shape[1])
        self.add_weight_and_bias(options, shape, options.filters, math.prod(shape[1:]))
        axes = zip(self.input_shapes[0][1:], window[2:4], window.reach, window[4:6], strict=True)
        sizes = [(size - 1) * stride + reach - 2 * pad for size, stride, reach, pad in axes]
        if min(sizes) < 1:
            raise InputError(f"leaves nothing of the output of {self.name}; lower it", key=("padding",))
        return (options.filters, *sizes)

    def rooms(self, use: Use) -> dict[str, Room]:
        shape = self.packing.filters_shape(self.input_shapes[0][0])
        return {"filters": Room(shape, "both", use.dtype), "dfilters": Room(shape, "backward", use.dtype)}

    def prepare(self, call: Call) -> None:
        call.device.plan_conv("x", self.window, call.output, call.rooms["filters"], call.inputs[0])
        if call.use.learns:
            call.device.plan_conv("filters", self.window, call.dy, call.rooms["dfilters"], call.inputs[0])
        if call.use.passes_back:
            call.device.plan_conv("y", self.window, call.dy, call.rooms["filters"], call.dx[0])

    def forward(self, call: Call) -> None:
        call.device.pack_filters(self.packing, call.params[0], call.rooms["filters"])
        call.device.conv_input_gradient(self.window, call.inputs[0], call.rooms["filters"], call.output)
        self.finish_forward(call, self.options.filters)

    def backward(self, call: Call) -> None:
        self.begin_backward(call, self.options.filters)
        if call.grads:
            with call.aside():
                call.device.conv_filter_gradient(self.window, call.inputs[0], call.dy, call.rooms["dfilters"])
                call.device.unpack_filters(self.packing, call.rooms["dfilters"], call.grads[0])
        if call.dx[0] is not None:
            call.device.conv(self.window, call.dy, call.rooms["filters"], call.dx[0])
