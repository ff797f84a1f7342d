"""Reads each sample under random generators that are seeded for it alone.

The seed comes from the job's seed and the sample's position in the whole run. So augmentation is the same
whichever worker or loader process reads the sample, and after a failure too.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate, get_worker_info

from pscluster.common.splitmix import mix
from pscluster.worker.torch.data.generators import RandomSource, find_generators
from pscluster.worker.training.sample_order import derive


class PassKey(NamedTuple):
    """Says which samples one pass has. The DataLoader hands it to `SeededSamples` as an index."""

    position: int
    """The first sample's position in the whole run."""
    indices: list[int]
    collate: Callable[[Any], Any] | None = None
    """A function that takes the place of the script's `collate_fn`."""


def _only_looks_up(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _only_looks_up(dataset.dataset)
    return type(dataset) in (TensorDataset, torch.Tensor, np.ndarray, list, tuple, range)


def usable(samples: Any, count: int) -> int:
    """A dataset gives None for a sample that it cannot read, and its `collate_fn` then drops that."""
    return count - len([own for own in samples if own is None]) if isinstance(samples, list) else count


def _seed_all(sources: Iterable[RandomSource], key: int) -> None:
    for source in sources:
        source.seed(key ^ source.salt)


class SeededSamples(Dataset[Any]):
    """Maps a `PassKey` to its collated batch and its `usable` samples. It leaves every generator as it was.

    Seeding takes longer than looking up a small sample. So the first pass finds out which generators the
    dataset draws from, and later ones seed only those. A pass that draws from another is read again.
    """

    def __init__(self, dataset: Any, seed: int, options: dict[str, Any]) -> None:
        """`options` are the script's for a DataLoader."""
        self.dataset, self._seed = dataset, seed
        self.collate_fn, self._worker_init_fn = options.get("collate_fn"), options.get("worker_init_fn")
        self._generators: list[RandomSource] = []
        self._drawn: set[int] = set()
        self._learned, self._splits = False, True
        """Whether the dataset's `__getitems__`, if it has one, returns a list of samples."""

    def reads(self, dataset: Any, seed: int, options: dict[str, Any]) -> bool:
        """Whether it was made from these, so that it can be used again without a search for generators."""
        functions = options.get("collate_fn"), options.get("worker_init_fn")
        return dataset is self.dataset and (seed, *functions) == (
            self._seed,
            self.collate_fn,
            self._worker_init_fn,
        )

    def find_generators(self) -> None:
        """Looks for them, unless it has done so. Loader processes that are forked later inherit them."""
        if not self._generators and (self.collate_fn or not _only_looks_up(self.dataset)):
            self._generators = find_generators(self.dataset, self.collate_fn)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generators": [], "_drawn": set(), "_learned": False}

    def enter_process(self, number: int) -> None:
        """The DataLoader's `worker_init_fn`. The script's own must see the script's dataset."""
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self._worker_init_fn:
            self._worker_init_fn(number)
            self._generators, self._drawn, self._learned = [], set(), False  # It may have made new ones.

    def __getitem__(self, own: PassKey) -> Any:
        collate = own.collate or self.collate_fn
        may_draw = not _only_looks_up(self.dataset)
        if not (may_draw or collate):
            return default_collate(self._fetch(own.indices)), len(own.indices)
        self.find_generators()
        first, self._learned = not self._learned, True
        generators = dict(enumerate(self._generators))
        before = [generator.state() for generator in self._generators]
        try:
            samples = self._read(own, learn=first)
            unseeded = generators.keys() - self._drawn if may_draw and not first else ()
            if also := {n for n in unseeded if generators[n].has_moved(before[n])}:
                self._drawn |= also
                samples = self._read(own, learn=False)
            if collate:  # It may mask or mix samples. Its draws belong to the pass, so they follow the split.
                _seed_all(self._generators, derive(derive(self._seed, 2), own.position))
            batch = (collate or default_collate)(samples)
            return batch, usable(samples, len(own.indices))
        finally:
            for number in generators if first or collate else self._drawn:
                generators[number].restore(before[number])

    def _fetch(self, indices: list[int]) -> Any:
        many = getattr(self.dataset, "__getitems__", None)
        return many(indices) if many else [self.dataset[index] for index in indices]

    def _read(self, own: PassKey, *, learn: bool) -> Any:
        """To `learn` which generators the dataset draws from, it seeds all and watches them."""
        numbers = range(len(self._generators)) if learn else self._drawn
        seeded = {number: self._generators[number] for number in numbers}
        if seeded and self._splits:
            samples = []
            for key, index in zip(self._keys(own.position, len(own.indices)), own.indices, strict=True):
                _seed_all(seeded.values(), key)
                states = {n: source.state() for n, source in seeded.items() if n not in self._drawn}
                one = self._fetch([index])
                self._drawn.update(n for n, state in states.items() if seeded[n].has_moved(state))
                self._splits = isinstance(one, list) and len(one) == 1
                if not self._splits:
                    break
                samples += one
            else:
                return samples
        if seeded:
            _seed_all(seeded.values(), self._keys(own.position, 1)[0])
        return self._fetch(own.indices)

    def _keys(self, position: int, count: int) -> list[int]:
        """Returns 64 random bits for each of `count` positions. The shuffle has key 0 under the seed."""
        positions = np.arange(position, position + count, dtype=np.uint64)
        return list(mix(mix(positions) ^ derive(self._seed, 1)).tolist())
