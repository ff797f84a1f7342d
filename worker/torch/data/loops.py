"""One call of `job.batches`: which batches it has, for a Dataset, a DataLoader or a stream."""

import itertools
import weakref
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import ENDLESS
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.torch.data.generators import set_aside, shared_generators
from pscluster.worker.torch.data.grouping import Grouping, accumulated, spans
from pscluster.worker.torch.state.plain import from_plain, to_plain
from pscluster.worker.training.sample_order import BatchOrder, Epochs


class DataLoop:
    """An `Order` of batches. `ScriptLoop` says where in the job it begins, before it asks for any batch."""

    samples: int | None = None
    """The dataset's length, if it has one."""
    subset = ""
    """A checksum of the indices that the dataset picks from another, if it does."""
    grouping = Grouping()

    def __init__(self, train: TrainSpec, length: int, per_epoch: int) -> None:
        self.train, self.length, self.per_epoch = train, length, per_epoch
        """`length` and `per_epoch` count batches, and are `ENDLESS` where only reading would tell."""
        self.first = 0

    @property
    def shape(self) -> list[Any]:
        """What must stay the same when a run is resumed, or samples would be repeated and left out."""
        return [self.samples, self.train.batch]

    def begin(self, first: int, first_epoch: int, most: int) -> None:
        """The loop begins with the job's batch `first`, and has at `most` so many."""
        self.first, self.length = first, min(self.length, most)

    def count(self, batch: int) -> int:
        raise NotImplementedError

    def indices(self, batch: int) -> NDArray[np.int64]:
        raise NotImplementedError

    def parts(self, batch: int) -> list[range]:
        """Returns the positions of each of the loader's batches that the step accumulates."""
        return [range(self.count(batch))]

    def checksum(self, batch: int) -> list[Any]:
        """Returns sums by which workers notice that they have different samples."""
        return []

    @property
    def consumed(self) -> int:
        """How many batches have been taken from a source that has a memory."""
        return 0

    def pass_over(self, consumed: int) -> None:
        """Leaves the source as it was when so many had been taken, for a worker that is catching up."""

    def position(self, batch: int, tensors: dict[str, Tensor]) -> Any:
        """Returns plain values from which another worker finds this batch quickly."""

    def seek(self, batch: int | None, position: Any, tensors: dict[str, Tensor]) -> None:
        """Takes what `position` has returned. There is no `batch` if the loop has ended there."""

    def close(self) -> None:
        """Ends any processes that read for it."""


class DatasetLoop(DataLoop):
    """The job shuffles. Several calls of one epoch each give the batches of one call with several epochs."""

    def __init__(self, samples: int, train: TrainSpec, *, drop_last: bool) -> None:
        if drop_last and samples < train.batch:
            raise InputError(f"drop_last leaves nothing of {samples} samples in batches of {train.batch}")
        self.samples, self.drops_last = samples, drop_last
        self._order = BatchOrder(samples, train.batch, train.seed, train.shuffle)
        self._epochs = Epochs(self._order, 0, drop_last=drop_last)
        used = samples - samples % train.batch if drop_last else samples
        super().__init__(train, train.total_steps(used), self._epochs.per_epoch)

    def begin(self, first: int, first_epoch: int, most: int) -> None:
        super().begin(first, first_epoch, most)
        self._epochs = Epochs(
            self._order, self.length, drop_last=self.drops_last, first=first, first_epoch=first_epoch
        )

    def count(self, batch: int) -> int:
        return self._epochs.count(batch)

    def indices(self, batch: int) -> NDArray[np.int64]:
        return self._epochs.indices(batch)


class SamplerDraws:
    """The global generators as samplers see them. They go on from loop to loop, and nothing else moves them.

    So every worker draws the same order, whatever its passes have drawn; and that is the plain script's order
    if those draw nothing.
    """

    def __init__(self) -> None:
        self._sources = shared_generators()
        self._start = self._states = [source.state() for source in self._sources]
        self.started: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    @property
    def seed(self) -> int:
        """A number that all of the run's workers have alike, and that follows the script's own seeds."""
        return zlib.crc32(self._start[-1].numpy().tobytes())

    def export(self, tensors: dict[str, Tensor]) -> Any:
        return to_plain(self._start, "pscluster.samplers", tensors)

    def adopt(self, start: Any, tensors: dict[str, Tensor]) -> None:
        """Takes the states from which the job's first loop has drawn."""
        self._start = self._states = from_plain(start, tensors)

    @property
    def of_torch(self) -> Tensor:
        state: Tensor = self._states[-1]
        return state

    @of_torch.setter
    def of_torch(self, state: Tensor) -> None:
        self._states = [*self._states[:-1], state]

    def take(self, batches: Iterator[Any], count: int | None) -> list[NDArray[np.int64]]:
        with set_aside(self._sources):
            for source, state in zip(self._sources, self._states, strict=True):
                source.restore(state)
            try:
                taken = [np.array(batch, np.int64) for batch in itertools.islice(batches, count)]
            except (TypeError, ValueError):
                raise InputError("the DataLoader's sampler must give whole numbers, as indices") from None
            self._states = [source.state() for source in self._sources]
        return taken


