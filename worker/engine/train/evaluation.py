"""When the layer engine runs each test set, and on which samples."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.model.tensors import Model
from pscluster.common.spec.cadence import Cadence
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.data.dataset import Dataset
from pscluster.worker.data.samples.form import TEST
from pscluster.worker.engine.execute.net import Net
from pscluster.worker.engine.train.loader import DeviceLoader

MIN_PASS = 32


def pass_size(samples: int, batch: int | None, share: int, train: TrainSpec) -> int:
    """Returns how many of a test's `samples` a worker takes at once. `batch` is the set's own, if any."""
    size = batch or max(share, MIN_PASS)
    return min(size, train.micro_batch or size, samples)


def _cadence(data: Dataset, train: TrainSpec, model: Model) -> Cadence:
    every = data.source.every or train.test_interval(model.steps)
    return Cadence(data.source.first or (0 if train.test_at_start else every), every)


def _wrapped(samples: int, places: range) -> NDArray[np.int64]:
    return np.arange(places.start, places.stop) % samples


class Evaluation:
    """A test of fewer samples than its set has goes on where the last one ended, and wraps around."""

    def __init__(self, net: Net, sets: Mapping[str, Dataset], train: TrainSpec, model: Model) -> None:
        self._net, self._train, self._model = net, train, model
        self._sets = {phase: data for phase, data in sets.items() if net.schedule(phase).scores}
        self._cadences = {phase: _cadence(data, train, model) for phase, data in self._sets.items()}
        self._loaders: dict[str, DeviceLoader[range]] = {
            phase: DeviceLoader(net, phase, data, functools.partial(_wrapped, len(data)))
            for phase, data in self._sets.items()
        }

    def due(self, step: int, batch: int) -> list[str]:
        """The sets to test on version `step`, whose worker goes on with that `batch`."""
        return [
            phase
            for phase, cadence in self._cadences.items()
            if step == self._model.steps or cadence.falls(batch - self._model.sync.period, batch)
        ]

    def next_due(self, step: int) -> int:
        """The first step after this one that has a test, or the last."""
        return min([self._model.steps, *(cadence.following(step) for cadence in self._cadences.values())])

    def run(
        self, phases: Sequence[str], batch: int, params: list[Any], share: int, own: Callable[[int], range]
    ) -> dict[str, float]:
        """`own` picks this worker's places among a test's samples. A further set's totals are "SET:NAME"."""
        totals: dict[str, float] = {}
        for phase in phases:
            data, cadence = self._sets[phase], self._cadences[phase]
            count = data.source.samples or len(data)
            size = pass_size(count, data.source.batch, share, self._train)
            earlier = cadence.passed(batch - 1) if batch >= self._model.steps else cadence.passed(batch) - 1
            start = max(0, earlier) * count % len(data)
            places = own(count)
            places = range(start + places.start, start + places.stop)
            parts = [places[at : at + size] for at in range(0, len(places), size)]
            for index, part in enumerate(parts):
                samples = self._loaders[phase].get(part, size, parts[index + 1 : index + 4])
                self._net.evaluate(params, samples, phase, part.start - start)
            prefix = "" if phase == TEST else f"{phase}:"
            totals |= {prefix + name: total for name, total in self._net.take_totals(phase).items()}
        return totals
