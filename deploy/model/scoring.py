"""Runs a task where the options say: in this process, or spread over workers. And `ps-model test`."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.deploy.model.device_option import choose_device
from pscluster.deploy.options import ScoringOptions
from pscluster.psserver.monitor.history import tested_metrics
from pscluster.worker.data.one_set import open_alone
from pscluster.worker.data.samples.form import DATA, TEST, TRAIN
from pscluster.worker.engine.devices import open_device
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.sharded import tables_of
from pscluster.worker.engine.train.declare import check_demands
from pscluster.worker.tools.measure.rehearsal import short_of_memory
from pscluster.worker.tools.opened_model import OpenedModel
from pscluster.worker.tools.predict.scorer import BatchResult, Data, Scorer, Task, make_task


def open_scorer(opened: OpenedModel, where: ScoringOptions, task: Task, weights: Floats) -> Scorer:
    place = choose_device(opened.spec.cluster, where.chosen_device, where.threads, opened.tell)
    scorer = Scorer(task, open_device(place.device, place.threads))
    scorer.load(0, weights)
    return scorer


@contextlib.contextmanager
def scoring(
    opened: OpenedModel, where: ScoringOptions, task: Task, data: Data, count: int
) -> Iterator[Iterator[BatchResult]]:
    """Gives an iterator over the results for the first `count` samples, in their order."""
    if where.ssh is not None and not where.hosts:
        raise InputError("--ssh needs --hosts FILE; add it, or drop --ssh")
    spreads = bool(where.hosts or (where.workers or 1) > 1)
    if spreads and tables_of(task.graph):
        raise InputError(
            "a model with sharded tables is scored beside their files; drop --workers and --hosts"
        )
    scores = [layer.name for layer in task.graph.phases[task.phase].scores]
    weights, cluster = opened.trained(task.graph, task.phase, task.outputs or scores), opened.spec.cluster
    with short_of_memory("give a smaller --batch"):
        if not spreads:
            answers = open_scorer(opened, where, task, weights).answers(data, count)
        else:
            from pscluster.deploy.model import pool

            slots = pool.scorer_slots(cluster, where, opened.tell)
            answers = pool.ScorerPool(slots, task, weights, cluster, opened.tell).answers(data, count)
        del weights
        with contextlib.closing(answers):
            yield answers


def run_test(
    opened: OpenedModel, where: ScoringOptions, phase: str | None, batch: int | None, iterations: int | None
) -> dict[str, Any]:
    spec = opened.spec
    if not (opened.model and spec.data and spec.data.is_tested):
        raise InputError(
            f"{opened.name} has no test set; add data.test or data.holdout, name a Caffe net that has a "
            "TEST data layer, or use `ps-model predict`"
        )
    tests = [name for name in opened.sets if name != TRAIN]
    named = [name for name in tests if phase in (None, name, name.upper())]
    if not named:
        raise InputError(f"--phase {phase}: the test sets are {', '.join(tests)}")
    if phase is None and tests[1:]:
        opened.tell(f"this is the set {named[0]}; --phase gives {', '.join(tests[1:])}")
    phase, began = named[0], time.monotonic()
    data, table = open_alone(spec.data, phase, stored := opened.stored_data())
    try:
        graph = opened.graph({phase: {name: form.input for name, form in data.forms.items()}})
    except InputError:
        if stored and DATA in data.forms and (shape := data.forms[DATA].input.shape) != stored.input_shape:
            raise InputError(
                f"the samples of {table.fields[DATA].path} have the shape {list(shape)}, and the model was "
                f"trained on {list(stored.input_shape)}; save them in that shape"
            ) from None
        raise
    check_demands(graph.phases[phase], table)
    if not graph.phases[phase].scores:
        raise InputError(f"{opened.name} has no loss or accuracy to report; use `ps-model predict`")
    task = make_task(opened.spec, graph, data.forms, phase, (), batch or opened.usual_batch(phase))
    count = iterations * task.batch if iterations else data.source.samples or len(data)
    task, totals = task._replace(batch=min(task.batch, count)), dict[str, float]()
    with scoring(opened, where, task, data, count) as answers:
        for answer in answers:
            totals |= {name: totals.get(name, 0) + total for name, total in answer.totals.items()}
    figures = {name.removeprefix(f"{TEST}_"): value for name, value in tested_metrics(totals).items()}
    found: dict[str, Any] = {
        "phase": phase,
        "samples": count,
        **{k: figures[k] for k in ("loss", "accuracy") if k in figures},
    }
    if "accuracy" in figures and math.isclose(right := totals["accuracy"], round(right), abs_tol=1e-9):
        found |= {"correct": round(right)} if _one_label(graph, phase) else {}
    metrics = {f"{phase}_{name}": value for name, value in figures.items()}
    return found | {"metrics": metrics, "seconds": round(time.monotonic() - began, 3)}


def _one_label(graph: Graph, phase: str) -> bool:
    return all(layer.output_shape[0] == 1 for layer in graph.phases[phase].scores)


def describe_test(found: dict[str, Any]) -> str:
    lines = [
        f"{name.removeprefix(found['phase'] + '_')} = {value:.6g}" for name, value in found["metrics"].items()
    ]
    samples = f"{found['samples']:,} samples"
    lines.append(f"{found['correct']:,} of {samples} right" if "correct" in found else samples)
    return "\n".join(lines)
