"""Which samples fall to one worker in a turn. That depends only on the turn and its view."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pscluster.common.model.tensors import Model
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Seat, View, cut
from pscluster.worker.runtime.session import Turn


class Piece(NamedTuple):
    """Some of one batch's samples, whose mean gradient is one push or, in local mode, one step."""

    batch: int
    """The batch's number: the step at which one process would have used it."""
    positions: range
    counts: bool = True
    """A worker with state must run the loop's body in every step. If it has no samples, it gets some that
    another worker has too, and its gradient counts for nothing."""

    def passes(self, size: int | None) -> list["Piece"]:
        size = size or len(self.positions)
        starts = range(0, len(self.positions), size)
        return [self._replace(positions=self.positions[at : at + size]) for at in starts]


def _part(group: Sequence[Seat], member_id: str, count: int) -> range:
    """Returns a member's part as `cut` does, but rounded so that the chief's part is never empty."""
    from_the_end = cut(group[::-1], member_id, count)
    return range(count - from_the_end.stop, count - from_the_end.start)


class BatchSplit:
    """Works out this worker's pieces of each turn, for the step loop and for loaders that read ahead.

    `group` gives the workers that share a batch with this one, and `count` the number of a batch's samples.
    """

    def __init__(
        self,
        model: Model,
        member_id: str,
        group: Callable[[View], list[Seat]],
        count: Callable[[View, int], int],
    ) -> None:
        self._model, self._id, self._group, self._count = model, member_id, group, count
        self.extra_steps = 0
        """How many of the steps so far had no batch of their own, since optimisers took turns on one."""
        self.parts: Callable[[int], list[range]] | None = None
        """Where a step accumulates several of a loader's batches, this gives their positions in it."""
        self.has_pass_per_part = False
        """Whether a worker has exactly one pass for each of those batches, and not a run of the samples."""

    def of(self, turn: Turn) -> list[Piece]:
        """Returns this worker's pieces in the turn, none of them empty. Only local mode has several."""
        return self._pieces(turn.view, turn.batch - self.extra_steps)

    def passes(self, view: View, piece: Piece, micro_batch: int | None) -> list[Piece]:
        """Returns the passes in which this worker computes on a piece. None spans two accumulated batches."""
        spans, own = self.parts(piece.batch) if self.parts else None, piece.positions
        if spans and self.has_pass_per_part:
            return [self._pass_in(span, view, piece) for span in spans]
        if self._model.pieces:
            spans, micro_batch = spans or self._fixed_pieces(view, piece.batch), None
        cuts = [range(max(span.start, own.start), min(span.stop, own.stop)) for span in spans or [own]]
        passes = [each for cut in cuts if cut for each in piece._replace(positions=cut).passes(micro_batch)]
        return passes if piece.counts else passes[:1]

    def after(self, turn: Turn) -> Iterator[Piece]:
        """Yields the pieces that are known to follow the turn, unless the view changes."""
        if MODES[turn.view.sync.mode].hands_out_batches:
            yield from self._pieces(turn.view, turn.upcoming) if turn.upcoming is not None else ()
            return
        batch = turn.step - self.extra_steps
        while (batch := self._model.after(batch)) < self._model.step_limit and self._count(turn.view, batch):
            yield from self._pieces(turn.view, batch)

    def _pass_in(self, span: range, view: View, piece: Piece) -> Piece:
        """Returns this worker's share of one of the accumulated batches, or else a stand-in for it."""
        share = _part(self._group(view), self._id, len(span))
        own = span[share.start : share.stop]
        if self._model.pieces:
            own = span if piece.counts and span.start in piece.positions else range(0)
        return Piece(piece.batch, own or span[:2], counts=bool(own))

    def _fixed_pieces(self, view: View, batch: int) -> list[range]:
        """With accumulation, a piece is made of whole batches."""
        count = self._count(view, batch)
        ends = [0, *(span.stop for span in self.parts(batch))] if self.parts else range(count + 1)
        units, pieces = len(ends) - 1, min(self._model.pieces, len(ends) - 1)
        return [range(ends[units * at // pieces], ends[units * (at + 1) // pieces]) for at in range(pieces)]

    def _pieces(self, view: View, first: int) -> list[Piece]:
        group = self._group(view)
        if MODES[view.sync.mode].has_periods:
            pieces = sorted(self._of_period(view, group, first), key=lambda piece: piece.batch)
            return [piece for piece in pieces if piece.positions]
        count = self._count(view, first)
        if self._model.pieces:
            fixed = self._fixed_pieces(view, first)
            own = [fixed[number] for number in _part(group, self._id, len(fixed))]
            positions, stand_in = range(own[0].start, own[-1].stop) if own else range(0), fixed[0]
        else:  # Batch norm needs two samples.
            positions, stand_in = _part(group, self._id, count), range(min(count, 2))
        if positions:
            return [Piece(first, positions)]
        return [Piece(first, stand_in, counts=False)] if self._model.worker_state else []

    def _of_period(self, view: View, group: list[Seat], first: int) -> Iterator[Piece]:
        """Each batch is cut equally, and shares decide how many of those parts a worker takes."""
        equal, steps = [replace(seat, share=1) for seat in group], self._model.after(first) - first
        shares = [seat.share for seat in group]
        for number in _part(equal if max(shares) - min(shares) <= 1 else group, self._id, steps * len(group)):
            owner, step = group[number // steps].member.id, first + number % steps
            yield Piece(step, _part(equal, owner, self._count(view, step)))
