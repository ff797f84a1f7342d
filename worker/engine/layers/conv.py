"""Cross-correlation over an image, as torch.nn.Conv2d."""

import math

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.packing import ConvPacking, choose_packing
from pscluster.worker.engine.base.shapes import Array, Shape
from pscluster.worker.engine.layers.affine import Affine
from pscluster.worker.engine.layers.base import Call, Room, Use, register
from pscluster.worker.engine.layers.options import Extents, LearnedOptions, Margins, Width, make_window


class ConvOptions(LearnedOptions):
    filters: Width
    kernel: Extents
    stride: Extents = 1
    padding: Margins = 0
    dilation: Extents = 1
    groups: Width = 1


class Convolution(Affine[ConvOptions]):
    def set_up_window(self) -> int:
        """Returns the input's channels."""
        options, channels = self.options, self.image_shape()[0]
        if channels % options.groups or options.filters % options.groups:
            raise InputError(
                f"{options.groups} groups must divide both the {channels} input channels and the "
                f"{options.filters} filters of {self.name}",
                key=("groups",),
            )
        self.window = make_window(options.kernel, options.stride, options.padding, options.dilation)
        return channels


@register("conv", ConvOptions)
class Conv(Convolution):
    def set_up(self) -> Shape:
        options, depth = self.options, self.set_up_window() // self.options.groups
        shape = (options.filters, depth, *self.window[:2])
        self.add_weight_and_bias(options, shape, options.filters, math.prod(shape[1:]))
        return (options.filters, *self.window_positions(self.window))

    def rooms(self, use: Use) -> dict[str, Room]:
        packing = self._packing(use)
        shape = packing.filters_shape(self.options.filters)
        rooms = {"filters": Room(shape, "both", use.dtype), "dfilters": Room(shape, "backward", use.dtype)}
        if packing.unfolds:
            shape = packing.unfolded_shape(use.n, self.output_shape[1:])
            rooms["unfolded"] = Room(shape, "both" if use.learns else "forward", use.dtype)
            if use.passes_back:
                rooms["dunfolded"] = Room(shape, "backward", use.dtype)
        return rooms

    def needs(self, use: Use) -> tuple[bool, bool]:
        return use.learns and not self._packing(use).unfolds, use.relu

    def prepare(self, call: Call) -> None:
        window, x, rooms = self._packing(call.use).packed_window, self._image(call), call.rooms
        call.device.plan_conv("y", window, x, rooms["filters"], call.output, self.finish(call))
        if call.use.learns:
            call.device.plan_conv("filters", window, x, rooms["dfilters"], call.dy)
        if call.use.passes_back:
            call.device.plan_conv("x", window, rooms.get("dunfolded", call.dx[0]), rooms["filters"], call.dy)

    def forward(self, call: Call) -> None:
        device, packing, filters = call.device, self._packing(call.use), call.rooms["filters"]
        device.pack_filters(packing, call.params[0], filters)
        if packing.unfolds:
            device.unfold(packing, call.inputs[0], call.rooms["unfolded"])
        device.conv(packing.packed_window, self._image(call), filters, call.output, self.finish(call))

    def backward(self, call: Call) -> None:
        device, packing, rooms, dx = call.device, self._packing(call.use), call.rooms, call.dx[0]
        self.begin_backward(call, self.options.filters)
        if call.grads:
            with call.aside():
                device.conv_filter_gradient(
                    packing.packed_window, call.dy, self._image(call), rooms["dfilters"]
                )
                device.unpack_filters(packing, rooms["dfilters"], call.grads[0])
        if dx is not None:
            device.conv_input_gradient(
                packing.packed_window, call.dy, rooms["filters"], rooms.get("dunfolded", dx)
            )
            if packing.unfolds:
                device.fold(packing, rooms["dunfolded"], dx)

    def _packing(self, use: Use) -> ConvPacking:
        channels, groups = self.input_shapes[0][0], self.options.groups
        return (
            choose_packing(self.window, channels, groups, math.prod(self.output_shape[1:]))
            if use.gpu
            else ConvPacking(self.window, channels // groups)
        )

    def _image(self, call: Call) -> Array:
        return call.rooms.get("unfolded", call.inputs[0])
