"""Reads a model's list of layers, and wires together those of one phase."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pscluster.common.errors import InputError, Key
from pscluster.common.spec.model import ModelSpec
from pscluster.common.spec.validate import suggest, validate
from pscluster.worker.data.samples.form import DATA, LABEL, Input
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.engine.graph.phases import Node, as_sample_shape
from pscluster.worker.engine.layers.base import LAYERS, Layer
from pscluster.worker.engine.layers.options import Options
from pscluster.worker.engine.layers.score import Score

MAX_VALUES = 2**31 - 1
"""The limit for one tensor, and for one sample anywhere in the net. Kernels and BLAS count in 32 bits."""
LOSSES = ("softmax_cross_entropy", "mse", "sigmoid_cross_entropy", "none")
"""What `model.loss` may be."""


class ListedLayer(NamedTuple):
    """A layer as the job lists it."""

    name: str
    options: Options
    key: Key
    phases: Collection[str]

    @property
    def scores(self) -> bool:
        return issubclass(LAYERS[self.options.type], Score)

    @property
    def is_loss(self) -> bool:
        return getattr(LAYERS[self.options.type], "is_loss", False)


def read_entries(model: ModelSpec, phases: Sequence[str], inputs: Collection[str]) -> list[ListedLayer]:
    """Returns the listed layers, and those that `model.loss` implies. Unnamed ones get names like relu2."""
    keys: list[Key] = [("model", "layers", index) for index in range(len(model.layers))]
    listed = [_read_options(raw, key) for raw, key in zip(model.layers, keys, strict=True)]
    taken = {*inputs, LABEL, *(options.name for options in listed)}
    counts: Counter[str] = Counter()

    def free(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    entries = []
    for options, key in zip(listed, keys, strict=True):
        counts[options.type] += 1
        name = options.name or free(f"{options.type}{counts[options.type]}")
        entries.append(ListedLayer(name, options, key, _phases_of(options, phases, key)))
    for name, kind in _implied(model, entries).items():
        options = LAYERS[kind].options_class.model_validate({"type": kind})
        entries.append(ListedLayer(free(name), options, ("model", "loss"), phases))
    return entries


def wire(entries: Sequence[ListedLayer], inputs: dict[str, Input], *, infer_label: bool) -> list[Node]:
    """Builds one phase's layers.

    With `infer_label`, a label that `inputs` lacks is added to them, in the shape that the first loss wants.
    """
    shapes = {name: as_sample_shape(given.shape) for name, given in inputs.items()}
    names, previous = [entry.name for entry in entries], DATA if DATA in inputs else next(iter(inputs))
    wired: list[Node] = []
    for entry in entries:
        name, options = entry.name, entry.options
        try:
            _check_name(name, inputs, [earlier.layer.name for earlier in wired])
            sources = _choose_inputs(entry, previous)
            unknown = infer_label and LABEL not in inputs and entry.scores and sources[1:][-1:] == (LABEL,)
            _check_sources(entry, sources[:-1] if unknown else sources, shapes, names)
            kind = LAYERS[options.type]
            if unknown:
                sample = [shapes.get(source, (1,)) for source in sources]
                inputs[LABEL] = kind(name, options, sample).target  # type: ignore[attr-defined]
                shapes[LABEL] = as_sample_shape(inputs[LABEL].shape)
            layer = kind(name, options, [shapes[source] for source in sources])
            _check_sizes(layer)
            if isinstance(layer, Score):
                _check_target(layer, sources[-1], inputs)
        except InputError as error:
            inner = error.key if entry.key[1] == "layers" else ()
            raise InputError(str(error), key=(*entry.key, *inner)) from None
        if not entry.scores:
            shapes[name], previous = layer.output_shape, name
        wired.append(Node(layer, sources, entry.key))
    return wired


def _read_options(raw: dict[str, Any], key: Key) -> Options:
    if "type" not in raw:
        raise InputError(f"a layer needs a `type`; the types are {', '.join(LAYERS)}", key=key)
    given = str(raw["type"])
    if given not in LAYERS:
        hint = suggest(given, LAYERS, "types")
        raise InputError(f"unknown layer type {given!r}; {hint}", key=(*key, "type"))
    return validate(LAYERS[given].options_class, raw, key)


def _phases_of(options: Options, phases: Sequence[str], key: Key) -> Sequence[str]:
    given = [options.phase] if isinstance(options.phase, str) else options.phase or phases
    for phase in given:
        if phase not in phases:
            hint = suggest(phase, phases, "phases")
            raise InputError(f"no data set is named {phase!r}; {hint}", key=(*key, "phase"))
    return given


def _implied(model: ModelSpec, entries: Sequence[ListedLayer]) -> dict[str, str]:
    own = next((entry for entry in entries if entry.is_loss), None)
    if model.loss is not None and model.loss not in LOSSES:
        hint = suggest(model.loss, LOSSES, "losses")
        raise InputError(f"unknown loss {model.loss!r}; {hint}", key=("model", "loss"))
    if own and model.loss not in (None, "none"):
        raise InputError(f"the layer {own.name} is a loss already; remove this key", key=("model", "loss"))
    if own or model.loss == "none":
        return {}
    loss = model.loss or LOSSES[0]
    scored = loss == LOSSES[0] and all(entry.name != "accuracy" for entry in entries)
    return {"loss": loss, "accuracy": "accuracy"} if scored else {"loss": loss}


def _check_name(name: str, inputs: Collection[str], earlier: Collection[str]) -> None:
    if not name.isprintable() or name != name.strip():
        raise InputError(
            f"the name {name!r} may hold only printable characters, and no blank ends", key=("name",)
        )
    if name in inputs or name == LABEL or name in earlier:
        owner = "an earlier layer" if name in earlier else "the net's input"
        raise InputError(f"{name!r} is the name of {owner}; choose another", key=("name",))


def _choose_inputs(entry: ListedLayer, previous: str) -> tuple[str, ...]:
    given, kind = entry.options.inputs or previous, entry.options.type
    inputs, (fewest, most) = (given,) if isinstance(given, str) else tuple(given), LAYERS[kind].arity
    if entry.scores and len(inputs) == fewest - 1:
        inputs = (*inputs, LABEL)
    if most is None and len(inputs) < fewest:
        raise InputError(f"{kind} needs two or more layers, as in `inputs: [a, b]`", key=("inputs",))
    if most == 1 and len(inputs) > 1:
        raise InputError(f"{kind} reads one layer; join these with add or concat first", key=("inputs",))
    if not fewest <= len(inputs) <= (most or len(inputs)):
        count = fewest if fewest == most else f"{fewest} to {most}"
        raise InputError(f"{kind} takes {count} inputs, not {len(inputs)}", key=("inputs",))
    return inputs


def _check_sources(
    entry: ListedLayer, sources: Sequence[str], known: Collection[str], names: Sequence[str]
) -> None:
    for index, source in enumerate(sources):
        if source in known:
            continue
        given = entry.options.inputs
        key: Key = ("inputs", index) if isinstance(given, list) and index < len(given) else ("inputs",)
        if source == LABEL:
            raise InputError(f"{entry.name} needs labels, and the data has none; add them", key=key)
        if source in names[: names.index(entry.name)]:
            raise InputError(f"{source} is a loss or a metric, which no layer can read", key=key)
        if source in names:
            raise InputError(
                f"{entry.name} can read only layers listed before it, and {source} is not", key=key
            )
        raise InputError(f"no layer is named {source!r}; {suggest(source, known, 'names')}", key=key)


def _check_sizes(layer: Layer[Any]) -> None:
    parts = {tensor.spec.name: tensor.spec.shape for tensor in layer.tensors}
    for part, shape in (parts | {f"a sample's output from {layer.name}": layer.output_shape}).items():
        if math.prod(shape) > MAX_VALUES:
            raise InputError(
                f"{part} would be {describe(shape)}, which is over the limit of {MAX_VALUES:,} values; "
                "make this layer or its input smaller"
            )


def _check_target(layer: Score[Any], source: str, inputs: Mapping[str, Input]) -> None:
    if layer.counts_vary and source not in inputs:
        problem = "a mean that leaves labels out needs them straight from the data"
        raise InputError(f"{problem}; use `reduce: mean_of_all` or `sum`", key=("ignore_label",))
    found, scores = math.prod(layer.input_shapes[-1]), describe(layer.input_shapes[0])
    if layer.target is None or found == (wanted := math.prod(layer.target.shape)):
        return
    has = f"`{source}` gives each sample {found} value{'s' * (found != 1)}"
    if not layer.target.integer:
        raise InputError(
            f"{has}, and the model's output has the shape {scores}; give the last layer `units: {found}`"
        )
    if wanted == 1:
        raise InputError(
            f"{has}, and a classifier takes one class number; turn one-hot rows into numbers with argmax, or "
            "use `loss: mse`"
        )
    raise InputError(
        f"{has}, and {layer.name} wants {wanted}, since the last layer gives {scores}; end with a dense "
        "layer of one unit a class"
    )
