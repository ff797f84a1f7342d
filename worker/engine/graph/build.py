"""A checked model: its phases and their tensors. Loads neither Numba nor CuPy, and allocates nothing."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Floats, TensorSpec
from pscluster.common.spec.model import ModelSpec
from pscluster.common.spec.validate import suggest
from pscluster.worker.data.samples.form import DATA, LABEL, TEST, TRAIN, Input
from pscluster.worker.engine.base.initial import draw, scheme_of
from pscluster.worker.engine.base.seeds import derive_key
from pscluster.worker.engine.base.shapes import Shape, describe
from pscluster.worker.engine.graph.phases import Node, Phase, Structure, as_sample_shape
from pscluster.worker.engine.graph.plugins import load_plugins
from pscluster.worker.engine.graph.weights import open_weights
from pscluster.worker.engine.graph.wiring import MAX_VALUES, read_entries, wire
from pscluster.worker.engine.layers.base import Tensor
from pscluster.worker.engine.layers.score import Score


@dataclass(frozen=True)
class Graph(Structure):
    """A checked model. It always has the phases `train` and `test`, and a frozen tensor has lr_mult 0."""

    outputs: tuple[str, ...]
    """The layers of the test phase whose values are the predictions."""
    weights: tuple[str, ...]
    """Files of starting values. A later one wins."""
    declared: list[Tensor]
    """Each tensor as the first layer that uses it declares it."""

    @property
    def output_shape(self) -> Shape:
        return self.phases[TEST].shapes[self.outputs[0]]

    @property
    def classes(self) -> int | None:
        """Returns how many classes the training labels choose among, or None if they are not classes."""
        return next((d.classes for d in self.phases[TRAIN].demands if d.input == LABEL), None)

    def check_trainable(self) -> None:
        if not self.phases[TRAIN].losses:
            raise InputError("the model has no loss to train on; add one", key=("model", "loss"))
        if not any(tensor.lr_mult and tensor.kind == "param" for tensor in self.tensors):
            problem = "no layer has anything to learn; add a dense or a conv layer, or raise an lr_mult"
            raise InputError(problem, key=("model", "layers"))

    def check_weights(self) -> list[str]:
        """Raises InputError if `model.weights` does not suit this graph. Returns the tensors it lacks."""
        with open_weights(self.weights, self) as saved:
            self._check_loaded(saved)
            return [tensor.name for tensor in self.tensors if tensor.name not in saved]

    def initial_values(self, seed: int) -> Iterator[Floats]:
        """Yields each tensor's first values: from `model.weights`, or else drawn by the seed and its name."""
        with open_weights(self.weights, self) as saved:
            self._check_loaded(saved)
            for spec, _, init, fan_in in self.declared:
                if spec.name in saved:
                    yield saved[spec.name]()
                else:
                    yield draw(init, spec.shape, fan_in, derive_key(seed, spec.name))

    def initial_flat(self, seed: int) -> Floats:
        """Returns the `initial_values` as one flat array."""
        layout = Layout(self.tensors)
        flat = np.zeros(layout.size, np.float32)
        for target, values in zip(layout.split(flat), self.initial_values(seed), strict=True):
            target[...] = values
        return flat

    def _check_loaded(self, saved: Collection[str]) -> None:
        lacking = [
            t.spec.name for t in self.declared if scheme_of(t.init) == "loaded" and t.spec.name not in saved
        ]
        if lacking:
            raise InputError(
                f"no file of weights has {', '.join(lacking[:20])}, and there is no other way to start them; "
                "add the file that holds them, or give each an `init`",
                key=("model", "weights"),
            )


def build_graph(model: ModelSpec, inputs: Mapping[str, Mapping[str, Input]] | Shape | None = None) -> Graph:
    """Checks and wires a model.

    `inputs` has each phase's inputs, or is the shape of `data`; by default they are `model.inputs`.
    Only in the first form must labels be among them. Raises InputError, keyed by the place in the job.
    """
    load_plugins(model.plugins or ())
    by_phase = _inputs_by_phase(model, inputs)
    entries = read_entries(model, list(by_phase), {name for given in by_phase.values() for name in given})
    places: dict[str, int] = {}
    declared: list[Tensor] = []
    phases = {}
    for phase, given in by_phase.items():
        own = [entry for entry in entries if phase in entry.phases]
        wired = wire(own, given, infer_label=not isinstance(inputs, Mapping))
        phases[phase] = Phase(given, [_place_tensors(node, places, declared) for node in wired])
    outputs = _choose_outputs(model, phases[TEST])
    _check_all_used(phases.values(), (*outputs, *(model.unused or ())))
    return Graph(phases, _finish_tensors(declared, phases[TRAIN]), outputs, model.weight_files, declared)


