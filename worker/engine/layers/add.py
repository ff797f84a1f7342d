"""The sum of inputs of one shape, each perhaps times a coefficient."""

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Call, Layer, Room, Use, register
from pscluster.worker.engine.layers.options import Options


class AddOptions(Options):
    coefficients: list[float] | None = None


@register("add", AddOptions)
class Add(Layer[AddOptions]):
    arity = (2, None)
    reads = "neither"

    def set_up(self) -> Shape:
        count, given = len(self.input_shapes), self.options.coefficients
        if given is not None and len(given) != count:
            raise InputError(f"needs one number for each of the {count} inputs", key=("coefficients",))
        self.coefficients = given or [1.0] * count
        return self.check_alike("add")

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"term": self.like_input(use, "forward")} if self.options.coefficients else {}

    def forward(self, call: Call) -> None:
        xp, y, total = call.xp, call.output, None
        for x, coefficient in zip(call.inputs, self.coefficients, strict=True):
            if coefficient != 1:
                x = xp.multiply(x, coefficient, out=y if total is None else call.rooms["term"])
            total = x if total is None else xp.add(total, x, out=y)

    def backward(self, call: Call) -> None:
        for dx, coefficient in zip(call.dx, self.coefficients, strict=True):
            if dx is not None:
                call.xp.multiply(call.dy, coefficient, out=dx)
