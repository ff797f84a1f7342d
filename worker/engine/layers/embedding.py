"""Turns each whole number of a vector into a row: of a learned table, or of the identity."""

from pscluster.common.errors import InputError
from pscluster.worker.engine.initial import Distribution, Init
from pscluster.worker.engine.layers.base import Layer, OptionsT, register
from pscluster.worker.engine.layers.call import Call
from pscluster.worker.engine.layers.options import Options, TrainedOptions, Width
from pscluster.worker.engine.shapes import Shape, describe


class OneHotOptions(Options):
    vocabulary: Width


class EmbeddingOptions(TrainedOptions):
    vocabulary: Width
    units: Width
    init: Init = Distribution.model_construct(type="gaussian", std=1.0)


class Lookup(Layer[OptionsT]):
    integer_inputs = (0,)

    def set_up_rows(self, vocabulary: int, units: int) -> Shape:
        self.indexes, shape = vocabulary, self.input_shapes[0]
        if len(shape) != 1:
            raise InputError(
                f"{self.name} needs a vector of whole numbers, but gets {describe(shape)}; flatten it"
            )
        return (*shape, units)


@register("embedding", EmbeddingOptions)
class Embedding(Lookup[EmbeddingOptions]):
    """As torch.nn.Embedding."""

    reads = "inputs"

    def set_up(self) -> Shape:
        options = self.options
        self.add_tensor("weight", (options.vocabulary, options.units), options.init, fan_in=options.units)
        return self.set_up_rows(options.vocabulary, options.units)

    def forward(self, call: Call) -> None:
        call.device.take_rows(
            call.params[0], call.inputs[0].reshape(-1), call.output.reshape(-1, self.options.units)
        )

    def backward(self, call: Call) -> None:
        call.device.sum_rows(
            call.dy.reshape(-1, self.options.units), call.inputs[0].reshape(-1), call.grads[0]
        )


@register("one_hot", OneHotOptions)
class OneHot(Lookup[OneHotOptions]):
    def set_up(self) -> Shape:
        return self.set_up_rows(self.options.vocabulary, self.options.vocabulary)

    def forward(self, call: Call) -> None:
        call.xp.equal(call.inputs[0][..., None], call.xp.arange(self.options.vocabulary), out=call.output)

    def backward(self, call: Call) -> None:
        raise AssertionError("whole numbers have no gradient")
