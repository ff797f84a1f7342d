"""Servers that run the optimiser must know the limit for clipping before the first step.

A script names it only in its loop's body. So there the body first runs once on two samples, as a step that
must be done again. It also runs so in an epoch whose batches have all been dealt to other workers.
"""

import itertools
from typing import Any

from torch.utils.data import IterableDataset

from pscluster.worker.torch.checks.body import BodyCheck
from pscluster.worker.torch.data.generators import set_aside, shared_generators
from pscluster.worker.torch.frameworks.driver import Driver
from pscluster.worker.torch.state.marks import Mark


class Rehearsal:
    """Owns the script's state from before that run of the body."""

    def __init__(self, driver: Driver, loader: Any, *, keeps_numbers: bool) -> None:
        self._training = training = driver.training
        self._loader, self._sources = loader, shared_generators(on_gpu=True)
        self._draws = [source.state() for source in self._sources]
        training.script.discover(driver.job._joined, is_first=True)
        self._mark = Mark(training, with_values=not keeps_numbers)
        self._body = BodyCheck(training, has_state=True)
        self._body.after_step(stepped=False, void=True, settled=False, edits_weights=False)
        self._buffers = [(own, own.clone()) for own in training.model.buffers()]

    def batch(self) -> Any:
        dataset, collate = self._loader.dataset, self._loader.collate_fn
        with set_aside(self._sources):
            if isinstance(dataset, IterableDataset):
                samples = list(itertools.islice(dataset, 2))
            else:
                samples = [dataset[index] for index in range(min(len(dataset), 2))]
            return collate(samples[0] if self._loader.batch_sampler is None else samples)

    def take_back(self) -> None:
        self._body.before_next()
        self._mark.restore()
        self._training.gradients.clear()
        for own, value in self._buffers:
            own.data.copy_(value)
        for source, state in zip(self._sources, self._draws, strict=True):
            source.restore(state)
