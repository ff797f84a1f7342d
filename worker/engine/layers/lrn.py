"""Local response normalisation: y = x (k + alpha M)^-beta, where M is the mean of x^2 nearby."""

from pydantic import Field

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import Normalization, Shape
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import MAX_WINDOW, Options, make_window


class LrnOptions(Options):
    size: int = Field(5, ge=1, le=MAX_WINDOW)
    alpha: float = Field(1e-4, ge=0)
    beta: float = Field(0.75, ge=0)
    k: float = Field(1.0, gt=0)


@register("lrn", LrnOptions)
class Lrn(Layer[LrnOptions]):
    """Normalises over `size` channels, as torch.nn.LocalResponseNorm."""

    precision = "either"
    reads = "inputs"

    def set_up(self) -> Shape:
        options, shape = self.options, self.image_shape()
        before, after = (min(reach // 2, shape[0] - 1) for reach in (options.size, options.size - 1))
        self.terms = Normalization(before, after, options.alpha / options.size, options.beta, options.k)
        return shape

    def forward(self, call: Call) -> None:
        call.device.lrn(self.terms, call.inputs[0], call.output)

    def backward(self, call: Call) -> None:
        call.device.lrn_gradient(self.terms, call.inputs[0], call.dy, call.dx[0])


@register("spatial_lrn", LrnOptions)
class SpatialLrn(Layer[LrnOptions]):
    """Normalises over `size` by `size` pixels of one channel, with zeros beyond the edges."""

    def set_up(self) -> Shape:
        if self.options.size % 2 == 0:
            raise InputError("must be odd, so that the window has a centre", key=("size",))
        self.window = make_window(self.options.size, 1, self.options.size // 2)
        return self.image_shape()

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"base": self.like_input(use, "both"), "terms": self.like_input(use, "backward")}

    def forward(self, call: Call) -> None:
        xp, x, y, base = call.xp, call.inputs[0], call.output, call.rooms["base"]
        call.device.average_pool(self.window, True, xp.multiply(x, x, out=y), base)
        base *= self.options.alpha
        base += self.options.k
        xp.power(base, -self.options.beta, out=y)
        y *= x

    def backward(self, call: Call) -> None:
        xp, options, base, dx = call.xp, self.options, call.rooms["base"], call.dx[0]
        terms = xp.multiply(call.dy, call.output, out=call.rooms["terms"])
        terms /= base
        call.device.average_pool_gradient(self.window, True, terms, dx)
        dx *= call.inputs[0]
        dx *= -2 * options.alpha * options.beta
        xp.power(base, -options.beta, out=terms)
        terms *= call.dy
        dx += terms
