"""`ps-model predict` on arrays, tables and images."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec
from pscluster.common.spec.text import decode
from pscluster.common.spec.validate import suggest
from pscluster.deploy.model import outputs
from pscluster.deploy.model.scoring import Where, make_task, scoring
from pscluster.deploy.model.subject import Subject
from pscluster.deploy.model.workload import sources_and_graph
from pscluster.worker.data.alone import class_names, glance, training_info
from pscluster.worker.data.form import TEST, TRAIN
from pscluster.worker.data.inspect import DataInfo
from pscluster.worker.data.predict import open_inputs
from pscluster.worker.engine.graph import Graph, build_graph
from pscluster.worker.engine.layers.score import ClassScore, Score
from pscluster.worker.engine.layers.softmax import Softmax
from pscluster.worker.engine.shapes import describe
from pscluster.worker.engine.stages import Schedule

TOP = 5
MAX_LABELS_BYTES = 16 << 20


class Wish(NamedTuple):
    inputs: Sequence[Path]
    output: Path | None
    layer: str | None
    softmax: bool
    top: int | None
    labels: Path | None
    mean: str | None
    scale: float | None
    color: str | None
    batch: int | None
    as_json: bool


def logits_layer(graph: Graph, name: str) -> str:
    """The layer itself, or if it is a softmax, what that reads."""
    nodes = graph.phases[TEST].nodes
    return next((n.inputs[0] for n in nodes if n.layer.name == name and isinstance(n.layer, Softmax)), name)


def read_labels(path: Path, classes: int) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_LABELS_BYTES + 1)
        if len(data) > MAX_LABELS_BYTES:
            raise ValueError(f"is larger than {MAX_LABELS_BYTES >> 20} MiB, the limit for a list of labels")
        names = [name for line in decode(data).split("\n") if (name := line.strip())]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} {error}") from None
    if len(names) != classes:
        raise InputError(
            f"{path} has {len(names):,} names, and the model has {classes:,} classes; list one on each line"
        )
    return names


def _choose_layer(subject: Subject, graph: Graph, given: str | None) -> str:
    names = [node.layer.name for node in graph.phases[TEST].nodes if not isinstance(node.layer, Score)]
    if given is not None and given not in names:
        raise InputError(f"--layer {given}: {suggest(given, names, 'layers')}")
    if given is None and graph.outputs[1:]:
        subject.tell(
            f"these are the values of {graph.outputs[0]}; --layer gives {', '.join(graph.outputs[1:])}"
        )
    return given or graph.outputs[0]


def _sheet(graph: Graph, layer: str, wish: Wish, names: Sequence[str]) -> outputs.Sheet:
    """A layer scores classes if a classifier's loss or a softmax says so, or the options do."""
    phase = graph.phases[TEST]
    shape, probabilities = phase.shapes[layer], logits_layer(graph, layer) != layer
    readers = [node.layer for node in phase.nodes if node.inputs[0] == layer]
    logits = not probabilities and any(isinstance(reader, ClassScore | Softmax) for reader in readers)
    size = math.prod(shape)
    if wish.softmax and probabilities:
        raise InputError(f"{layer} gives probabilities already; drop --softmax")
    if (wish.top or wish.labels) and size != max(shape):
        raise InputError(
            f"--top and --labels need one score for each class, and {layer} gives {describe(shape)}"
        )
    if size != max(shape) or not (logits or probabilities or wish.top or wish.labels):
        return outputs.Sheet(layer, shape, 0)
    classes = (
        read_labels(wish.labels, size) if wish.labels else [*names[:size], *map(str, range(len(names), size))]
    )
    top = wish.top or (None if wish.output else TOP)
    return outputs.Sheet(layer, shape, 0, (), classes, logits and not wish.softmax, top and min(top, size))


def _check(subject: Subject, wish: Wish) -> str:
    """Returns the output's format, as a suffix."""
    if wish.scale is not None and not (math.isfinite(wish.scale) and wish.scale):
        raise InputError(f"--scale {wish.scale}: give a finite number other than 0")
    if wish.color not in (None, "rgb", "bgr", "gray"):
        raise InputError(f"--color {wish.color}: write rgb, bgr or gray")
    if not wish.output:
        return ".json" if wish.as_json else ""
    if (suffix := wish.output.suffix.lower()) not in outputs.SUFFIXES:
        raise InputError(f"--output {wish.output}: the name must end in .npy, .csv or .tsv")
    if suffix == ".npy" and (wish.top or wish.labels):
        raise InputError(
            "an .npy file holds every value and no names; write .csv, or drop --top and --labels"
        )
    read = [*wish.inputs, *(Path(file) for file in (wish.labels, wish.mean) if file)]
    outputs.check_spared(wish.output, subject, read)
    return suffix


def _mean(text: str | None) -> str | list[float] | None:
    if text is None or os.path.exists(text):
        return text and os.path.abspath(text)
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, numbers := [float(word) for word in text.split(",")])):
            return numbers
    raise InputError(f"--mean {text}: there is no such file; name one, or give numbers such as 104,117,123")


def _graph(subject: Subject, info: DataInfo | None, first: Path) -> Graph:
    """If nothing else tells a sample's shape, an array of samples does."""
    if info or subject.job.inputs or subject.model.inputs:
        return subject.graph(info.inputs if info else None)
    try:
        return sources_and_graph(subject, quiet=True)[1]
    except InputError as error:
        if error.key != ("data",) or first.suffix != ".npy":
            raise
    (form,) = glance(
        DataSpec.model_validate({"train": {"inputs": str(first.absolute())}}), TRAIN
    ).forms.values()
    return build_graph(subject.model, form.input.shape)


def predict(subject: Subject, wish: Wish, where: Where) -> dict[str, Any] | None:
    """Returns a summary, if the predictions went to a file."""
    suffix, spec = _check(subject, wish), subject.spec.data
    info = training_info(spec, subject.stored_data()) if spec else None
    graph = _graph(subject, info, wish.inputs[0])
    layer = _choose_layer(subject, graph, wish.layer)
    loads = Schedule(graph, TEST, gpu=False, precision="fp32", outputs=[layer]).loads
    wanted = {name: graph.phases[TEST].inputs[name] for name in loads}
    color = wish.color or ("bgr" if subject.job.format == "caffe" and not subject.spec.data else None)
    data, names = open_inputs(
        wish.inputs, wanted, spec, info, mean=_mean(wish.mean), scale=wish.scale, color=color
    )
    sheet = _sheet(graph, layer, wish, class_names(spec, info) if spec else ())._replace(
        count=len(data), inputs=names
    )
    task = make_task(
        subject, graph, data.forms, TEST, (layer,), min(len(data), wish.batch or subject.usual_batch(TEST))
    )
    axis = -1 if len(sheet.shape) != 3 else 1
    with (
        outputs.replacing(wish.output) if wish.output else contextlib.nullcontext() as part,
        scoring(subject, task, data, len(data), where) as answers,
    ):
        batches = (answer.outputs[layer] for answer in answers)
        outputs.write(part, suffix, sheet, (outputs.softmax(v, axis) if wish.softmax else v for v in batches))
    shape = [len(data), *sheet.shape]
    return (
        {"output": str(wish.output), "layer": layer, "samples": len(data), "shape": shape}
        if wish.output
        else None
    )
