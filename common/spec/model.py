"""The `model` section. The layer engine checks the layers, since it owns their registry."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from pscluster.common.spec.base import Section

MAX_LAYERS = 4000

SampleShape = Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1, max_length=8)]
WeightFiles = str | Annotated[list[str], Field(min_length=1, max_length=64)]


class ModelSpec(Section):
    """The `model` section: the layers that the engine trains."""

    layers: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_LAYERS)
    loss: str | None = None
    """The loss between the last layer and the labels.

    None means softmax_cross_entropy, unless a layer is a loss.
    """
    inputs: dict[str, SampleShape] | None = None
    """One sample's shape for each input, so that the model's tools can do without the data."""
    outputs: list[str] | None = Field(None, min_length=1)
    """The layers whose values are the model's predictions. Nothing need read them."""
    plugins: list[str] | None = Field(None, min_length=1, max_length=64)
    """Python files that register further layer types."""
    unused: list[str] | None = Field(None, min_length=1)
    """Further layers whose values no other layer has to read."""
    weights: WeightFiles | None = None
    """Files whose tensors replace the seeded initial values: safetensors, Caffe's or SINGA's."""

    @property
    def weight_files(self) -> tuple[str, ...]:
        return (self.weights,) if isinstance(self.weights, str) else tuple(self.weights or ())

    @field_validator("outputs", "unused", "plugins", mode="before")
    @classmethod
    def _one_or_several(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, str) else raw

    @field_validator("inputs", mode="before")
    @classmethod
    def _only_data(cls, raw: Any) -> Any:
        return {"data": raw} if isinstance(raw, list) else raw

    @field_validator("loss", mode="before")
    @classmethod
    def _no_loss(cls, raw: Any) -> Any:
        return "none" if raw is False else raw
