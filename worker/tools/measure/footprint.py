"""The memory that one worker needs, worked out with no device. It follows what `Trainer` allocates."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.plan import Layout
from pscluster.common.optim.rules import choose_rule
from pscluster.common.spec.job import MAX_BATCH, JobSpec, TrainSpec
from pscluster.common.spec.optimizer import OptimizerSpec
from pscluster.common.spec.sync import SyncSpec
from pscluster.worker.data.samples.form import TRAIN, Form
from pscluster.worker.engine.cpu.convolution import PATCH_ROWS, PATCH_VALUES
from pscluster.worker.engine.execute.feed import SLOTS
from pscluster.worker.engine.execute.memory import ALIGNMENT, MemoryPlan
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.stages import Schedule
from pscluster.worker.engine.layers.conv import Conv
from pscluster.worker.engine.layers.relu import Relu
from pscluster.worker.engine.train import evaluation
from pscluster.worker.engine.train.loader import stays_on_gpu

CONTEXT_BYTES = 768 << 20
"""An allowance for the CUDA context, cuBLAS and cuDNN. The real figure depends on the GPU and the driver."""
PROCESS_BYTES = 200 << 20
"""An allowance for Python and its libraries."""
_LANE_BYTES = (2 << 20) + 4096
"""Each of a GPU's streams has room for partial sums, beside its workspace."""


class SetSize(NamedTuple):
    """A data set, as far as memory goes."""

    forms: Mapping[str, Form]
    samples: int | None = None
    """It is None if the data is not at hand. The set is then taken to be streamed."""
    batch: int | None = None
    """The samples in one pass, if a test set has its own number."""


@dataclass(frozen=True)
class Workload:
    """What one worker does. Without a `train` source it only scores, or with `outputs` predicts."""

    graph: Graph
    sources: Mapping[str, SetSize]
    train: TrainSpec
    optimizer: OptimizerSpec
    sync: SyncSpec
    gpu: bool
    share: int
    """The number of samples that the worker gets of each batch."""
    servers: bool = False
    outputs: tuple[str, ...] = ()

    @property
    def trains(self) -> bool:
        return TRAIN in self.sources

    def schedule(self, phase: str) -> Schedule:
        precision = self.train.precision or "fp32"
        return Schedule(self.graph, phase, gpu=self.gpu, precision=precision, outputs=self.outputs)

    def pass_size(self, phase: str) -> int:
        if not self.trains:
            return self.share
        if phase == TRAIN:
            return min(self.share, self.train.micro_batch or self.share)
        source = self.sources[phase]
        return evaluation.pass_size(source.samples or MAX_BATCH, source.batch, self.share, self.train)

    def accumulates(self, phase: str) -> bool:
        return phase == TRAIN and self.pass_size(phase) < self.share

    def in_passes_of(self, size: int) -> "Workload":
        return replace(self, train=self.train.model_copy(update={"micro_batch": size}))

    def with_batch(self, size: int) -> "Workload":
        return replace(self, share=size, train=self.train.model_copy(update={"micro_batch": None}))


class Footprint(NamedTuple):
    """The memory that one worker needs."""

    parts: dict[str, int]
    """Bytes on the worker's device, by purpose."""
    layers: dict[str, int]
    """For each layer and input, the bytes of its buffers in the first phase, before any are shared."""
    overhead: int
    """The allowance for the CUDA context, or on a CPU for the interpreter."""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def total(self) -> int:
        return self.peak + self.overhead


