"""Turns each whole number of a vector into a row: of a learned table, or of the identity."""

from typing import Self

from pydantic import model_validator

from pscluster.common.errors import InputError
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.base.initial import Distribution, Init
from pscluster.worker.engine.base.shapes import Shape, describe
from pscluster.worker.engine.layers.base import Call, Layer, Opaque, OptionsT, Room, Use, register
from pscluster.worker.engine.layers.options import Name, Options, TrainedOptions, Width


class OneHotOptions(Options):
    vocabulary: Width


class EmbeddingOptions(TrainedOptions):
    vocabulary: Width | None = None
    units: Width
    init: Init = Distribution.model_construct(type="gaussian", std=1.0)
    sharded: bool = False
    table: Name | None = None
    optimizer: OptimizerSpec | None = None

    @property
    def spread(self) -> tuple[float, float] | None:
        """Returns the standard deviation and the mean of the first values, if those two describe them."""
        if isinstance(self.init, float | int):
            return 0.0, float(self.init)
        own = Distribution.model_construct(type=self.init) if isinstance(self.init, str) else self.init
        return (own.std, own.mean) if (own.type, own.sparse, own.fan) == ("gaussian", None, None) else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.sharded:
            if self.vocabulary is None:
                raise Refusal("this key is required, unless the layer has `sharded: true`", "vocabulary")
            for key in ("table", "optimizer"):
                if getattr(self, key) is not None:
                    raise Refusal("belongs to `sharded: true`; set that, or remove it", key)
        elif self.vocabulary is not None:
            raise Refusal("a sharded table has a row for any key; remove this", "vocabulary")
        elif self.params is not None:
            raise Refusal("a sharded table is no tensor; to share one, give the layers one `table`", "params")
        elif self.spread is None:
            raise Refusal("a sharded table starts from a number, or a gaussian with `mean` and `std`", "init")
        return self


class RowLookup(Layer[OptionsT]):
    integer_inputs = (0,)

    def set_up_rows(self, vocabulary: int | None, units: int) -> Shape:
        self.indexes, shape = vocabulary, self.input_shapes[0]
        if len(shape) != 1:
            raise InputError(
                f"{self.name} needs a vector of whole numbers, but gets {describe(shape)}; flatten it"
            )
        return (*shape, units)


@register("embedding", EmbeddingOptions)
class EmbeddingLayer(RowLookup[EmbeddingOptions]):
    """As torch.nn.Embedding.

    If it is `sharded`, `TableNet` puts each key's row in the room `rows` before a pass, and finds its
    gradient there afterwards. The one value of `anchor` stays 0; through it the layer counts as learning.
    """

    reads = "inputs"

    def set_up(self) -> Shape:
        options = self.options
        if options.vocabulary is None:
            self.add_tensor("anchor", (1,), 0.0)
        else:
            self.add_tensor("weight", (options.vocabulary, options.units), options.init, fan_in=options.units)
        return self.set_up_rows(options.vocabulary, options.units)

    def rooms(self, use: Use) -> dict[str, Room]:
        return {"rows": Room((use.n, *self.output_shape), "lasting")} if self.options.sharded else {}

    def forward(self, call: Call) -> None:
        if self.options.sharded:
            return call.device.convert(call.rooms["rows"], call.output)
        rows = call.output.reshape(-1, self.options.units)
        call.device.take_rows(call.params[0], call.inputs[0].reshape(-1), rows)

    def backward(self, call: Call) -> None:
        if self.options.sharded:
            call.grads[0].fill(0)
            return call.device.convert(call.dy, call.rooms["rows"])
        rows = call.dy.reshape(-1, self.options.units)
        call.device.sum_rows(rows, call.inputs[0].reshape(-1), call.grads[0])


@register("one_hot", OneHotOptions)
class OneHot(RowLookup[OneHotOptions], Opaque[OneHotOptions]):
    def set_up(self) -> Shape:
        return self.set_up_rows(self.options.vocabulary, self.options.vocabulary)

    def forward(self, call: Call) -> None:
        call.xp.equal(call.inputs[0][..., None], call.xp.arange(self.options.vocabulary), out=call.output)
