"""y = x W' + b, as torch.nn.Linear after torch.flatten; on a sequence, at each step."""

import math
from dataclasses import replace

import numpy as np

from pscluster.worker.engine.base.shapes import Array, Shape, is_reordered
from pscluster.worker.engine.layers.affine import Affine
from pscluster.worker.engine.layers.base import Call, Room, Use, register
from pscluster.worker.engine.layers.options import LearnedOptions, Width


class DenseOptions(LearnedOptions):
    units: Width
    axis: int | None = None
    """The axes from this one on are the features."""
    transpose: bool = False
    """The weight is [features, units]."""


@register("dense", DenseOptions)
class Dense(Affine[DenseOptions]):
    def set_up(self) -> Shape:
        options, shape = self.options, self.input_shapes[0]
        kept = self.check_axis((2 if len(shape) == 2 else 1) if options.axis is None else options.axis) - 1
        self.features, self.steps = math.prod(shape[kept:]), math.prod(shape[:kept])
        output = (*shape[:kept], options.units)
        # The weight's columns are in C, H, W order and images are stored as H, W, C.
        self.reorders, self.reorders_output = is_reordered(shape), is_reordered(output)
        sizes = (self.features, options.units) if options.transpose else (options.units, self.features)
        self.add_weight_and_bias(options, sizes, options.units, self.features)
        return output

    def rooms(self, use: Use) -> dict[str, Room]:
        rooms, rows = {}, use.n * self.steps
        if self.reorders:
            rooms["rows"] = Room((rows, self.features), "both", use.dtype)
            rooms["drows"] = Room((rows, self.features), "backward", use.dtype)
        if self.reorders_output:
            rooms["y"] = rooms["dy"] = Room((rows, self.options.units), "both", use.dtype)
        if use.dtype is not np.float32:
            rooms["weight"] = Room(self.tensors[0].spec.shape, "both", use.dtype)
        return rooms

    def needs(self, use: Use) -> tuple[bool, bool]:
        return use.learns and not self.reorders, use.relu

    def forward(self, call: Call) -> None:
        device, inner = call.device, self._inner(call)
        if self.reorders:
            _to_planes(call, call.inputs[0], call.rooms["rows"])
        if "weight" in call.rooms:
            device.convert(call.params[0], call.rooms["weight"])
        device.matmul(self._rows(call), self._weight(call).T, inner.output.reshape(-1, self.options.units))
        self.finish_forward(inner, self.options.units)
        if self.reorders_output:
            _from_planes(call, inner.output, call.output)

    def backward(self, call: Call) -> None:
        device, inner, dx = call.device, self._inner(call), call.dx[0]
        if self.reorders_output:
            _to_planes(call, call.dy, inner.dy)
        self.begin_backward(inner, self.options.units)
        dy = inner.dy.reshape(-1, self.options.units)
        if call.grads:
            left, right = (self._rows(call), dy) if self.options.transpose else (dy, self._rows(call))
            with call.aside():
                device.matmul(left.T, right, call.grads[0])
        if dx is not None:
            drows = call.rooms["drows"] if self.reorders else dx.reshape(-1, self.features)
            device.matmul(dy, self._weight(call), drows)
            if self.reorders:
                _from_planes(call, drows, dx)

    def _inner(self, call: Call) -> Call:
        """Returns the call with its output and that output's gradient in the users' order of axes."""
        if not self.reorders_output:
            return call
        return replace(call, output=call.rooms["y"], dy=call.rooms["dy"])

    def _rows(self, call: Call) -> Array:
        return call.rooms["rows"] if self.reorders else call.inputs[0].reshape(-1, self.features)

    def _weight(self, call: Call) -> Array:
        """Returns the weight as [units, features]."""
        weight = call.rooms.get("weight", call.params[0])
        return weight.T if self.options.transpose else weight


def _to_planes(call: Call, images: Array, out: Array) -> None:
    n, channels = len(images), images.shape[-1]
    call.device.transpose(images.reshape(n, -1, channels), out.reshape(n, channels, -1))


def _from_planes(call: Call, planes: Array, out: Array) -> None:
    n, channels = len(out), out.shape[-1]
    call.device.transpose(planes.reshape(n, channels, -1), out.reshape(n, -1, channels))
