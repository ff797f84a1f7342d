"""What losses and metrics share. Each scores every sample apart, so sums over any split of a batch agree."""

import math
from abc import abstractmethod
from typing import ClassVar, Literal

from pscluster.common.errors import InputError
from pscluster.worker.data.samples.form import Input
from pscluster.worker.engine.base.operations import Labelled
from pscluster.worker.engine.base.shapes import Array, Shape, copy_in_order, describe, is_reordered, logical
from pscluster.worker.engine.layers.base import Call, Layer, OptionsT, Room, Use
from pscluster.worker.engine.layers.options import Options


class LossOptions(Options):
    weight: float = 1.0
    """The loss's weight in the sum that is minimised. With 0 it is only reported."""
    scale: float = 1.0
    """Multiplies the loss, both in training and as it is reported."""


class ReducedOptions(LossOptions):
    reduce: Literal["mean", "sum"] = "mean"
    """How one sample's values are combined. Samples are always averaged."""


class Score(Layer[OptionsT]):
    """A loss or a metric.

    No layer reads its output, [n, positions, 2]: a value, and 1 if the position counts.
    Its figure is `multiplier` times the sum of the values over the sum of the counts.
    """

    arity = (2, 2)
    target: Input | None = None
    """What its last input must be, if that is a label. Only the number of values matters, not the shape."""
    classes: int | None = None
    ignore: int | None = None
    """The label of the positions to leave out."""
    counts_vary = False
    """Whether ignored positions also leave the count. The gradient then depends on all the batch's labels."""
    summed = 1
    """If the figure sums terms whose mean the output gives, this is their number."""
    is_loss: ClassVar[bool] = True

    @property
    def weight(self) -> float:
        return getattr(self.options, "weight", 0.0)

    @property
    def multiplier(self) -> float:
        return getattr(self.options, "scale", 1.0) * self.summed

    @abstractmethod
    def score(self, call: Call) -> None:
        """Fills the output, and any gradient that is wanted: `call.dy` times that of the values' sum."""

    def forward(self, call: Call) -> None:
        """Does nothing: a score is worked out in backward, together with its gradient."""

    def backward(self, call: Call) -> None:
        self.score(call)

    def give(self, call: Call, values: Array) -> None:
        """Fills the output of a score that has one value a sample, and counts every sample."""
        call.output[:, 0, 0] = values
        call.output[:, 0, 1].fill(1)


class ClassScore(Score[OptionsT]):
    """Takes scores for the classes, and a class number for each of a sample's positions."""

    integer_inputs = (1,)

    def set_up_classes(self, axis: int | None, ignore: int | None) -> Shape:
        shape = self.input_shapes[0]
        self.axis, self.ignore = self.class_axis(axis), ignore
        self.classes = shape[self.axis - 1]
        if self.classes < 2:
            raise InputError(
                f"{self.options.type} needs scores for two or more classes, but gets {describe(shape)}; end "
                "with a dense layer of one unit a class, or use `loss: mse` for regression"
            )
        self.positions = math.prod(shape) // self.classes
        self.target = Input((self.positions,), integer=True)
        self.moves = self.axis != (1 if len(shape) == 3 else len(shape))
        """Whether the classes are not the last axis in memory."""
        return (self.positions, 2)

    def rooms(self, use: Use) -> dict[str, Room]:
        rows = Room((use.n * self.positions, self.classes or 0), "backward", use.dtype)
        return {"rows": rows, "drows": rows} if self.moves else {}

    def rows(self, call: Call) -> Labelled:
        """Returns the scores as [positions of all samples, classes], with their labels."""
        logits = call.rooms.get("rows", call.inputs[0]).reshape(-1, self.classes)
        if self.moves:
            moved = self.classes_last(call, call.inputs[0])
            logits.reshape(moved.shape)[...] = moved
        return Labelled(logits, logical(call.inputs[1]).reshape(-1), self.ignore)

    def classes_last(self, call: Call, batch: Array) -> Array:
        return call.xp.moveaxis(logical(batch), self.axis, -1)


class ValueScore(Score[OptionsT]):
    """Compares two inputs value by value, in the users' order. Their shapes may differ."""

    def set_up(self) -> Shape:
        self.size = math.prod(self.input_shapes[0])
        self.target = Input(self.input_shapes[0])
        self.summed = self.size if getattr(self.options, "reduce", None) == "sum" else 1
        return (1, 2)

    def rooms(self, use: Use) -> dict[str, Room]:
        own = self.like_input(use, "backward")
        return {"terms": own, "slope": own} | ({"target": own} if self._reorders else {})

    def targets(self, call: Call) -> Array:
        """Returns the second input, laid out as the first."""
        x, given = call.inputs
        if not self._reorders:
            return given.reshape(x.shape)
        copy_in_order(given, call.rooms["target"], self.input_shapes[0])
        return call.rooms["target"]

    def give_targets_gradient(self, call: Call, gradient: Array) -> None:
        copy_in_order(gradient, call.dx[1], self.input_shapes[1])

    def give_mean(self, call: Call, terms: Array) -> None:
        self.give(call, terms.reshape(len(terms), -1).mean(axis=1))

    @property
    def _reorders(self) -> bool:
        return len(set(self.input_shapes)) > 1 and any(map(is_reordered, self.input_shapes))