def _inputs_by_phase(
    model: ModelSpec, inputs: Mapping[str, Mapping[str, Input]] | Shape | None
) -> dict[str, dict[str, Input]]:
    stated = {name: Input(tuple(shape)) for name, shape in (model.inputs or {}).items()}
    if inputs is None and not stated:
        raise InputError("without data the model needs the shape of a sample here", key=("model", "inputs"))
    if not isinstance(inputs, Mapping):
        inputs = {TRAIN: stated if inputs is None else stated | {DATA: Input(tuple(map(int, inputs)))}}
    first = inputs.get(TRAIN) or next(iter(inputs.values()))
    by_phase = {phase: dict(given) for phase, given in ({TRAIN: first, TEST: first} | dict(inputs)).items()}
    for name, (shape, _) in (pair for given in by_phase.values() for pair in given.items()):
        if not (shape and min(shape) >= 1 and math.prod(shape) <= MAX_VALUES):
            problem = (
                f"`{name}` has the shape {describe(shape)}; a sample must have 1 to {MAX_VALUES:,} values"
            )
            raise InputError(problem, key=("data",))
    for name, (shape, _) in stated.items():
        found = by_phase[TEST].get(name)
        if found and as_sample_shape(found.shape) != as_sample_shape(shape):
            problem = f"is {describe(shape)}, and the data's samples are {describe(found.shape)}"
            raise InputError(f"{problem}; correct it, or remove it", key=("model", "inputs", name))
    return by_phase


def _place_tensors(wired: Node, places: dict[str, int], declared: list[Tensor]) -> Node:
    for tensor in wired.layer.tensors:
        spec = tensor.spec
        if places.setdefault(spec.name, len(declared)) == len(declared):
            declared.append(tensor)
        first = declared[places[spec.name]].spec
        if first.size != spec.size:
            raise InputError(
                f"{wired.layer.name} needs {spec.name} as {describe(spec.shape)}, and it is "
                f"{describe(first.shape)} elsewhere; make the layers alike, or name the tensors apart",
                key=wired.key,
            )
    return wired._replace(tensors=tuple(places[tensor.spec.name] for tensor in wired.layer.tensors))


def _finish_tensors(declared: Sequence[Tensor], train: Phase) -> list[TensorSpec]:
    """Freezes what training does not reach. A tied tensor is also exported under each later layer's name."""
    losses, names = [loss.name for loss in train.losses], {tensor.spec.name for tensor in declared}
    run = {index for node in train.leading_to(losses) for index in node.tensors}
    reached = {index for node in train.leading_to(losses, by_gradient=True) for index in node.tensors}
    specs = [
        tensor.spec
        if index in (run if tensor.spec.kind == "buffer" else reached)
        else replace(tensor.spec, kind="param", lr_mult=0.0)
        for index, tensor in enumerate(declared)
    ]
    for node in train.nodes:
        for index, tensor in zip(node.tensors, node.layer.tensors, strict=True):
            alias, spec = f"{node.layer.name}.{tensor.role}", specs[index]
            if tensor is not declared[index] and alias not in names and tensor.spec.shape == spec.shape:
                specs[index] = replace(spec, aliases=(*spec.aliases, alias))
    return specs


def _choose_outputs(model: ModelSpec, test: Phase) -> tuple[str, ...]:
    plain = [node.layer.name for node in test.nodes if not isinstance(node.layer, Score)]
    for index, name in enumerate(model.outputs or ()):
        if name not in plain:
            hint = suggest(name, plain, "layers that give values")
            raise InputError(f"{name!r} cannot be an output; {hint}", key=("model", "outputs", index))
    scored = [node for node in test.nodes if isinstance(node.layer, Score)]
    last = max(scored, key=lambda node: getattr(node.layer, "weight", 0)).inputs[0] if scored else None
    return tuple(model.outputs or [last or (plain or list(test.inputs))[-1]])


def _check_all_used(phases: Collection[Phase], outputs: Collection[str]) -> None:
    nodes = [node for phase in phases for node in phase.nodes]
    used = {*outputs, *(source for node in nodes for source in node.inputs)}
    for node in nodes:
        if node.layer.name not in used and not isinstance(node.layer, Score):
            raise InputError(
                f"nothing reads the output of {node.layer.name}; name it in a later layer's `inputs` or in "
                "model.outputs, or remove it",
                key=node.key,
            )
