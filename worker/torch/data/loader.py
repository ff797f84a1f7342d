"""A DataLoader that reads ahead along this worker's parts of the coming steps."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from pscluster.common.errors import InputError
from pscluster.common.protocol.messages import Marks
from pscluster.common.protocol.modes import MODES
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.data.checksums import sample_marks, sample_sums
from pscluster.worker.torch.data.dataset_variables import DatasetVariables, Watch
from pscluster.worker.torch.data.samples import PassKey, SeededSamples
from pscluster.worker.training.batch_split import Piece

COMPARED_SAMPLES, READINGS = 8, 3

_REFUSED = {
    "batch_size": "use batch=, which counts the samples of all workers together",
    "sampler": "the job picks each step's samples; use shuffle= and seed=, or a torch.utils.data.Subset",
    "batch_sampler": "the job picks each step's samples; use batch=, shuffle= and seed=",
    "in_order": "batches must come in order; remove it",
}


def count_samples(dataset: Any, options: dict[str, Any]) -> int:
    """Raises InputError for data whose batches cannot be a function of the step."""
    if isinstance(dataset, DataLoader):
        raise InputError(
            "job.batches takes the dataset and the DataLoader's options: job.batches(loader.dataset, ...)"
        )
    kind = type(dataset)
    if isinstance(dataset, IterableDataset) or not (
        hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    ):
        raise InputError(
            f"{kind.__name__} is an IterableDataset or a stream, whose samples cannot be dealt out again "
            "after a failure; give it __len__ and __getitem__, as a torch.utils.data.Dataset"
        )
    for name in options.keys() & _REFUSED.keys():
        raise InputError(f"job.batches does not take {name}: {_REFUSED[name]}")
    if not len(dataset):
        raise InputError("the dataset is empty")
    return len(dataset)


def subset_checksum(dataset: Any) -> str:
    """Returns a checksum of the indices that a `Subset` picks, as after `random_split`; or else nothing."""
    if isinstance(dataset, ConcatDataset):
        return "".join(map(subset_checksum, dataset.datasets))[:64]
    if not isinstance(dataset, Subset):
        return ""
    own = zlib.crc32(torch.as_tensor(dataset.indices, dtype=torch.int64).cpu().numpy().tobytes())
    return f"{own:08x}{subset_checksum(dataset.dataset)}"


def _as_it_is(batch: Any) -> Any:
    return batch


class ScriptLoader:
    """What was read ahead for other shares or another step is dropped, and reading starts again.

    Loader processes have copies of the dataset, so they start again whenever the script changes its own.
    """

    def __init__(
        self, participant: Participant, dataset: Any, train: TrainSpec, options: dict[str, Any]
    ) -> None:
        self._participant, self._micro_batch, self._batch = participant, train.micro_batch, train.batch
        self._samples = samples = SeededSamples(dataset, train.seed, options)
        self._forks = bool(options.get("num_workers"))
        own = {"batch_size": None, "collate_fn": _as_it_is, "worker_init_fn": samples.enter_process}
        self._options = {"persistent_workers": self._forks, **options, **own}
        self._loader: DataLoader[Any] | None = DataLoader(samples, sampler=self, **self._options)
        self._watch: Watch | None = None
        samples.find_generators()
        self._batches: Iterator[Any] = iter(())
        self._planned: deque[Piece] = deque()
        self._asked = 0
        """How many of the planned passes the DataLoader has been given."""
        self._later: Iterator[Piece] = iter(())

    def marks(self) -> Marks:
        """Reads a few samples several times. A script with loader processes has that done in one."""
        last = len(self._samples.dataset) - 1
        indices = sorted({last * number // (COMPARED_SAMPLES - 1) for number in range(COMPARED_SAMPLES)})
        passes = [
            PassKey(position, [index], sample_sums) for position, index in enumerate(indices * READINGS)
        ]
        own = {"num_workers": int(self._forks), "persistent_workers": False, "generator": torch.Generator()}
        options: dict[str, Any] = self._options | own
        sums = list(DataLoader(self._samples, sampler=passes, **options))
        return sample_marks({index: sums[at :: len(indices)] for at, index in enumerate(indices)})

    def read(self, turn: Turn, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, bool, Any]]:
        """Each pass of the turn's `pieces`, whether it is the last of its piece, and its samples."""
        due = [(part, piece) for piece in pieces for part in piece.passes(self._micro_batch)]
        later = (
            part for piece in self._participant.split.after(turn) for part in piece.passes(self._micro_batch)
        )
        as_planned = all(self._peek(index) == part for index, (part, _) in enumerate(due))
        if not as_planned:
            self._planned, self._later = deque(part for part, _ in due), later
        if MODES[turn.view.sync.mode].hands_out_batches:  # Only now is the next batch known.
            self._planned.extend(later)
        for part, piece in due:
            if not as_planned or (self._watch and self._watch.changed):
                as_planned = True
                self._restart()
            batch = next(self._batches)
            self._planned.popleft()
            self._asked -= 1
            yield part, part.positions.stop == piece.positions.stop, batch

    def _restart(self) -> None:
        self._asked, self._batches = 0, iter(())
        if self._watch and self._watch.changed:
            self._loader = DataLoader(self._samples, sampler=self, **self._options)
            self._watch = None
        if self._forks and not self._watch:
            self._watch = Watch(DatasetVariables(self._samples.dataset, self._samples.collate_fn))
        assert self._loader is not None
        self._batches = iter(self._loader)

    def close(self) -> None:
        """Ends the DataLoader's processes."""
        self._loader, self._batches = None, iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PassKey:
        """The DataLoader's sampler. In async mode it runs dry and fills again."""
        piece = self._peek(self._asked)
        if piece is None:
            raise StopIteration
        self._asked += 1
        return PassKey(
            piece.batch * self._batch + piece.positions.start, self._participant.indices(piece).tolist()
        )

    def _peek(self, index: int) -> Piece | None:
        self._planned.extend(itertools.islice(self._later, max(0, index + 1 - len(self._planned))))
        return self._planned[index] if index < len(self._planned) else None
