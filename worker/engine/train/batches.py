"""The layer engine's samples for each turn, in passes that fit its memory."""

import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pscluster.common.model.tensors import Model
from pscluster.common.protocol.messages import Use
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Seat, View
from pscluster.common.spec.job import TrainSpec
from pscluster.worker.data.dataset import Dataset
from pscluster.worker.data.samples.form import TRAIN
from pscluster.worker.engine.base.seeds import derive_key
from pscluster.worker.engine.execute.feed import Samples
from pscluster.worker.engine.execute.net import Net, Position
from pscluster.worker.engine.train.loader import DeviceLoader
from pscluster.worker.runtime.interface import BaseSession
from pscluster.worker.runtime.session import Turn
from pscluster.worker.training.batch_split import BatchSplit, Piece
from pscluster.worker.training.sample_order import BatchOrder

NOTABLE_SECONDS = 2e-4
"""After a shorter wait for samples, the GPU is not asked whether it has stood idle."""


class PassInput(NamedTuple):
    """One pass's samples."""

    piece: Piece
    samples: Samples
    position: Position
    first: bool
    last: bool
    """Whether it is its piece's first pass, and whether the last."""


class Batches:
    """With local data, a host's workers cut a batch of their own, whose size is the sum of their shares."""

    def __init__(self, session: BaseSession, net: Net, data: Dataset, train: TrainSpec, model: Model) -> None:
        me, self._clock, self._device = session.me, session.clock, net.device
        self._me, self._data, self._train, self._local = me, data, train, model.samples is None
        self._own_batches = MODES[model.sync.mode].has_periods
        self._order = functools.lru_cache(2)(
            lambda size: BatchOrder(len(data), size, train.seed, train.shuffle, wrap=train.wrap)
        )
        draw = self._draw if data.varies else None
        self._loader = DeviceLoader[tuple[Piece, int]](net, TRAIN, data, lambda k: self._numbers(*k), draw)
        nodes = net.graph.phases[TRAIN].nodes
        self._counting = [node for node in nodes if getattr(node.layer, "counts_vary", False)]
        self.split = BatchSplit(model, me.id, self.group, self._count)

    def sharing_data(self, seats: Sequence[Seat]) -> list[Seat]:
        """Returns the seats of the workers that read the same files as this one."""
        return [seat for seat in seats if not self._local or seat.member.host == self._me.host]

    def group(self, view: View) -> list[Seat]:
        return self.sharing_data(view.group(self._me.id))

    def weight(self, view: View, piece: Piece) -> float:
        """Returns the weight that this piece's mean gradient gets in the step's sum."""
        return len(piece.positions) * (len(self._data) / self._count(view, piece.batch) if self._local else 1)

    def parts(self, turn: Turn, pieces: Sequence[Piece]) -> Iterator[PassInput]:
        """Each pass of each of the turn's `pieces`. One must have ended before the next is asked for."""
        size, micro = self._batch_size(turn.view), self._train.micro_batch
        due = [(piece, part) for piece in pieces for part in piece.passes(micro)]
        # Of a short batch a worker may get a sample more than of a full one, and of a period an equal part.
        seats = self.group(turn.view)
        share = -(-size // len(seats)) if self._own_batches else turn.view.seat(self._me.id).share  # type: ignore[union-attr]
        most = min(micro or size, share + (len(seats) > 1))
        for index, (piece, part) in enumerate(due):
            later = (part for piece in self.split.after(turn) for part in piece.passes(micro))
            upcoming = itertools.chain((part for _, part in due[index + 1 :]), later)
            keys = ((part, size) for part in upcoming if len(part.positions) <= most)
            samples = self._load((part, size), max(most, len(part.positions)), keys)
            own, whole = part.positions, piece.positions
            position = Position(piece.batch, own.start, 1 / len(whole), self._counted(turn.view, piece))
            yield PassInput(piece, samples, position, own.start == whole.start, own.stop == whole.stop)

    def any_samples(self, n: int) -> Samples:
        """Returns `n` samples for a trial pass."""
        n = min(n, len(self._data))
        return self._loader.get((Piece(0, range(n)), n), n)

    def _load(self, key: tuple[Piece, int], size: int, upcoming: Iterable[tuple[Piece, int]]) -> Samples:
        """A wait that ends while the GPU is still at work on earlier passes has cost nothing."""
        use, began = self._clock.turn_to(Use.LOADING), time.perf_counter()
        samples = self._loader.get(key, size, upcoming)
        waited = time.perf_counter() - began
        self._clock.turn_to(use)
        if waited > NOTABLE_SECONDS and (queued := self._device.mark()) and not queued.done:
            self._clock.was_computing(Use.LOADING, waited)
        return samples

    def _batch_size(self, view: View) -> int:
        return sum(seat.share for seat in self.group(view))

    def _count(self, view: View, batch: int) -> int:
        return int(self._order(self._batch_size(view)).count(batch))

    def _numbers(self, piece: Piece, size: int) -> NDArray[np.int64]:
        numbers: NDArray[np.int64] = self._order(size).indices(piece.batch)
        return numbers[piece.positions.start : piece.positions.stop]

    def _draw(self, key: tuple[Piece, int]) -> int:
        return derive_key(self._train.seed, "crop", key[0].batch)

    def _counted(self, view: View, piece: Piece) -> dict[str, float]:
        """Every worker reads the whole batch's labels, so that none has to ask the others."""
        shares = {}
        for node in self._counting:
            whole = piece if self._own_batches else Piece(piece.batch, range(self._count(view, piece.batch)))
            numbers, form = self._numbers(whole, self._batch_size(view)), self._data.forms[node.inputs[-1]]
            labels: NDArray[np.generic] = np.empty((len(numbers), *form.stored), form.dtype)
            self._data.read(numbers, {node.inputs[-1]: labels})
            shares[node.layer.name] = float(np.mean(form.apply(labels) != node.layer.ignore))  # type: ignore[attr-defined]
        return shares
