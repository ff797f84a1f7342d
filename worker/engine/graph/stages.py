"""Turns a phase into what one kind of pass runs: it drops idle layers, fuses others, and settles types."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pscluster.common.model.tensors import TensorSpec
from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.engine.base.shapes import BF16, Shape
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.phases import Node
from pscluster.worker.engine.layers.base import Layer, Use
from pscluster.worker.engine.layers.identity import Identity
from pscluster.worker.engine.layers.options import Options
from pscluster.worker.engine.layers.relu import Relu
from pscluster.worker.engine.layers.score import Score

Precision = Literal["fp32", "tf32", "bf16"]


class ValueType(NamedTuple):
    """The shape of one sample and the type of a value that a stage computes."""

    shape: Shape
    dtype: type


class Stage(NamedTuple):
    """One layer as a pass runs it, perhaps fused with the ReLU that follows."""

    layer: Layer[Any]
    inputs: tuple[str, ...]
    output: str
    dtype: type
    tensors: tuple[int, ...] = ()
    relu: bool = False
    learns: bool = False
    wants: Sequence[bool] = ()
    """For each input, whether it gets a gradient from here."""

    @property
    def scores(self) -> bool:
        return isinstance(self.layer, Score)

    @property
    def goes_back(self) -> bool:
        return self.scores or self.learns or any(self.wants)


def is_learned(tensor: TensorSpec) -> bool:
    return tensor.kind == "param" and tensor.lr_mult != 0


class Schedule:
    """The stages of one kind of pass.

    It trains if the phase is `train`, and otherwise scores. With `outputs`, it predicts.
    On a CPU every precision is float32.
    """

    def __init__(
        self, graph: Graph, phase: str, *, gpu: bool, precision: Precision, outputs: Sequence[str] = ()
    ) -> None:
        own = graph.phases[phase]
        self.tensors, self.gpu = graph.tensors, gpu
        self.training = phase == TRAIN and not outputs
        self.tf32, self._narrow = precision != "fp32", BF16 if gpu and precision == "bf16" else np.float32
        self.scores = [] if outputs else own.losses if self.training else own.scores
        nodes = own.leading_to(outputs or [layer.name for layer in self.scores])
        self.stages: list[Stage] = []
        self.values: dict[str, ValueType] = {}
        readers = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
        self.loads = [name for name in own.inputs if name in readers]
        for name in self.loads:
            narrow = name not in outputs and all(
                n.layer.precision == "narrow" for n in nodes if name in n.inputs
            )
            dtype = np.int64 if own.inputs[name].integer else self._narrow if narrow else np.float32
            self.values[name] = ValueType(own.shapes[name], dtype)
        self._makers: dict[str, int] = {}
        """The place among the stages of the one that computes each layer's value."""
        for node in nodes:
            self._add(node, alone=readers[node.inputs[0]] == 1)
        self.results = {name: self._as(name, np.float32) for name in outputs}
        self._find_gradients()

    def use(self, stage: Stage, n: int) -> Use:
        return Use(n, self.gpu, stage.dtype, self.training, stage.relu, stage.learns, any(stage.wants))

    def _add(self, node: Node, *, alone: bool) -> None:
        layer, at = node.layer, self._makers.get(node.inputs[0])
        if type(layer) is Relu and alone and at is not None and (maker := self.stages[at]).layer.fuses_relu:
            self.values[layer.name] = self.values.pop(maker.output)
            self.stages[at] = maker._replace(relu=True, output=layer.name)
            return
        given = {self.values[s].dtype for i, s in enumerate(node.inputs) if i not in layer.integer_inputs}
        narrow = layer.precision == "narrow" or (layer.precision == "either" and given == {self._narrow})
        dtype = self._narrow if narrow else np.float32
        inputs = [
            self._as(s, np.int64 if i in layer.integer_inputs else dtype) for i, s in enumerate(node.inputs)
        ]
        result = np.float32 if isinstance(layer, Score) else dtype
        self.values[layer.name] = ValueType(layer.output_shape, result)
        self._makers[layer.name] = len(self.stages)
        self.stages.append(Stage(layer, tuple(inputs), layer.name, dtype, node.tensors))

    def _as(self, name: str, dtype: type) -> str:
        """Returns the name of the value's copy in that type, which counts as a part of the same layer."""
        shape, own = self.values[name]
        copy = name if own is dtype else f"{name}\n{dtype.__name__}"
        if copy not in self.values:
            self.values[copy] = ValueType(shape, dtype)
            cast = Identity(name, Options.model_validate({"type": "identity"}), [shape])
            self.stages.append(Stage(cast, (name,), copy, dtype))
        return copy

    def _find_gradients(self) -> None:
        """Decides which values get a gradient: only those that lie between a learned tensor and a loss."""
        learning, receiving = set[str](), set[str]()
        for at, stage in enumerate(self.stages):
            learns = self.training and any(is_learned(self.tensors[index]) for index in stage.tensors)
            wants = [source in learning and not stage.layer.opaque for source in stage.inputs]
            self.stages[at] = stage._replace(learns=learns, wants=wants)
            if (learns or any(wants)) and self.values[stage.output].dtype is not np.int64:
                learning.add(stage.output)
        for at, stage in reversed(list(enumerate(self.stages))):
            if stage.scores or stage.output in receiving:
                receiving.update(itertools.compress(stage.inputs, stage.wants))
            else:
                self.stages[at] = stage._replace(learns=False, wants=[False] * len(stage.inputs))