def share_of(spec: JobSpec, workers: int) -> int:
    """Returns the samples of a batch that one of so many equal workers gets."""
    sharing = spec.sync.workers_per_batch(workers)
    return -(-spec.train.batch // sharing)


def footprint(work: Workload) -> Footprint:
    schedules = {phase: work.schedule(phase) for phase in work.sources}
    schedules = {phase: schedule for phase, schedule in schedules.items() if schedule.stages}
    plans = [
        MemoryPlan(schedule, work.pass_size(phase), accumulate=accumulate)
        for phase, schedule in schedules.items()
        for accumulate in ((False, True) if work.accumulates(phase) else (False,))
    ]
    block = max(plans, key=lambda plan: plan.nbytes)  # All phases take turns in one block.
    workspaces = sum(buffer.nbytes for buffer in block.buffers.values() if not buffer.layer)
    lanes = max(sum(not buffer.layer for buffer in plan.buffers.values()) for plan in plans)
    scratch = lanes * _LANE_BYTES if work.gpu else _cpu_scratch(work, schedules)
    arrays = {
        **_copies(work),
        "activations": [block.nbytes - workspaces],
        "workspaces": [workspaces, scratch],
        "inputs": [size for phase, own in schedules.items() for size in _inputs(work, phase, own)],
    }
    parts = {name: sum(sizes) for name, sizes in arrays.items()}
    parts["rounding"] = sum(-size % ALIGNMENT for sizes in arrays.values() for size in sizes)
    layers: Counter[str] = Counter()
    for buffer in plans[0].buffers.values():
        layers[buffer.layer] += buffer.nbytes
    return Footprint(parts, layers, CONTEXT_BYTES if work.gpu else PROCESS_BYTES)


def _copies(work: Workload) -> dict[str, list[int]]:
    """Returns the sizes of the arrays that are as long as the model, by purpose."""
    size = 4 * Layout(work.graph.tensors).size
    if not work.trains:
        return {"weights": [size], "gradients": [], "optimizer": []}
    weights, gradients, state = [], [], []
    if work.servers:
        weights += [size] * (1 if work.gpu else 2)  # The next version arrives beside the one in use.
        gradients.append(size)
    if work.servers and CODECS[work.sync.codec].packs:
        gradients += [size, *[math.ceil(size * CODECS[work.sync.codec].ratio)] * (2 if work.gpu else 1)]
    if not work.servers or work.sync.kind.steps_locally:
        weights.append(size)
        gradients.append(size)
        state.append(size * len(choose_rule(work.optimizer.type, work.optimizer.options()).state))
    if work.sync.kind.overlaps and not work.gpu:  # The agreed weights, the change and the outer momentum.
        weights, gradients, state = [*weights, size], [*gradients, size], [*state, 2 * size]
    return {"weights": weights, "gradients": gradients, "optimizer": state}


def _inputs(work: Workload, phase: str, schedule: Schedule) -> list[int]:
    """Returns the sizes of a resident set or of the staging slots, and on a GPU of each mean and gain."""
    source = work.sources[phase]
    forms = [source.forms[name] for name in schedule.loads]
    rows = SLOTS * work.pass_size(phase)
    if work.gpu and source.samples and stays_on_gpu(source.samples, sum(form.nbytes for form in forms)):
        rows = source.samples
    terms = [term.nbytes for form in forms for term in (form.mean, form.gain) if term is not None]
    return [rows * form.nbytes for form in forms] + (terms if work.gpu else [])


def _cpu_scratch(work: Workload, schedules: Mapping[str, Schedule]) -> int:
    """Returns the bytes of the scratch arrays that a CPU keeps for its operations and to load a batch."""
    kept: Counter[str] = Counter()

    def need(kind: str, nbytes: int) -> None:
        kept[kind] = max(kept[kind], nbytes)

    for phase, schedule in schedules.items():
        n = work.pass_size(phase)
        for form in (work.sources[phase].forms[name] for name in schedule.loads):
            cut = math.prod(form.input.shape) if form.crop or form.mirror else 0
            need("load", n * (form.nbytes + 4 * math.prod(form.stored) + 4 * cut))
        for stage in schedule.stages:
            layer = stage.layer
            if stage.goes_back and (stage.relu or isinstance(layer, Relu)):
                need("mask", n * math.prod(layer.output_shape))
            if isinstance(layer, Conv):
                weight = layer.tensors[0].spec
                image = layer.input_shapes[0] if layer.options.type == "deconv" else layer.output_shape
                positions, patch = math.prod(image[1:]), layer.options.groups * math.prod(weight.shape[1:])
                samples = max(1, max(PATCH_ROWS, PATCH_VALUES // patch) // positions)
                need("patches", 4 * min(n, samples) * positions * patch)
                if stage.learns:
                    need("term", 4 * weight.size)
    return kept.total()


def largest(fits: Callable[[int], bool], most: int) -> int:
    """Returns the largest number up to `most` that fits, or 0."""
    low, high = 0, most
    while low < high:
        middle = min((low + high + 1) // 2, max(1, 16 * low))
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def largest_batch(work: Workload, room: int) -> int:
    """Returns the most samples that this worker can take in one pass, within `room` bytes."""
    return largest(lambda size: footprint(work.with_batch(size)).total <= room, MAX_BATCH)
