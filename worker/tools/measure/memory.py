"""`ps-model memory`: the memory that each layer and the whole worker need, as figures and as text."""

import math
import re
from collections import Counter
from typing import Any

from pscluster.common.errors import InputError
from pscluster.worker.engine.base.shapes import Shape
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.phases import Phase
from pscluster.worker.engine.layers.score import Score
from pscluster.worker.tools.measure.footprint import Workload, footprint, largest_batch
from pscluster.worker.tools.measure.workload import ChosenDevice
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.terminal import size, table

_PARTS = {"optimizer": "optimiser state", "rounding": "allocator rounding"}


def tops_of(phase: Phase, n: int, *, training: bool) -> list[tuple[str, list[Shape]]]:
    """Returns each layer's outputs as Caffe counts them: a value with several readers is copied for each."""
    if training and phase.losses:  # Training does not run the metrics.
        phase = Phase(phase.inputs, phase.leading_to([loss.name for loss in phase.losses]))
    readers = Counter(source for node in phase.nodes for source in node.inputs)
    scores = {node.layer.name for node in phase.nodes if isinstance(node.layer, Score)}
    rows = []
    for name, shape in phase.shapes.items():
        batch = () if name in scores else (n,) if shape == (1,) and name in phase.inputs else (n, *shape)
        rows.append((name, [batch]))
        if readers[name] > 1:
            rows.append((f"{name}_split", [batch] * readers[name]))
    return rows


def parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    nbytes = (
        int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")) if found else 0
    )
    if not nbytes:
        raise InputError(f"--limit {text}: write a size such as 16GiB, 500MB or a number of bytes")
    return nbytes


def report(
    opened: OpenedModel, graph: Graph, work: Workload, place: ChosenDevice, room: int, *, measure: bool
) -> dict[str, Any]:
    """Returns what `--json` prints. `graph` is the model as written; the workload's may have a loss added."""
    phase = next(iter(work.sources))
    need, n = footprint(work), work.pass_size(phase)
    tops = [row[:2] for row in opened.job.tops(phase, n)] if opened.job.tops else []
    owners: dict[int, str] = {}
    for node in (node for own in (phase, *graph.phases) for node in graph.phases[own].nodes):
        owners.update({index: node.layer.name for index in node.tensors if index not in owners})
    parameters: Counter[str] = Counter()
    for index, name in owners.items():
        parameters[name] += graph.tensors[index].size if graph.declared[index].spec.kind == "param" else 0
    layers = [
        {
            "name": name,
            "outputs": shapes,
            "data_bytes": 4 * sum(map(math.prod, shapes)),
            "parameters": parameters[name],
            "buffer_bytes": need.layers.get(name, 0),
        }
        for name, shapes in tops or tops_of(graph.phases[phase], n, training=work.trains)
    ]
    found = {
        "phase": phase,
        "device": place.device,
        "batch": n,
        "data_bytes": sum(layer["data_bytes"] for layer in layers),  # type: ignore[misc]
        "parameters": parameters.total(),
        "peak_bytes": need.peak,
        "parts": need.parts,
        "overhead_bytes": need.overhead,
        "available_bytes": room or None,
        "largest_batch": largest_batch(work, room) if room else None,
        "measured_bytes": None,
        "measured_overhead_bytes": None,
        "layers": layers,
    }
    if work.trains and opened.job.format == "caffe" and not _has_solver(opened):
        opened.tell("a net alone has no momentum; name its solver to count the optimiser's state")
    if measure:
        from pscluster.worker.tools.measure import rehearsal

        with rehearsal.short_of_memory("give a smaller --batch"):
            real = rehearsal.measure(work, place.device, place.threads, place.free)
        found |= {"measured_bytes": real.peak, "measured_overhead_bytes": real.overhead}
    return found


def _has_solver(opened: OpenedModel) -> bool:
    origins = opened.job.origins
    return any(key[:1] == ("optimizer",) for key in (*origins.lines, *origins.overrides))


def describe(found: dict[str, Any], work: Workload) -> str:
    rows, running = [("LAYER", "OUTPUT", "PARAMETERS", "DATA", "DATA SO FAR", "BUFFERS")], 0
    for layer in found["layers"]:
        running += layer["data_bytes"]
        shapes = Counter("x".join(map(str, shape)) or "1" for shape in layer["outputs"])
        outputs = ", ".join(f"{count} of {text}" if count > 1 else text for text, count in shapes.items())
        count, buffers = layer["parameters"], layer["buffer_bytes"]
        figures = f"{count:,}" if count else "", size(layer["data_bytes"]), f"{running:,} B"
        rows.append((layer["name"], outputs, *figures, size(buffers) if buffers else ""))
    overhead = "the CUDA context and its libraries" if work.gpu else "Python and its libraries"
    amounts = {f"  {_PARTS.get(name, name)}": nbytes for name, nbytes in found["parts"].items() if nbytes}
    amounts = {
        "Peak": found["peak_bytes"],
        **amounts,
        f"Allowed on top, for {overhead}": found["overhead_bytes"],
        "Measured peak": found["measured_bytes"],
        f"Measured on top, for {overhead}": found["measured_overhead_bytes"],
    }
    lines = [(name, size(n), f"{n:,} B") for name, n in amounts.items() if n is not None]
    doing = "trains" if work.trains else "predicts" if work.outputs else "tests"
    if work.servers:
        doing += " with servers"
    elif work.trains:
        doing += " alone"
    largest, room = found["largest_batch"], found["available_bytes"]
    if largest is None:
        advice = "For the largest batch that fits, give the GPU's size with --limit."
    elif largest:
        advice = f"The largest batch that fits in {size(room)} is {largest:,}."
    else:
        advice = f"Not even one sample fits in {size(room)}."
    return "\n".join(
        [
            table(rows, right=(2, 3, 4, 5)),
            "",
            f"Memory required for data: {found['data_bytes']} bytes ({size(found['data_bytes'])})",
            f"Parameters: {found['parameters']:,}",
            "",
            f"One worker that {doing} on {found['device']}, {found['batch']:,} samples at a time:",
            table(lines, right=(1, 2)),
            advice,
        ]
    )
