"""`ps-model predict` on arrays, tables and images."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec
from pscluster.common.spec.text import read_text_file
from pscluster.common.spec.validate import suggest
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.data.one_set import class_names, glance, training_info
from pscluster.worker.data.samples.form import TEST, TRAIN
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.engine.graph.build import Graph, build_graph
from pscluster.worker.engine.graph.stages import Schedule
from pscluster.worker.engine.layers.mse import MeanSquaredError
from pscluster.worker.engine.layers.score import ClassScore, Score
from pscluster.worker.engine.layers.sigmoid_cross_entropy import SigmoidCrossEntropy
from pscluster.worker.engine.layers.softmax import Softmax
from pscluster.worker.engine.layers.vector_losses import LogLoss
from pscluster.worker.tools.measure.workload import sources_and_graph
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.output_file import check_spared, replacing
from pscluster.worker.tools.predict import outputs
from pscluster.worker.tools.predict.inputs import open_inputs
from pscluster.worker.tools.predict.scorer import BatchResult, Data, Task, make_task

TOP = 5
MAX_LABELS_BYTES = 16 << 20

ScoreSamples = Callable[[Task, Data, int], contextlib.AbstractContextManager[Iterator[BatchResult]]]
"""Runs a task on so many samples of the data. The command decides on which devices and hosts."""


class PredictOptions(NamedTuple):
    inputs: Sequence[Path]
    output: Path | None
    layer: str | None
    softmax: bool
    top: int | None
    labels: Path | None
    mean: str | None
    scale: float | None
    color: str | None
    root: Path | None
    read: Sequence[str]
    batch: int | None
    as_json: bool


def logits_layer(graph: Graph, name: str) -> str:
    """Returns the layer's own name, or if it is a softmax, the name of the layer that it reads."""
    nodes = graph.phases[TEST].nodes
    return next((n.inputs[0] for n in nodes if n.layer.name == name and isinstance(n.layer, Softmax)), name)


def read_labels(path: Path, classes: int) -> list[str]:
    text = read_text_file(path, MAX_LABELS_BYTES, "a list of labels")
    names = [name for line in text.split("\n") if (name := line.strip())]
    if len(names) != classes:
        raise InputError(
            f"{path} has {len(names):,} names, and the model has {classes:,} classes; list one on each line"
        )
    return names


def _choose_layer(opened: OpenedModel, graph: Graph, given: str | None) -> str:
    names = [node.layer.name for node in graph.phases[TEST].nodes if not isinstance(node.layer, Score)]
    if given is not None and given not in names:
        raise InputError(f"--layer {given}: {suggest(given, names, 'layers')}")
    if given is None and graph.outputs[1:]:
        opened.tell(
            f"these are the values of {graph.outputs[0]}; --layer gives {', '.join(graph.outputs[1:])}"
        )
    return given or graph.outputs[0]


def _squash(
    graph: Graph, layer: str, options: PredictOptions
) -> Callable[[outputs.Values], outputs.Values] | None:
    """Returns the function that makes probabilities of the layer's values, if there is one.

    It does what the layer's loss does, or what --softmax asks.
    """
    phase = graph.phases[TEST]
    shape, readers = phase.shapes[layer], [node.layer for node in phase.nodes if node.inputs[0] == layer]
    if _gives_probabilities(graph, layer):
        if options.softmax:
            raise InputError(f"{layer} gives probabilities already; drop --softmax")
        return None
    if any(isinstance(reader, SigmoidCrossEntropy) for reader in readers):
        return outputs.sigmoid
    if axes := [reader.axis for reader in readers if isinstance(reader, ClassScore | Softmax)]:
        return functools.partial(outputs.softmax, axis=axes[0])
    if not options.softmax:
        return None
    axis = 1 if len(shape) == 3 else len(shape)
    if shape[axis - 1] == 1 or any(isinstance(reader, MeanSquaredError) for reader in readers):
        raise InputError(f"{layer} gives quantities, and no scores for classes; drop --softmax")
    return functools.partial(outputs.softmax, axis=axis)


def _gives_probabilities(graph: Graph, layer: str) -> bool:
    return logits_layer(graph, layer) != layer or any(
        isinstance(node.layer, LogLoss) and node.inputs[0] == layer for node in graph.phases[TEST].nodes
    )


