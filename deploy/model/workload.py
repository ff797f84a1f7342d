"""What `time` and `memory` work on: one worker's passes, with the job's data if it is here."""

import os

import numpy as np

from pscluster.common.errors import InputError
from pscluster.common.spec.bundled import local_path
from pscluster.common.spec.data import DataSpec, RemoteFile
from pscluster.common.spec.validate import suggest
from pscluster.deploy.fit import share_of
from pscluster.deploy.model.subject import Subject
from pscluster.worker.data.dataset import open_sets
from pscluster.worker.data.form import DATA, TEST, TRAIN, Form
from pscluster.worker.data.inspect import inspect_data
from pscluster.worker.engine.graph import Graph, build_graph
from pscluster.worker.tools.footprint import Source, Workload


def _is_here(file: str | RemoteFile, data: DataSpec) -> bool:
    return os.path.exists(local_path(file)) if isinstance(file, str) else bool(data.folder)


def _real_sources(subject: Subject) -> dict[str, Source]:
    """Empty unless the data is on this machine."""
    data = subject.spec.data
    if data is None or not all(_is_here(file, data) for file in data.files.values()):
        return {}
    sets = open_sets(data, inspect_data(data))
    return {phase: Source(own.forms, len(own), own.testing.batch) for phase, own in sets.items()}


def sources_and_graph(subject: Subject) -> tuple[dict[str, Source], Graph]:
    if sources := _real_sources(subject):
        inputs = {phase: {k: form.input for k, form in own.forms.items()} for phase, own in sources.items()}
        if subject.shape and subject.shape != (found := inputs[TRAIN].get(DATA, (None,))[0]):
            raise InputError(f"the data is here, and its samples are {list(found or ())}; drop --shape")
        return sources, subject.graph(inputs)
    graph, data = subject.graph(), subject.spec.data
    batches = {phase: source.batch for phase, source in data.sources.items()} if data else {}
    for phase in dict.fromkeys([TRAIN, *batches, *[TEST] * bool(data and data.holdout)]):
        if phase in graph.phases:
            sources[phase] = _streamed(graph, phase, batches.get(phase))
    return sources, graph


def _streamed(graph: Graph, phase: str, batch: int | None) -> Source:
    inputs = graph.phases[phase].inputs.items()
    return Source(
        {k: Form(shape, np.int64 if whole else np.float32) for k, (shape, whole) in inputs}, None, batch
    )


def choose_phase(graph: Graph, given: str) -> str:
    phase = given if given in graph.phases else given.lower()
    if phase not in graph.phases:
        raise InputError(f"--phase {given}: {suggest(phase, graph.phases, 'phases')}")
    return phase


def workload(
    subject: Subject,
    sources: dict[str, Source],
    graph: Graph,
    phase: str,
    *,
    gpu: bool,
    batch: int | None = None,
    workers: int = 1,
) -> Workload:
    """Its first source is the phase's. To train a model that has no loss, the outputs' means become one."""
    spec, train = subject.spec, subject.spec.train
    if batch:
        spec = spec.model_copy(update={"train": (train := train.model_copy(update={"batch": batch}))})
        if not subject.job.origins.override_of(("train", "micro_batch")):
            train = train.model_copy(update={"micro_batch": None})
    settings = train, spec.optimizer, spec.sync, gpu
    if phase != TRAIN:
        source = sources.get(phase) or _streamed(graph, phase, None)
        share = batch or source.batch or subject.job.batches.get(phase) or train.batch
        outputs = () if graph.phases[phase].scores else graph.outputs
        return Workload(graph, {phase: source}, *settings, share, outputs=outputs)
    if not graph.phases[TRAIN].losses:
        ends = [{"type": "total", "name": f"mean of {name}", "inputs": name} for name in graph.outputs]
        model = subject.model.model_copy(update={"layers": subject.model.layers + ends, "loss": None})
        graph = build_graph(model, {name: own.inputs for name, own in graph.phases.items()})
        subject.tell("the model has no loss, so the mean of its outputs stands in for one")
    return Workload(graph, sources, *settings, share_of(spec, workers), servers=workers > 1)
