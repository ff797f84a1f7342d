"""Makes a scoring task from an opened model."""

import math
from collections.abc import Mapping

from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.stages import Schedule
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.predict.scorer import Task

MAX_BATCH_BYTES = 1 << 30


def make_task(
    opened: OpenedModel,
    graph: Graph,
    forms: Mapping[str, Form],
    phase: str,
    outputs: tuple[str, ...],
    batch: int,
) -> Task:
    train = opened.spec.train
    schedule = Schedule(graph, phase, gpu=False, precision="fp32", outputs=outputs)
    forms = {name: forms[name] for name in schedule.loads}
    values = sum(math.prod(graph.phases[phase].shapes[name]) for name in outputs)
    batch = max(1, min(batch, MAX_BATCH_BYTES // max(4 * values, sum(f.nbytes for f in forms.values()))))
    return Task(opened.model, graph, forms, phase, outputs, batch, train.seed, train.precision or "fp32")
