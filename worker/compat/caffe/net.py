"""Turns one net, in one state, into the engine's layers; and counts its data as Caffe does."""

import math
from collections import Counter
from dataclasses import dataclass

from pscluster.common.spec.model import MAX_LAYERS
from pscluster.common.spec.validate import nearest, suggest
from pscluster.worker.compat.caffe import composed, learned, plain
from pscluster.worker.compat.caffe.builder import TYPES, BadLayer, Builder, Missing, Unknown, Value
from pscluster.worker.compat.caffe.reading import CaffeLayer, NetInState
from pscluster.worker.compat.caffe.scores import LOSSES, SCORES, WEIGHTED, add_weighted_top
from pscluster.worker.compat.caffe.sources import DataLayers
from pscluster.worker.compat.draft import Draft
from pscluster.worker.compat.open import Tops
from pscluster.worker.data.samples.form import DATA, LABEL
from pscluster.worker.proto.text import Block, FileLine

__all__ = ["CaffeNet", "composed", "learned", "plain"]  # Importing a module registers its types.

_PASSING = ("Silence", "Split")
_DEPTHWISE = 'use "Convolution", with both `group` and `num_output` set to the number of channels'
_READER = "put a Data, ImageData or HDF5Data layer in its place, or for `ps-model` an Input"
_CURES = {
    "ConvolutionDepthwise": _DEPTHWISE,
    "DepthwiseConvolution": _DEPTHWISE,
    "BN": "use a BatchNorm and then a Scale with `bias_term: true`; weights saved for BN do not fit them",
    "Axpy": "use a Scale with two bottoms and `axis: 0`, and then an Eltwise",
    "ReLU6": 'use "Clip" with `clip_param { min: 0 max: 6 }`',
    "HDF5Output": "remove it, and write a blob's values with `ps-model predict --layer`",
}


@dataclass(frozen=True, eq=False)
class _Top:
    """One version of a blob."""

    name: str
    value: Value


