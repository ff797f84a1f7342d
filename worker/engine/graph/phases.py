"""The structure of a built model: its layers in order for each data set, and the tensors that they share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pscluster.common.errors import Key
from pscluster.common.model.tensors import TensorSpec
from pscluster.worker.data.samples.form import Form, Input
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.layers.base import Layer
from pscluster.worker.engine.layers.score import Score


def as_sample_shape(input_shape: Shape) -> Shape:
    """Returns an input's shape as layers see it: (H, W) is an image of one channel."""
    return (1, *input_shape) if len(input_shape) == 2 else input_shape


class Node(NamedTuple):
    """A layer in one phase, with the names of the values that it reads."""

    layer: Layer[Any]
    inputs: tuple[str, ...]
    key: Key
    """Its place in the job."""
    tensors: tuple[int, ...] = ()
    """The places of its tensors in `Graph.tensors`."""


class Demand(NamedTuple):
    """An input whose values pick among `classes` classes or rows; or, with None, are a loss's targets."""

    input: str
    classes: int | None
    ignore: int | None = None


@dataclass(frozen=True)
class Phase:
    """The net that one data set goes through. Every node comes after those that it reads."""

    inputs: Mapping[str, Input]
    nodes: list[Node]

    @property
    def shapes(self) -> dict[str, Shape]:
        """Returns the shape of one sample, for each input and each layer."""
        shapes = {name: as_sample_shape(given.shape) for name, given in self.inputs.items()}
        return shapes | {node.layer.name: node.layer.output_shape for node in self.nodes}

    @property
    def scores(self) -> list[Score[Any]]:
        return [node.layer for node in self.nodes if isinstance(node.layer, Score)]

    @property
    def losses(self) -> list[Score[Any]]:
        """Returns the scores that training minimises."""
        return [layer for layer in self.scores if layer.weight]

    @property
    def demands(self) -> list[Demand]:
        found = [Demand(node.inputs[0], node.layer.indexes) for node in self.nodes if node.layer.indexes]
        for node in self.nodes:
            if isinstance(node.layer, Score) and node.layer.target:
                found.append(Demand(node.inputs[-1], node.layer.classes, node.layer.ignore))
        return [demand for demand in dict.fromkeys(found) if demand.input in self.inputs]

    def plain_forms(self) -> dict[str, Form]:
        """Returns the forms of samples that are stored just as the net reads them."""
        return {
            k: Form(shape, np.int64 if whole else np.float32) for k, (shape, whole) in self.inputs.items()
        }

    def leading_to(self, names: Collection[str], *, by_gradient: bool = False) -> list[Node]:
        """Returns the named nodes and all that they read, or only all that their gradient reaches."""
        wanted, found = set(names), []
        for node in reversed(self.nodes):
            if node.layer.name in wanted:
                found.append(node)
                for index, source in enumerate(node.inputs):
                    if not by_gradient or not (node.layer.opaque or index in node.layer.integer_inputs):
                        wanted.add(source)
        return found[::-1]


@dataclass(frozen=True)
class Structure:
    """The part of a `Graph` that files of weights are matched against."""

    phases: Mapping[str, Phase]
    tensors: list[TensorSpec]