class SamplerLoop(DataLoop):
    """The DataLoader's own sampler gives the order. Without `steps` or `epochs`, a call is one pass of it."""

    BLOCK = 1024
    """A sampler without a length is asked for so many batches at once."""

    def __init__(
        self,
        loader: DataLoader[Any],
        train: TrainSpec,
        draws: SamplerDraws,
        grouping: Grouping,
        *,
        repeats: bool,
    ) -> None:
        """If it `repeats`, it begins further passes until it has `train.steps` batches."""
        sampler: Any = loader.batch_sampler
        if isinstance(loader.sampler, DistributedSampler) and loader.sampler.num_replicas > 1:
            raise InputError("remove the DistributedSampler; the job splits each batch among the workers")
        if getattr(sampler, "batch_size", train.batch) != train.batch:
            if type(sampler) is not BatchSampler:
                raise InputError("train.batch cannot overrule a DataLoader's own batch_sampler; remove it")
            sampler = BatchSampler(sampler.sampler, train.batch, sampler.drop_last)
        inner = sampler.sampler if type(sampler) is BatchSampler else sampler
        per_epoch = ENDLESS
        if isinstance(inner, Sized):
            per_epoch = -(-min(len(sampler), grouping.most_batches or ENDLESS) // grouping.accumulate)
        self._passes = ENDLESS if repeats else 1 if train.epochs is None else train.epochs
        length = min(per_epoch * self._passes, ENDLESS if train.steps is None else train.steps)
        super().__init__(accumulated(train, grouping), length, max(per_epoch, 1))
        self.samples = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        self._loader, self._sampler, self._draws = loader, sampler, draws
        self.grouping, self._epoch = grouping, 0
        self._drawn: list[list[NDArray[np.int64]]] = []
        """For each step, the indices of its batches."""
        self._open: Iterator[Any] | None = None

    def count(self, batch: int) -> int:
        return sum(map(len, self._batches_of(batch)))

    def indices(self, batch: int) -> NDArray[np.int64]:
        return np.concatenate(self._batches_of(batch))

    def parts(self, batch: int) -> list[range]:
        return spans(map(len, self._batches_of(batch)))

    def checksum(self, batch: int) -> list[Any]:
        return [[zlib.crc32(self.indices(batch).tobytes()), 0]]

    @property
    def consumed(self) -> int:
        return len(self._drawn)

    def pass_over(self, consumed: int) -> None:
        while len(self._drawn) < consumed and (self._open or self._passes):
            self._draw()

    def position(self, batch: int, tensors: dict[str, Tensor]) -> Any:
        plain = self.grouping.draws
        return {"skip": self.grouping.skip, "draws": plain and plain.export(tensors)}

    def seek(self, batch: int | None, position: Any, tensors: dict[str, Tensor]) -> None:
        self.grouping.skip = position["skip"] if position else 0
        if self.grouping.draws and position and position.get("draws"):
            self.grouping.draws.adopt(position["draws"], tensors)

    def _batches_of(self, batch: int) -> list[NDArray[np.int64]]:
        number = batch - self.first + self.grouping.skip
        while len(self._drawn) <= number < self.length and (self._open or self._passes):
            self._draw()
        return self._drawn[number] if number < min(self.length, len(self._drawn)) else []

    def _one_pass(self) -> Iterator[Any]:
        self.grouping.on_epoch(self._epoch)
        self._epoch += 1
        loader, started = self._loader, self._draws.started
        if not (loader.persistent_workers and loader in started):  # A DataLoader draws for its processes.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        started.add(loader)
        yield from itertools.islice(filter(len, self._sampler), self.grouping.most_batches)

    def _draw(self) -> None:
        size = self.grouping.accumulate
        fresh, count = self._open is None, self.BLOCK * size if self.per_epoch == ENDLESS else None
        if self._open is None:
            self._open, self._passes = self._one_pass(), self._passes - 1
        if plain := None if self._drawn else self.grouping.draws:
            self._draws.of_torch = plain.at_start
        taken = self._draws.take(self._open, count)
        if plain:
            plain.note_order(self._draws.of_torch)
        self._drawn += (taken[at : at + size] for at in range(0, len(taken), size))
        if count is None or len(taken) < count:
            self._open, self._passes = None, 0 if fresh and not taken else self._passes
