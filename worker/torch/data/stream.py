"""A stream of samples. Every worker reads all of it, in one order, and keeps its share of each batch."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader, default_collate

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import ENDLESS
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.runtime.session import Turn
from pscluster.worker.script.participant import Participant
from pscluster.worker.torch.checks.agreement import are_close
from pscluster.worker.torch.data.checksums import sample_sums
from pscluster.worker.torch.data.generators import set_aside, shared_generators
from pscluster.worker.torch.data.grouping import Grouping, accumulated, spans
from pscluster.worker.torch.data.loader import Pass, PassReader
from pscluster.worker.torch.data.loops import DataLoop
from pscluster.worker.torch.data.samples import usable
from pscluster.worker.torch.state.plain import from_plain, to_plain
from pscluster.worker.torch.state.script_state import has_state
from pscluster.worker.training.batch_split import Piece
from pscluster.worker.training.sample_order import derive


def _samples_of(batch: Any) -> list[Any]:
    tensors, shape = tree_flatten(batch)
    lengths = {len(own) if isinstance(own, Tensor | np.ndarray) and own.ndim else None for own in tensors}
    if len(lengths) != 1 or None in lengths:
        raise InputError(
            "a finished batch can be split among workers only if it holds nothing but tensors with one row "
            "for each sample; let the stream give single samples, and pass batch= and a collate_fn"
        )
    return [tree_unflatten(rows, shape) for rows in zip(*tensors, strict=True)]


class StreamLoop(DataLoop):
    """Owns the stream's iterator, and the one batch that has been read from it.

    It reads each batch under global generators that are seeded for that batch. To reach a later batch it uses
    the stream's `state_dict`, if there is one and that gives the same samples; otherwise it reads up to
    there.
    """

    def __init__(
        self,
        stream: Any,
        train: TrainSpec,
        options: dict[str, Any],
        grouping: Grouping,
        *,
        drop_last: bool,
        batched: bool,
    ) -> None:
        """A `batched` stream gives whole batches, whose rows are the samples."""
        if (train.epochs or 1) > 1:
            raise InputError("a stream has no epochs; call job.batches once for each pass over it")
        super().__init__(
            accumulated(train, grouping), ENDLESS if train.steps is None else train.steps, ENDLESS
        )
        self._stream, self._drop_last, self._sources = stream, drop_last, shared_generators(on_gpu=True)
        self.grouping, self._is_batched, self._size = grouping, batched, train.batch
        self._parts: list[range] = []
        self._options = {key: own for key, own in options.items() if key not in ("collate_fn", "pin_memory")}
        self._has_state = has_state(stream) and not options.get("num_workers")
        self._batches: Iterator[list[Any]] | None = None
        self._number, self.present = -1, list[Any]()
        """The number of the batch that has been read last, and its samples."""
        self._state_before: Any = None

    def count(self, batch: int) -> int:
        number = self._number_of(batch)
        if number >= self.length:
            return 0
        if number < self._number:
            if isinstance(self._stream, Iterator):
                raise InputError(
                    "the job has gone back, and an iterator cannot be read again; make it an IterableDataset"
                )
            self._batches, self._number = None, -1
        while self._number < number and (self.present or self._number < 0):
            self._read(self._stream)
        return len(self.present) if self._number == number else 0

    def parts(self, batch: int) -> list[range]:
        return self._parts if self.count(batch) else []

    def checksum(self, batch: int) -> list[Any]:
        return [
            *sample_sums(self.present[:1])[:4],
            *sample_sums(self.present[-1:])[:4],
            (len(self.present), 0),
        ]

    @property
    def consumed(self) -> int:
        return self._number + 1

    def pass_over(self, consumed: int) -> None:
        """The next loop's order may depend on this one, unless loader processes have read from copies."""
        if consumed and not (self._has_state or self._options.get("num_workers")):
            self.count(self.first + consumed - 1 - self.grouping.skip)

    def position(self, batch: int, tensors: dict[str, Tensor]) -> Any:
        is_open = self._number == self._number_of(batch) and bool(self.present)
        state = self._state_before if is_open else self._stream.state_dict() if self._has_state else None
        try:
            state = to_plain(state, "pscluster.stream", tensors)
        except InputError:
            state = None
        return {
            "state": state,
            "checksum": self.checksum(batch) if is_open else None,
            "skip": self.grouping.skip,
        }

    def seek(self, batch: int | None, position: Any, tensors: dict[str, Tensor]) -> None:
        # A stream of Hugging Face's begins at a loaded state in every later pass too, so a copy gets it.
        is_reused = type(self._stream).__module__.startswith("datasets.")
        if batch is None:
            if position and position["state"] is not None and self._has_state and not is_reused:
                self._stream.load_state_dict(from_plain(position["state"], tensors))
            return
        self.grouping.skip = position.get("skip", 0) if position else 0
        number = self._number_of(batch)
        if position is None or position["checksum"] is None or 0 <= self._number <= number:
            return
        if position["state"] is not None and self._has_state and number:
            stream = copy.copy(self._stream) if is_reused else self._stream
            start = copy.deepcopy(stream.state_dict())
            stream.load_state_dict(from_plain(position["state"], tensors))
            self._batches, self._number = None, number - 1
            self._read(stream)
            if are_close(self.checksum(batch), position["checksum"]):
                return
            stream.load_state_dict(start)  # That state leaves something out, such as a shuffle's buffer.
            self._batches, self._number = None, -1
        if not (self.count(batch) and are_close(self.checksum(batch), position["checksum"])):
            raise InputError(
                f"batch {number} of the stream is not the one that the job has had. It must give the same "
                "samples in the same order each time: seed its generators, and sort its lists of files"
            )

    def close(self) -> None:
        self._batches = None

    def _number_of(self, batch: int) -> int:
        return batch - self.first + self.grouping.skip

    def _read(self, stream: Any) -> None:
        self._number += 1
        with set_aside(self._sources, derive(derive(self.train.seed, 4), self.first + self._number)):
            self._batches = self._batches or self._open(stream)
            self._state_before = copy.deepcopy(stream.state_dict()) if self._has_state else None
            size, most = self.grouping.accumulate, self.grouping.most_batches or ENDLESS
            batches = list(itertools.islice(self._batches, max(0, min(size, most - self._number * size))))
        batches = [own for own in batches if len(own) >= self._size or not self._drop_last]
        self.present, self._parts = [sample for own in batches for sample in own], spans(map(len, batches))

    def _open(self, stream: Any) -> Iterator[list[Any]]:
        size = self._size
        if self._is_batched:
            return filter(None, map(_samples_of, stream))
        if self._options.get("num_workers"):  # The order is then the one that those processes give.
            return iter(DataLoader(stream, size, collate_fn=list, drop_last=self._drop_last, **self._options))
        samples = iter(stream)
        return iter(lambda: list(itertools.islice(samples, size)), [])


