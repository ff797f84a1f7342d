"""The keys that several layers share."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pscluster.common.spec.base import Section
from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.base.initial import Init
from pscluster.worker.engine.base.shapes import Window2d

MAX_WIDTH = 1 << 24
MAX_WINDOW = 4096

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
_Extent = Annotated[int, Field(ge=1, le=MAX_WINDOW)]
_Margin = Annotated[int, Field(ge=0, le=MAX_WINDOW)]
_Multiplier = Annotated[float, Field(ge=0)]
_TWO = Field(min_length=2, max_length=2)

Extents = _Extent | Annotated[list[_Extent], _TWO]
Margins = _Margin | Annotated[list[_Margin], _TWO]
Multipliers = _Multiplier | Annotated[list[_Multiplier], _TWO]


class Param(Section):
    """Settings of one tensor, in place of the layer's. Tensors of one name are one tensor."""

    name: Name | None = None
    init: Init | None = None
    lr_mult: _Multiplier | None = None
    decay_mult: _Multiplier | None = None
    gradient_mult: _Multiplier = 1.0


class Options(Section):
    type: str
    name: Name | None = None
    inputs: str | Annotated[list[str], Field(min_length=1)] | None = None
    phase: str | Annotated[list[str], Field(min_length=1)] | None = None
    params: list[Param] | None = Field(None, min_length=1)


class TrainedOptions(Options):
    """The keys of a layer with tensors. Each multiplier is one number, or [weights, biases]."""

    lr_mult: Multipliers = 1.0
    decay_mult: Multipliers = 1.0


class LearnedOptions(TrainedOptions):
    """The keys of a layer with a weight and a bias."""

    init: Init = "xavier"
    bias_init: Init = 0.0
    bias: bool = True

    @model_validator(mode="after")
    def _check_bias(self) -> Self:
        if self.bias:
            return self
        if "bias_init" in self.model_fields_set:
            raise Refusal("has no effect with `bias: false`; remove one of the two", "bias_init")
        for key in ("lr_mult", "decay_mult"):
            if isinstance(getattr(self, key), list):
                raise Refusal("with `bias: false`, give one number and not [weight, bias]", key)
        return self


def make_window(*values: int | list[int]) -> Window2d:
    """Returns a window from the kernel, the stride, the padding and perhaps the dilation."""
    pairs = (value if isinstance(value, list) else [value, value] for value in values)
    return Window2d(*(number for pair in pairs for number in pair))
