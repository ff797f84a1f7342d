"""Checks what a job trains, and finds what its workers declare. It loads neither Numba nor CuPy."""

from pathlib import Path
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.rules import choose_rule
from pscluster.common.spec.job import JobSpec
from pscluster.common.tensors import Model
from pscluster.worker.data.form import LABEL, TRAIN
from pscluster.worker.data.inspect import DataInfo, check_labels, inspect_data
from pscluster.worker.engine.graph import Graph, build_graph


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


def declare(spec: JobSpec, checked: DataInfo | None = None) -> Declaration:
    """Raises InputError. Unless another process has `checked` the data, this reads all of it once."""
    assert spec.model and spec.data, "a script declares its own model"
    data = checked or inspect_data(spec.data)
    graph = build_graph(spec.model, data.inputs)
    graph.check_trainable()
    if checked is None and any(demand.input == LABEL for demand in graph.phases[TRAIN].demands):
        check_labels(spec.data, data, graph.classes, data.inputs[TRAIN][LABEL].shape)
    model = Model(
        tuple(graph.tensors),
        choose_rule(spec.optimizer.type, spec.optimizer.options()).name,
        spec.train.total_steps(data.train_samples),
        spec.train.batch,
        None if spec.data.local else data.train_samples,
        spec.train.seed,
        spec.optimizer.clip_norm,
        data.class_names,
    )
    if misfit := spec.sync.misfit(model.steps):  # With `epochs`, only the data says how many they are.
        raise InputError(str(misfit), key=misfit.place)
    return Declaration(data, graph, spec.sync.declare(model))