class StreamReader(PassReader):
    def __init__(
        self,
        participant: Participant,
        loop: StreamLoop,
        micro_batch: int | None,
        stride: int,
        options: dict[str, Any],
    ) -> None:
        super().__init__(participant, micro_batch, stride)
        self._loop, self._collate = loop, options.get("collate_fn") or default_collate
        self._has_row_per_sample = False if options.get("collate_fn") else None
        self._pins = bool(options.get("pin_memory")) and torch.cuda.is_available()
        self._sources = shared_generators()

    def read(self, turn: Turn, pieces: Sequence[Piece]) -> Iterator[Pass]:
        for piece in pieces:
            self._loop.count(piece.batch)
            for part, is_last in self._due(turn, [piece]):
                samples, batch = self._samples_of(part), self.read_again(part)
                batch = torch.utils.data._utils.pin_memory.pin_memory(batch) if self._pins else batch
                yield self._pass(part, is_last, batch, usable(samples, len(samples)))

    def read_again(self, piece: Piece) -> Any:
        with set_aside(self._sources, derive(derive(self._loop.train.seed, 2), self._position(piece))):
            return self._collate(self._samples_of(piece))

    def _samples_of(self, piece: Piece) -> list[Any]:
        return self._loop.present[piece.positions.start : piece.positions.stop]
