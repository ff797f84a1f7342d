"""Pulls similar pairs together, and pushes others a margin apart (Hadsell, Chopra and LeCun, 2006)."""

from pydantic import Field

from pscluster.common.errors import InputError
from pscluster.worker.data.samples.form import Input
from pscluster.worker.engine.base.shapes import Shape, describe
from pscluster.worker.engine.layers.base import Call, Room, Use, register
from pscluster.worker.engine.layers.score import LossOptions, Score

LEAST_DISTANCE = 1e-12


class ContrastiveOptions(LossOptions):
    margin: float = Field(1.0, ge=0)
    squared: bool = False
    """The margin is that of the squared distance, and what is missing of it is not squared."""


@register("contrastive", ContrastiveOptions)
class Contrastive(Score[ContrastiveOptions]):
    arity = (3, 3)

    def set_up(self) -> Shape:
        a, b = self.input_shapes[:2]
        if a != b:
            problem = f"{self.name} cannot compare {describe(a)} and {describe(b)}; give both one shape"
            raise InputError(problem, key=("inputs", 1))
        self.target = Input((1,))
        return (1, 2)

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"apart": self.like_input(use, "backward")}

    def score(self, call: Call) -> None:
        xp, n, margin = call.xp, call.use.n, self.options.margin
        apart = xp.subtract(call.inputs[0], call.inputs[1], out=call.rooms["apart"]).reshape(n, -1)
        squares, similar = (apart * apart).sum(axis=1), call.inputs[2].reshape(n) != 0
        if self.options.squared:
            cost = xp.maximum(margin - squares, 0)
            slope = -xp.sign(cost)
        else:
            distance = xp.sqrt(squares)
            lacking = xp.maximum(margin - distance, 0)
            cost, slope = lacking * lacking, -lacking / xp.maximum(distance, LEAST_DISTANCE)
        self.give(call, xp.where(similar, squares, cost) / 2)
        for dx, sign in zip(call.dx, (1, -1, 0), strict=True):
            if dx is not None and sign:
                factor = (slope * ~similar + similar) * call.dy * sign
                xp.multiply(apart, factor[:, None], out=dx.reshape(n, -1))
            elif dx is not None:
                dx.fill(0)
