"""Cross-correlation over an image, as torch.nn.Conv2d."""

import itertools
import math

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.operations import ConvPass
from pscluster.worker.engine.base.packing import ConvPacking, choose_packing
from pscluster.worker.engine.base.shapes import Shape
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


@register("conv", ConvOptions)
class Conv(Affine[ConvOptions]):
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

    def set_up(self) -> Shape:
        options, depth = self.options, self.set_up_window() // self.options.groups
        shape = (options.filters, depth, *self.window[:2])
        self.add_weight_and_bias(options, shape, options.filters, math.prod(shape[1:]))
        return (options.filters, *self.window_positions(self.window))

    def rooms(self, use: Use) -> dict[str, Room]:
        packing = self.packing(use)
        shape = packing.filters_shape(self.tensors[0].spec.shape[0])
        rooms = {"filters": Room(shape, "both", use.dtype), "dfilters": Room(shape, "backward", use.dtype)}
        if packing.unfolds:
            shape = packing.unfolded_shape(use.n, self.output_shape[1:])
            rooms["unfolded"] = Room(shape, "both" if use.learns else "forward", use.dtype)
            if use.passes_back:
                rooms["dunfolded"] = Room(shape, "backward", use.dtype)
        return rooms

    def needs(self, use: Use) -> tuple[bool, bool]:
        return use.learns and not self.packing(use).unfolds, use.relu

    def packing(self, use: Use) -> ConvPacking:
        channels, groups = self.input_shapes[0][0], self.options.groups
        if use.gpu:
            return choose_packing(self.window, channels, groups, math.prod(self.output_shape[1:]))
        return ConvPacking(self.window, channels // groups)

    def passes(self, call: Call, packing: ConvPacking) -> tuple[ConvPass, ConvPass, ConvPass]:
        """Returns the passes that give the output, the filters' gradient and the input's gradient."""
        window, rooms = packing.packed_window, call.rooms
        x, dx = rooms.get("unfolded", call.inputs[0]), rooms.get("dunfolded", call.dx[0])
        return (
            ConvPass("y", window, x, rooms["filters"], call.output, self.finish(call)),
            ConvPass("filters", window, x, rooms.get("dfilters"), call.dy),
            ConvPass("x", window, dx, rooms["filters"], call.dy),
        )

    def prepare(self, call: Call) -> None:
        wanted = True, call.use.learns, call.use.passes_back
        for conv in itertools.compress(self.passes(call, self.packing(call.use)), wanted):
            call.device.plan_conv(conv)

    def forward(self, call: Call) -> None:
        device, packing = call.device, self.packing(call.use)
        device.pack_filters(packing, call.params[0], call.rooms["filters"])
        if packing.unfolds:
            device.unfold(packing, call.inputs[0], call.rooms["unfolded"])
        device.convolve(self.passes(call, packing)[0])

    def backward(self, call: Call) -> None:
        device, packing = call.device, self.packing(call.use)
        _, to_filters, to_input = self.passes(call, packing)
        self.begin_backward(call, self.options.filters)
        if call.grads:
            with call.aside():
                device.convolve(to_filters)
                device.unpack_filters(packing, to_filters.filters, call.grads[0])
        if call.dx[0] is not None:
            device.convolve(to_input)
            if packing.unfolds:
                device.fold(packing, to_input.x, call.dx[0])