class CaffeNet:
    """Walks one net's layers for the importer. It owns the blobs, and calls each layer's translator."""

    def __init__(
        self, draft: Draft, net: NetInState, phase: str, trained: "CaffeNet | None", solver: Block | None
    ) -> None:
        reserved = {layer.name for layer in net.layers if layer.type in TYPES and TYPES[layer.type].learned}
        taken = {DATA, LABEL} | (_names_of_figures(net.layers) - reserved)
        tensors = trained.built.tensors if trained else {}
        iter_size, seed = (solver.iter_size, max(solver.random_seed, 0)) if solver else (1, 0)
        self.built: Builder = Builder(draft, net.state, phase, tensors, iter_size, taken, reserved)
        self.data = DataLayers(self.built, seed)
        self._draft, self._net, self._faulty = draft, net, False
        self._blobs: dict[str, _Top] = {}
        self._uses: Counter[_Top] = Counter()  # A loss weight counts as a use, like a layer that reads it.
        self._rows: list[tuple[str, list[_Top]]] = []
        self._unfolded: dict[str, Value] = {}

    def translate(self) -> None:
        built, block, layers = self.built, self._net.block, self._net.layers
        for layer in layers:
            try:
                built.note_params(layer)
            except BadLayer as fault:
                self._refuse(layer, fault)
        if block.input:
            try:
                values = self.data.legacy_inputs(block)
            except BadLayer as fault:
                self._draft.refuse(block.place("input"), str(fault))
                values = []
            self._record("input", block.input, values)
        for layer in layers:
            if len(built.made) > MAX_LAYERS:
                problem = f"the net has over {MAX_LAYERS} layers, which is the limit"
                return self._draft.refuse(layer.place, problem)
            try:
                self._translate(layer)
            except BadLayer as fault:
                self._refuse(layer, fault)
                layer.block.ignore(*(name for _, name in layer.block.unread()))
                self._record(layer.name, layer.tops, [])

    def _refuse(self, layer: CaffeLayer, fault: BadLayer) -> None:
        follows = {Unknown: self._faulty, Missing: any(layer.block.unknown())}
        if not follows.get(type(fault)):
            self._draft.refuse(fault.place or layer.place, f"layer {layer.name}: {fault}")
        self._faulty = True

    def _translate(self, layer: CaffeLayer) -> None:
        read = [self._blobs.get(name) for name in layer.bottoms]
        self._uses.update(filter(None, read))
        _check_type(layer)
        self._draft.refuse_unknown(layer.block)
        weights = _check_counts(layer)
        for index, name in enumerate(layer.tops):
            if name in self._blobs and layer.bottoms[index : index + 1] != [name]:
                raise BadLayer(
                    f"an earlier layer has the top {name} too; rename one", layer.block.place("top", index)
                )
        inputs = [self._input(layer, index, top) for index, top in enumerate(read)]
        kind = TYPES[layer.type]
        settings = getattr(layer.block, kind.param) if kind.param else layer.block
        settings.ignore("engine")  # It only chooses between Caffe's own code and cuDNN.
        values = kind.translate(self.built if inputs else self.data, layer, settings, inputs)
        names = layer.tops or (["(automatic)"] if layer.type in LOSSES else [])
        if len(values) != len(names):
            raise BadLayer(
                f"a {layer.type} has {len(values)} top{'s' * (len(values) != 1)} here, not {len(names)}"
            )
        tops = self._record(layer.name, names, values)
        for index, (top, weight) in enumerate(zip(tops, weights, strict=False)):
            self._uses[top] += bool(weight)
            if weight and (index or not top.value.score or layer.type not in WEIGHTED):
                add_weighted_top(self.built, layer, top.name, top.value, weight)

    def _input(self, layer: CaffeLayer, index: int, top: _Top | None) -> Value:
        name, place = layer.bottoms[index], layer.block.place("bottom", index)
        if top is None:
            fault = self._lacking(name, place)
            self._blobs[name] = _Top(name, Value(name, None))  # Once is enough.
            raise fault
        value = top.value
        if layer.type in _PASSING:
            return value
        if value.score:
            cure = "remove this layer; `loss_weight` scales losses and adds them up"
            raise BadLayer(f"{name} is a loss or an accuracy, which no layer can read; {cure}", place)
        if value.name not in self.data.inputs:
            if layer.propagate_down and not layer.propagate_down[index]:
                return self.built.add(layer, "stop_gradient", [value], name=f"{layer.name}_{name}")
        elif value.shape and len(value.shape) == 2 and not (layer.type in SCORES and index):
            # The engine takes such an input for an image of one channel.
            if value.name not in self._unfolded:
                image = Value(value.name, (1, *value.shape))
                self._unfolded[value.name] = self.built.add(
                    layer, "reshape", [image], name=name, shape=list(value.shape)
                )
            return self._unfolded[value.name]
        return value

    def _lacking(self, name: str, place: FileLine) -> BadLayer:
        problem = f"no earlier layer of the {self.built.state.phase} net has the top {name!r}"
        if self._net.is_fed:
            return BadLayer(f"{problem}; {suggest(name, self._blobs, 'blobs')}", place)
        feeders = (own for own in (*self._net.block.layer, *self._net.block.layers) if not own.bottom)
        stages = sorted({stage for own in feeders for rule in own.include for stage in rule.stage})
        cure = f"choose among the stages {', '.join(stages)} with --stage, or in the solver's states"
        return Unknown(f"{problem}; this state has no data layer, so {cure if stages else 'add one'}", place)

    def _record(self, layer: str, names: list[str], values: list[Value]) -> list[_Top]:
        """Notes a layer's tops. A faulty layer gives no values, and later layers can still be checked."""
        values = values or [Value(name, None) for name in names]
        tops = [_Top(name, value) for name, value in zip(names, values, strict=True)]
        self._blobs |= {top.name: top for top in tops}
        self._rows.append((layer, tops))
        return tops

    @property
    def outputs(self) -> list[str]:
        """Returns the layers whose tops nothing reads."""
        ends = (top.value for _, tops in self._rows for top in tops if not self._uses[top])
        return list(
            dict.fromkeys(end.name for end in ends if not end.score and end.name not in self.data.inputs)
        )

    def table(self, batch: int | None) -> list[Tops]:
        """Returns Caffe's table of data bytes.

        A top that is used more than once is followed by a Split layer, with one top for each use.
        """
        rows: list[Tops] = []

        def shape_of(value: Value) -> tuple[int, ...]:
            shape = value.shape or ()
            return shape if value.score else (batch or self.built.batch, *shape)

        def add(name: str, tops: list[_Top]) -> None:
            shapes = [shape_of(top.value) for top in tops]
            size = 4 * sum(map(math.prod, shapes))
            rows.append(Tops(name, shapes, size, size + (rows[-1].total if rows else 0)))

        for layer, tops in self._rows:
            add(layer, tops)
            for index, top in enumerate(tops):
                if (uses := self._uses[top]) > 1:
                    add(f"{top.name}_{layer}_{index}_split", [top] * uses)
        return rows


