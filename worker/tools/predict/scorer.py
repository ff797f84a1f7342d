"""Runs a trained net on batches of samples, for its outputs or for its scores."""

import math
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pscluster.common.model.plan import Layout
from pscluster.common.model.tensors import Floats
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.model import ModelSpec
from pscluster.worker.data.samples.form import Form
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.execute.feed import Read, Samples, Staging
from pscluster.worker.engine.execute.net import Net
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.sharded import tables_of
from pscluster.worker.engine.graph.stages import Precision, Schedule

MAX_BATCH_BYTES = 1 << 30


class Data(Protocol):
    """A set of samples, as far as a scorer needs it."""

    @property
    def forms(self) -> Mapping[str, Form]: ...

    def __len__(self) -> int: ...

    def read(self, indices: NDArray[np.int64], out: Mapping[str, NDArray[Any]]) -> None: ...


class Task(NamedTuple):
    """All that a scorer must know to compute a model's outputs or scores, apart from the weights."""

    model: ModelSpec
    graph: Graph
    forms: Mapping[str, Form]
    """The form of each input that is read."""
    phase: str
    outputs: tuple[str, ...]
    """The layers whose values are wanted. If there are none, the phase's scores are."""
    batch: int
    seed: int
    precision: Precision

    def batches(self, count: int) -> Sequence[int]:
        """Returns each batch's first sample. These do not depend on the workers, so no result does."""
        return range(0, count, self.batch)

    def rows(self, first: int, count: int, data: Data) -> NDArray[np.int64]:
        """Returns the rows of the batch that starts at `first`. Beyond the set's end they wrap around."""
        return np.arange(first, min(first + self.batch, count)) % len(data)


def make_task(
    job: JobSpec, graph: Graph, forms: Mapping[str, Form], phase: str, outputs: tuple[str, ...], batch: int
) -> Task:
    assert job.model
    schedule = Schedule(graph, phase, gpu=False, precision="fp32", outputs=outputs)
    forms = {name: forms[name] for name in schedule.loads}
    values = sum(math.prod(graph.phases[phase].shapes[name]) for name in outputs)
    batch = max(1, min(batch, MAX_BATCH_BYTES // max(4 * values, sum(f.nbytes for f in forms.values()))))
    return Task(job.model, graph, forms, phase, outputs, batch, job.train.seed, job.train.precision or "fp32")


class BatchResult(NamedTuple):
    outputs: Mapping[str, NDArray[np.float32]]
    totals: Mapping[str, float]


class Scorer:
    """Owns a net and its weights on one device, and runs batches through it.

    `ps-model` calls it in its own process, or in each scoring process.
    """

    def __init__(self, task: Task, device: Device) -> None:
        self._task, self._device, layout = task, device, Layout(task.graph.tensors)
        self._net = Net(task.graph, device, task.seed, task.precision)
        if tables_of(task.graph):
            from pscluster.worker.engine.execute.table_net import TableNet

            self._net = net = TableNet(task.graph, device, task.seed, task.precision)
            net.read_stored()
        self._weights = device.xp.zeros(layout.size, np.float32)
        self._params = layout.split(self._weights)
        self._staging = Staging(device, task.forms, task.batch)

    def load(self, start: int, values: Floats) -> None:
        """Copies a part of the flat weights to the device."""
        self._device.upload(values.reshape(-1), self._weights[start : start + values.size])

    def stage(self, read: Read, rows: NDArray[np.int64]) -> Samples:
        return self._staging.load(read, rows)

    def run(self, samples: Samples, first: int) -> BatchResult:
        net, task = self._net, self._task
        if task.outputs:
            return BatchResult(net.predict(self._params, samples, task.outputs, first), {})
        net.evaluate(self._params, samples, task.phase, first)
        return BatchResult({}, net.take_totals(task.phase))

    def answers(self, data: Data, count: int) -> Generator[BatchResult, None, None]:
        """Yields each batch's result in turn, and reads the next batch meanwhile."""
        with ThreadPoolExecutor(1, "reader") as reader:
            firsts = self._task.batches(count)
            coming = (reader.submit(self.stage, data.read, self._task.rows(at, count, data)) for at in firsts)
            ahead = next(coming, None)
            for first in firsts:
                assert ahead
                samples, ahead = ahead.result(), next(coming, None)
                yield self.run(samples, first)
