"""What `time` and `memory` work on: one worker's passes, with the job's data if it is here."""

from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.validate import suggest
from pscluster.worker.data.one_set import glance
from pscluster.worker.data.samples.form import DATA, TRAIN
from pscluster.worker.engine.base.shapes import describe
from pscluster.worker.engine.graph.build import Graph, build_graph
from pscluster.worker.tools.measure.footprint import SetSize, Workload, share_of
from pscluster.worker.tools.opened_model import OpenedModel


class ChosenDevice(NamedTuple):
    """The device on which a tool works."""

    device: str
    threads: int
    free: int
    """The bytes that one worker may fill, or 0 if that is not known."""


def _glance(opened: OpenedModel) -> tuple[dict[str, SetSize], str]:
    """Returns the sets that are on this machine, and why the first of the others is not."""
    data, sources, lack = opened.spec.data, {}, ""
    for phase in opened.sets:
        assert data
        try:
            samples, forms = glance(data, phase)
            sources[phase] = SetSize(forms, samples)
        except InputError as error:
            lack = lack or str(error)
    return sources, lack


def sources_and_graph(opened: OpenedModel, *, quiet: bool = False) -> tuple[dict[str, SetSize], Graph]:
    """Returns the sizes of the job's sets, and its graph.

    Nothing is downloaded: a set that is not here is taken to be float32, and to be streamed.
    """
    (found, lack), data = _glance(opened), opened.spec.data
    inputs = {phase: {k: form.input for k, form in own.forms.items()} for phase, own in found.items()}
    shapes = [own[DATA].shape for own in inputs.values() if DATA in own]
    if opened.shape and shapes and opened.shape not in shapes:
        raise InputError(f"the data is here, and its samples are {describe(shapes[0])}; drop --shape")
    try:
        graph, sources = opened.graph(inputs), {}
    except InputError as error:
        if lack and error.key == ("data",):
            raise InputError(f"{lack.rstrip('.')}. W{str(error)[1:]}", key=error.key) from None
        raise
    if lack and not quiet:
        opened.tell(f"going on without the data: {lack.partition('; ')[0]}")
    for phase in opened.sets or [TRAIN]:
        batch = data.sources[phase].batch if data and phase in data.sources else None
        sources[phase] = found.get(phase, SetSize(graph.phases[phase].plain_forms()))._replace(batch=batch)
    return sources, graph


def choose_phase(graph: Graph, given: str) -> str:
    phase = given if given in graph.phases else given.lower()
    if phase not in graph.phases:
        raise InputError(f"--phase {given}: {suggest(phase, graph.phases, 'phases')}")
    return phase


def workload(
    opened: OpenedModel,
    sources: dict[str, SetSize],
    graph: Graph,
    phase: str,
    *,
    gpu: bool,
    batch: int | None = None,
    workers: int = 1,
) -> Workload:
    """Returns one worker's work, with the phase's set as its first source.

    To train a model that has no loss, the means of its outputs become one.
    """
    spec, train = opened.spec, opened.spec.train
    if batch:
        spec = spec.model_copy(update={"train": (train := train.model_copy(update={"batch": batch}))})
        if not opened.job.origins.override_of(("train", "micro_batch")):
            train = train.model_copy(update={"micro_batch": None})
    settings = train, spec.optimizer, spec.sync, gpu
    if phase != TRAIN:
        source = sources.get(phase) or SetSize(graph.phases[phase].plain_forms())
        share = batch or opened.usual_batch(phase)
        outputs = () if graph.phases[phase].scores else graph.outputs
        return Workload(graph, {phase: source}, *settings, share, outputs=outputs)
    if not graph.phases[TRAIN].losses:
        ends = [{"type": "total", "name": f"mean of {name}", "inputs": name} for name in graph.outputs]
        model = opened.model.model_copy(update={"layers": opened.model.layers + ends, "loss": None})
        graph = build_graph(model, {name: own.inputs for name, own in graph.phases.items()})
        opened.tell("the model has no loss, so the mean of its outputs stands in for one")
    return Workload(graph, sources, *settings, share_of(spec, workers), servers=workers > 1)