def _names_of_figures(layers: list[CaffeLayer]) -> set[str]:
    """Returns which of the names `loss` and `accuracy` a top may not keep.

    In a job, `loss` is the objective and `accuracy` is the first top-1 accuracy.
    """
    losses = [
        (top, weight)
        for layer in layers
        for top, weight in zip(
            layer.tops or [layer.name], layer.block.loss_weight or [layer.type in LOSSES], strict=False
        )
        if weight
    ]
    best = [own.tops for own in layers if own.type == "Accuracy" and own.block.accuracy_param.top_k == 1]
    others = {"loss": losses not in ([], [("loss", 1)]), "accuracy": best[:1] not in ([], [["accuracy"]])}
    return {name for name, is_other in others.items() if is_other}


def _check_type(layer: CaffeLayer) -> None:
    if layer.type == "V0":
        raise BadLayer("this is the form before V1; run Caffe's upgrade_net_proto_text on the file")
    if layer.type not in TYPES:
        if fault := next((f for f in layer.block.unknown(deep=False) if "`type`" in f[1]), None):
            raise BadLayer(fault[1], fault[0])
        hint = _cure_for(layer.type, has_bottoms=bool(layer.bottoms))
        raise BadLayer(f"the type {layer.type!r} is not supported; {hint}", layer.block.place("type"))


def _check_counts(layer: CaffeLayer) -> list[float]:
    """Checks the numbers of bottoms, loss weights and propagate_down flags. Returns the loss weights."""
    (fewest, most), count, weights = TYPES[layer.type].bottoms, len(layer.bottoms), layer.block.loss_weight
    if not fewest <= count <= (count if most is None else most):
        wanted = fewest if fewest == most else f"{fewest} or more" if most is None else f"{fewest} to {most}"
        raise BadLayer(f"a {layer.type} takes {wanted} bottom{'s' * (wanted != 1)}, not {count}")
    if weights and len(weights) != max(len(layer.tops), layer.type in LOSSES):
        raise BadLayer("give one loss_weight for each top, or none", layer.block.place("loss_weight"))
    if layer.propagate_down and len(layer.propagate_down) != count:
        raise BadLayer(
            "give one propagate_down for each bottom, or none", layer.block.place("propagate_down")
        )
    return list(weights)


def _cure_for(kind: str, *, has_bottoms: bool) -> str:
    """Returns what to tell the user about a layer type that has no translation."""
    if kind in _CURES:
        return _CURES[kind]
    close = nearest(kind, TYPES)
    if close and abs(len(close) - len(kind)) < 3 and close[0] == kind[0].upper():
        return f"did you mean {close!r}?"
    if not has_bottoms:
        return _READER
    if kind == "Python":
        return "convert the job without it, and add it as a plugin, as docs/layers.md shows"
    return "docs/caffe.md lists those that are"
