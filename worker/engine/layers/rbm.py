"""A restricted Boltzmann machine, trained by contrastive divergence (Hinton, 2002).

Its figure is the squared error of a sample's first reconstruction. Visible units are never sampled, the
gradient uses probabilities, and the layers below get none of it.
"""

import math

from pydantic import Field

from pscluster.worker.engine.base.initial import Init
from pscluster.worker.engine.base.shapes import Array, Shape, logical
from pscluster.worker.engine.layers.base import Call, Room, Use, register
from pscluster.worker.engine.layers.options import TrainedOptions, Width
from pscluster.worker.engine.layers.score import Score
from pscluster.worker.engine.layers.sigmoid import sigmoid


class RbmOptions(TrainedOptions):
    units: Width
    steps: int = Field(1, ge=1, le=100)
    gaussian: bool = False
    """The hidden units are linear, with noise of deviation 1."""
    init: Init = "gaussian"
    bias_init: Init = 0.0


@register("rbm", RbmOptions)
class Rbm(Score[RbmOptions]):
    arity = (1, 1)
    opaque = True
    random = True
    weight = 1.0

    def set_up(self) -> Shape:
        options, self.visible = self.options, math.prod(self.input_shapes[0])
        self.add_tensor("weight", (options.units, self.visible), options.init, fan_in=self.visible)
        self.add_tensor("bias_visible", (self.visible,), options.bias_init, fan_in=options.units)
        self.add_tensor("bias", (options.units,), options.bias_init, fan_in=self.visible)
        return (1, 2)

    def rooms(self, use: Use) -> dict[str, Room]:
        """The data's units are stacked on the model's, so that one product gives their difference."""
        units, draws = self.options.units, self.options.steps * (1 + self.options.gaussian)
        shapes = {
            "v": (2, use.n, self.visible),
            "h": (2, use.n, units),
            "error": (use.n, self.visible),
            "sample": (use.n, units),
            "noise": (use.n, draws * units),
        }
        return {name: Room(shape, "backward") for name, shape in shapes.items()}

    def score(self, call: Call) -> None:
        xp, device, rooms, (weight, visible_bias, _) = call.xp, call.device, call.rooms, call.params
        v, h, error = rooms["v"], rooms["h"], rooms["error"]
        given = logical(call.inputs[0])
        v[0].reshape(given.shape)[...] = given
        device.uniform(call.key, rooms["noise"])
        self._hidden(call, v[0], h[0])
        for step in range(self.options.steps if call.grads else 1):
            device.matmul(self._sample(call, h[min(step, 1)], step), weight, v[1])
            sigmoid(xp, xp.add(v[1], visible_bias, out=v[1]), v[1])
            if not step:
                xp.square(xp.subtract(v[1], v[0], out=error), out=error)
                self.give(call, error.sum(axis=1))
            self._hidden(call, v[1], h[1])
        if not call.grads:
            return
        xp.subtract(v[1], v[0], out=error)
        error *= call.dy
        device.column_sums(error, call.grads[1])
        xp.negative(h[0], out=h[0])
        h *= call.dy
        hidden = h.reshape(-1, self.options.units)
        device.column_sums(hidden, call.grads[2])
        device.matmul(hidden.T, v.reshape(-1, self.visible), call.grads[0])

    def _hidden(self, call: Call, v: Array, h: Array) -> None:
        call.device.matmul(v, call.params[0].T, h)
        h += call.params[2]
        if not self.options.gaussian:
            sigmoid(call.xp, h, h)

    def _sample(self, call: Call, h: Array, step: int) -> Array:
        xp, sample = call.xp, call.rooms["sample"]
        noise = call.rooms["noise"].reshape(len(h), self.options.steps, -1, self.options.units)[:, step]
        if not self.options.gaussian:
            return xp.less(noise[:, 0], h, out=sample)
        normal = xp.sqrt(-2 * xp.log(noise[:, 0])) * xp.cos(2 * math.pi * noise[:, 1])  # Box and Muller.
        return xp.add(h, normal, out=sample)
