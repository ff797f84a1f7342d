"""How a tensor's first values are drawn."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from pscluster.common.model.tensors import Floats
from pscluster.common.spec.base import Section
from pscluster.common.spec.validate import Refusal
from pscluster.worker.engine.base.shapes import Shape

LARGEST = 1e30
Number = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Scheme = Literal["xavier", "he", "pytorch", "gaussian", "uniform", "positive_unitball", "bilinear", "loaded"]

_SETTINGS = {
    "gaussian": ("mean", "std", "sparse", "fan"),
    "uniform": ("min", "max", "fan"),
    "xavier": ("fan",),
    "he": ("fan",),
}


class Distribution(Section):
    type: Scheme
    mean: Number = 0.0
    std: float = Field(0.01, ge=0, le=LARGEST)
    min: Number = -0.05
    max: Number = 0.05
    sparse: int | None = Field(None, ge=0)
    """How many of each column's values are left other than 0, on average."""
    fan: Literal["in", "out", "average", "sum"] | None = None
    """Takes the fan from the tensor's shape. Gaussian and uniform values are divided by its root."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in sorted(self.model_fields_set - {"type", *_SETTINGS.get(self.type, ())}):
            owner = next(scheme for scheme, keys in _SETTINGS.items() if key in keys)
            raise Refusal(f"`{key}` belongs to type {owner}, and has no effect on {self.type}", key)
        if self.min > self.max:
            raise Refusal(f"min ({self.min}) is above max ({self.max})")
        return self


Init = Number | Scheme | Distribution
"""A constant, a scheme with its default settings, or a scheme with its own."""


def scheme_of(init: Init) -> str | None:
    return init.type if isinstance(init, Distribution) else init if isinstance(init, str) else None


def draw(init: Init, shape: Shape, fan_in: int, key: int) -> Floats:
    if isinstance(init, float | int):
        return np.full(shape, init, np.float32)
    scheme = Distribution.model_construct(type=init) if isinstance(init, str) else init
    generator = np.random.Generator(np.random.PCG64(key))
    fan = _fan(scheme.fan, shape) if scheme.fan else fan_in
    shrink = 1 / math.sqrt(fan) if scheme.fan else 1.0

    def uniform(low: float, high: float) -> Floats:
        return _scaled(generator.random(shape, np.float32), high - low, low)

    match scheme.type:
        case "xavier":
            return uniform(-math.sqrt(3 / fan), math.sqrt(3 / fan))
        case "pytorch":
            return uniform(-math.sqrt(1 / fan), math.sqrt(1 / fan))
        case "uniform":
            return uniform(scheme.min * shrink, scheme.max * shrink)
        case "he":
            return _scaled(generator.standard_normal(shape, np.float32), math.sqrt(2 / fan), 0.0)
        case "gaussian":
            values = generator.standard_normal(shape, np.float32)
            values = _scaled(values, scheme.std * shrink, scheme.mean * shrink)
            if scheme.sparse is not None:
                values *= generator.random(shape, np.float32) < scheme.sparse / shape[0]
            return values
        case "positive_unitball":
            rows = 1 - generator.random(shape, np.float32).reshape(shape[0], -1)
            return (rows / rows.sum(axis=1, keepdims=True)).reshape(shape)
        case "bilinear":
            return np.broadcast_to(np.outer(*map(_tent, shape[-2:])), shape).astype(np.float32)
        case "loaded":
            raise ValueError("this tensor has no values but those of a file")


def _fan(kind: str, shape: Shape) -> float:
    count = math.prod(shape)
    into, out = count / shape[0], count / shape[1] if len(shape) > 1 else count
    return {"in": into, "out": out, "average": (into + out) / 2, "sum": into + shape[0]}[kind]


def _tent(size: int) -> np.ndarray:
    """Returns the weights with which a deconvolution that enlarges by size / 2 interpolates linearly."""
    return 1 - np.abs(np.arange(size) - (size - 1) / 2) / ((size + 1) // 2)


def _scaled(values: Floats, factor: float, shift: float) -> Floats:
    values *= factor
    values += shift
    return values
