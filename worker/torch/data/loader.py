"""A DataLoader that reads ahead along this worker's parts of the coming steps."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset

from pscluster.common.protocol.messages import Marks
from pscluster.common.protocol.modes import MODES
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.data.checksums import sample_marks, sample_sums
from pscluster.worker.torch.data.dataset_variables import DatasetVariables, Watch
from pscluster.worker.torch.data.samples import PassKey, SeededSamples
from pscluster.worker.training.batch_split import Piece

COMPARED_SAMPLES, READINGS = 8, 3


class Pass(NamedTuple):
    piece: Piece
    is_last: bool
    """Whether it is the last of this worker's passes for its batch."""
    batch: Any
    samples: int
    """How many samples are in it, without those that the script's `collate_fn` has dropped."""


def _rows(batch: Any) -> set[int]:
    """Returns the lengths of a batch's tensors."""
    if isinstance(batch, Tensor):
        return {len(batch)} if batch.dim() else set()
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return {length for part in parts for length in _rows(part)}


class PassReader:
    """Gives the learner the passes of one of the script's loops. A subclass knows where the samples are."""

    def __init__(self, participant: Participant, micro_batch: int | None, stride: int) -> None:
        """A sample's position in the whole run is `stride` times its batch's number, plus its place there."""
        self._participant, self._micro_batch, self._stride = participant, micro_batch, stride
        self._has_row_per_sample: bool | None = None
        """Whether the `collate_fn` has been seen to give each sample one row; None without one."""

    def read(self, turn: Turn, pieces: Sequence[Piece]) -> Iterator[Pass]:
        raise NotImplementedError

    def read_again(self, piece: Piece) -> Any:
        """Returns any of the present step's samples as a batch, without moving on."""
        raise NotImplementedError

    def marks(self) -> Marks:
        """Returns checksums of some samples, which all workers must have alike."""
        return ()

    def close(self) -> None:
        """Ends the reader's processes."""

    def _passes(self, turn: Turn, piece: Piece) -> list[Piece]:
        return self._participant.split.passes(turn.view, piece, self._micro_batch)

    def _position(self, piece: Piece) -> int:
        return piece.batch * self._stride + piece.positions.start

    def _due(self, turn: Turn, pieces: Sequence[Piece]) -> list[tuple[Piece, bool]]:
        """Returns the turn's passes, each with whether it is the last of its piece."""
        passes = (self._passes(turn, piece) for piece in pieces)
        return [(part, part is own[-1]) for own in passes for part in own]

    def _pass(self, part: Piece, is_last: bool, batch: Any, samples: int) -> Pass:
        if self._has_row_per_sample is not None and len(rows := _rows(batch)) == 1:
            (count,) = rows
            if count == samples > 1:
                self._has_row_per_sample = True
            elif count < samples and self._has_row_per_sample:
                samples = count
        return Pass(part, is_last, batch, samples)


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


class ScriptLoader(PassReader):
    """Reads a dataset by index. What was read ahead for other shares or another step is dropped.

    Loader processes have copies of the dataset, so they start again whenever the script changes its own.
    """

    def __init__(
        self,
        participant: Participant,
        samples: SeededSamples,
        micro_batch: int | None,
        stride: int,
        options: dict[str, Any],
    ) -> None:
        super().__init__(participant, micro_batch, stride)
        self._samples, self._forks = samples, bool(options.get("num_workers"))
        self._has_row_per_sample = False if samples.collate_fn else None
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
        sums = [own for own, _ in DataLoader(self._samples, sampler=passes, **options)]
        return sample_marks({index: sums[at :: len(indices)] for at, index in enumerate(indices)})

    def read(self, turn: Turn, pieces: Sequence[Piece]) -> Iterator[Pass]:
        due = self._due(turn, pieces)
        later = (part for piece in self._participant.split.after(turn) for part in self._passes(turn, piece))
        as_planned = all(self._peek(index) == part for index, (part, _) in enumerate(due))
        if not as_planned:
            self._planned, self._later = deque(part for part, _ in due), later
        if MODES[turn.view.sync.mode].hands_out_batches:  # Only now is the next batch known.
            self._planned.extend(later)
        for part, is_last in due:
            if not as_planned or (self._watch and self._watch.changed):
                as_planned = True
                self._restart()
            batch, samples = next(self._batches)
            self._planned.popleft()
            self._asked -= 1
            yield self._pass(part, is_last, batch, samples)

    def read_again(self, piece: Piece) -> Any:
        return self._samples[self._key(piece)][0]

    def _key(self, piece: Piece) -> PassKey:
        return PassKey(self._position(piece), self._participant.indices(piece).tolist())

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
        self._loader, self._batches = None, iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PassKey:
        """The DataLoader's sampler. In async mode it runs dry and fills again."""
        piece = self._peek(self._asked)
        if piece is None:
            raise StopIteration
        self._asked += 1
        return self._key(piece)

    def _peek(self, index: int) -> Piece | None:
        self._planned.extend(itertools.islice(self._later, max(0, index + 1 - len(self._planned))))
        return self._planned[index] if index < len(self._planned) else None