def _sheet(graph: Graph, layer: str, options: PredictOptions, names: Sequence[str]) -> outputs.Sheet:
    """Describes the layer's rows, which score classes if a loss, a softmax or an option says so."""
    shape, squash = graph.phases[TEST].shapes[layer], _squash(graph, layer, options._replace(softmax=False))
    size, classifies = math.prod(shape), squash not in (None, outputs.sigmoid)
    if (options.top or options.labels) and (size != max(shape) or size == 1):
        raise InputError(
            f"--top and --labels need one score for each class, and {layer} gives {describe(shape)}; "
            "drop them"
        )
    if size != max(shape) or not (
        classifies or _gives_probabilities(graph, layer) or options.top or options.labels
    ):
        return outputs.Sheet(layer, shape, 0)
    classes = [*names[:size], *map(str, range(len(names), size))]
    if options.labels:
        classes = read_labels(options.labels, size)
    top = options.top or (None if options.output else TOP)
    return outputs.Sheet(
        layer, shape, 0, (), classes, None if options.softmax else squash, top and min(top, size)
    )


def _check(opened: OpenedModel, options: PredictOptions) -> str:
    """Checks the options, and returns the output's format as a suffix."""
    if options.scale is not None and not (math.isfinite(options.scale) and options.scale):
        raise InputError(f"--scale {options.scale}: give a finite number other than 0")
    if options.color not in (None, "rgb", "bgr", "gray", "grey"):
        raise InputError(f"--color {options.color}: write rgb, bgr or gray")
    if not options.output:
        return ".json" if options.as_json else ""
    if (suffix := options.output.suffix.lower()) not in outputs.SUFFIXES:
        raise InputError(f"--output {options.output}: the name must end in .npy, .csv or .tsv")
    if suffix == ".npy" and (options.top or options.labels):
        raise InputError(
            "an .npy file holds every value and no names; write .csv, or drop --top and --labels"
        )
    read = [*options.inputs, *(Path(file) for file in (options.labels, options.mean) if file)]
    check_spared(options.output, opened, read)
    return suffix


def _mean(text: str | None) -> str | list[float] | None:
    if text is None or os.path.exists(text):
        return text and os.path.abspath(text)
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, numbers := [float(word) for word in text.strip("[]").split(",")])):
            return numbers
    raise InputError(f"--mean {text}: there is no such file; name one, or give numbers such as 104,117,123")


def _graph(opened: OpenedModel, info: DataInfo | None, first: Path) -> Graph:
    """Builds the graph. If nothing else tells a sample's shape, the first array of samples does."""
    if info and opened.shape not in (None, info.input_shape):
        raise InputError(f"the model's samples are {describe(info.input_shape)}; drop --shape")
    if info or opened.job.inputs or opened.model.inputs:
        return opened.graph(info.inputs if info else None)
    try:
        return sources_and_graph(opened, quiet=True)[1]
    except InputError as error:
        if error.key != ("data",) or first.suffix != ".npy":
            raise
    data = DataSpec.model_validate({"train": {"inputs": str(first.absolute())}})
    (form,) = glance(data, TRAIN).forms.values()
    return build_graph(opened.model, form.input.shape)


def predict(opened: OpenedModel, options: PredictOptions, score: ScoreSamples) -> dict[str, Any] | None:
    """Returns a summary, if the predictions went to a file."""
    suffix, spec = _check(opened, options), opened.spec.data
    info = training_info(spec, opened.stored_data()) if spec else None
    graph = _graph(opened, info, options.inputs[0])
    layer = _choose_layer(opened, graph, options.layer)
    loads = Schedule(graph, TEST, gpu=False, precision="fp32", outputs=[layer]).loads
    wanted = {name: graph.phases[TEST].inputs[name] for name in loads}
    nodes = graph.phases[TEST].leading_to([layer])
    indexes = {n.inputs[0]: n.layer.indexes for n in nodes if n.layer.indexes and n.inputs[0] in wanted}
    squash = _squash(graph, layer, options) if options.softmax else None
    color = options.color or ("bgr" if opened.job.format == "caffe" and not opened.spec.data else None)
    data, names, decoded = open_inputs(
        options.inputs,
        wanted,
        spec,
        info,
        mean=_mean(options.mean),
        scale=options.scale,
        color="gray" if color == "grey" else color,
        root=options.root,
        indexes=indexes,
        read=options.read,
    )
    if options.color and not decoded:
        raise InputError(
            f"--color is for image files, and the net gets {options.inputs[0]} as it is; drop it"
        )
    sheet = _sheet(graph, layer, options, class_names(spec, info) if spec else ())
    sheet = sheet._replace(count=len(data), inputs=names)
    batch = min(len(data), options.batch or opened.usual_batch(TEST))
    task = make_task(opened.spec, graph, data.forms, TEST, (layer,), batch)
    with (
        replacing(options.output) if options.output else contextlib.nullcontext() as part,
        score(task, data, len(data)) as answers,
    ):
        batches = (answer.outputs[layer] for answer in answers)
        outputs.write(part, suffix, sheet, map(squash, batches) if squash else batches)
    if not options.output:
        return None
    shape = [len(data), *sheet.shape]
    return {"output": str(options.output), "layer": layer, "samples": len(data), "shape": shape}
