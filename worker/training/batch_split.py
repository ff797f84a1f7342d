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

    def passes(self, size: int | None) -> list["Piece"]:
        size = size or len(self.positions)
        return [
            Piece(self.batch, self.positions[at : at + size]) for at in range(0, len(self.positions), size)
        ]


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

    def of(self, turn: Turn) -> list[Piece]:
        """Returns this worker's pieces in the turn, none of them empty. Only local mode has several."""
        return self._pieces(turn.view, turn.batch)

    def after(self, turn: Turn) -> Iterator[Piece]:
        """Yields the pieces that are known to follow the turn, unless the view changes."""
        if MODES[turn.view.sync.mode].hands_out_batches:
            yield from self._pieces(turn.view, turn.upcoming) if turn.upcoming is not None else ()
            return
        step = turn.step
        while (step := self._model.after(step)) < self._model.steps:
            yield from self._pieces(turn.view, step)

    def _pieces(self, view: View, first: int) -> list[Piece]:
        group = self._group(view)
        if not MODES[view.sync.mode].has_periods:
            pieces = [Piece(first, _part(group, self._id, self._count(view, first)))]
        else:
            pieces = sorted(self._of_period(view, group, first), key=lambda piece: piece.batch)
        return [piece for piece in pieces if piece.positions]

    def _of_period(self, view: View, group: list[Seat], first: int) -> Iterator[Piece]:
        """Each batch is cut equally, and shares decide how many of those parts a worker takes."""
        equal, steps = [replace(seat, share=1) for seat in group], self._model.after(first) - first
        shares = [seat.share for seat in group]
        for number in _part(equal if max(shares) - min(shares) <= 1 else group, self._id, steps * len(group)):
            owner, step = group[number // steps].member.id, first + number % steps
            yield Piece(step, _part(equal, owner, self._count(view, step)))
