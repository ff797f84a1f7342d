"""Checks what a job trains, and finds what its workers declare. It loads neither Numba nor CuPy."""

from pathlib import Path
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Model
from pscluster.common.optim.rules import choose_rule
from pscluster.common.spec.data import set_key
from pscluster.common.spec.job import JobSpec
from pscluster.worker.data.inspect import DataInfo, inspect_data
from pscluster.worker.data.samples.form import LABEL, TEST, TRAIN
from pscluster.worker.data.samples.label_checks import check_classes, check_indexes, check_targets
from pscluster.worker.data.samples.table import SampleTable
from pscluster.worker.data.sources import read_tables
from pscluster.worker.engine.graph.build import Graph, build_graph
from pscluster.worker.engine.graph.phases import Phase
from pscluster.worker.engine.graph.sharded import declare_tables

_LABEL_KEYS = {
    "csv": ("label", "a column's name, or its number from 0; -1 is the last"),
    **dict.fromkeys(("idx", "npy"), ("labels", "the file that holds them")),
}


class Declaration(NamedTuple):
    data: DataInfo
    graph: Graph
    model: Model


def check_script(path: str) -> None:
    """Raises InputError if the file is missing or is not Python. It runs none of it."""
    try:
        compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", key=("script",)) from None
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno or 1}: {error.msg}; correct the script") from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError(f"{path} is not a Python program", key=("script",)) from None


def check_demands(phase: Phase, table: SampleTable) -> None:
    """Raises InputError unless the table's labels and indexes suit the layers that read them."""
    looked_up = {(node.inputs[0], node.layer.indexes) for node in phase.nodes}
    for name, classes, ignore in phase.demands:
        if classes is None:
            check_targets(table, name)
        elif (name, classes) in looked_up:
            check_indexes(table, name, classes)
        else:
            check_classes(table, name, classes, ignore)


def _graph_of(spec: JobSpec, data: DataInfo) -> Graph:
    """Builds the graph. If labels are lacking, the error points at the data's keys and not at the model's."""
    assert spec.model and spec.data
    try:
        return build_graph(spec.model, data.inputs)
    except InputError as error:
        if "needs labels" not in str(error):
            raise
        for phase, source in spec.data.sources.items():
            if LABEL not in data.inputs[phase] and source.kind in _LABEL_KEYS:
                key, hint = _LABEL_KEYS[source.kind]
                problem = f"this key is required, since the model needs labels: {hint}"
                raise InputError(problem, key=("data", *set_key(phase), key)) from None
        raise


def declare(spec: JobSpec, checked: DataInfo | None = None) -> Declaration:
    """Returns what a job's workers declare, or raises InputError.

    Unless another process has `checked` the data, this reads all of it once.
    """
    assert spec.model and spec.data, "a script declares its own model"
    data = checked or inspect_data(spec.data)
    graph = _graph_of(spec, data)
    graph.check_trainable()
    if checked is None:
        tables = read_tables(spec.data)
        for phase, table in tables.items():
            check_demands(graph.phases[phase], table)
        held_out = spec.data.holdout and TEST not in tables
        if held_out and graph.phases[TEST].demands != graph.phases[TRAIN].demands:
            check_demands(graph.phases[TEST], tables[TRAIN])
    model = Model(
        tuple(graph.tensors),
        choose_rule(spec.optimizer.type, spec.optimizer.options()).name,
        spec.train.total_steps(data.train_samples),
        spec.train.batch,
        None if spec.data.local else data.train_samples,
        spec.train.seed,
        spec.optimizer.clip_norm,
        data.class_names,
        shuffle=spec.train.shuffle,
        last_batch="filled" if spec.train.wrap else "short",
    )
    if misfit := spec.sync.misfit(model.steps):  # With `epochs`, only the data says how many they are.
        raise InputError(str(misfit), key=misfit.place)
    model = declare_tables(spec.sync.declare(model), graph, spec.optimizer)
    if spec.cluster.update == "workers" and (need := need_for_servers(spec, model)):
        raise InputError(f"workers does not go with {need}; remove one of the two", key=("cluster", "update"))
    return Declaration(data, graph, model)


def need_for_servers(spec: JobSpec, model: Model) -> str | None:
    """Names what makes the servers run the update of this job, if anything does."""
    if spec.sync.mode != "sync":
        return f"sync.mode {spec.sync.mode}"
    if spec.sync.codec != "none":
        return f"sync.codec {spec.sync.codec}"
    return "embedding tables" if model.tables else None
