"""How much one pass counts in its step: by its samples, by its targets, or as the script says."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from pscluster.common.errors import InputError
from pscluster.worker.torch.checks.backward import BackwardWatch
from pscluster.worker.torch.checks.targets import TargetCounter
from pscluster.worker.torch.data.grouping import Grouping
from pscluster.worker.torch.state.training import Training
from pscluster.worker.torch.update.push import LEAST_WEIGHT
from pscluster.worker.training.batch_split import Piece


class PassPlace(NamedTuple):
    """Says where the open pass lies in its step."""

    piece: Piece
    parts: list[range]
    """The positions of each of the loader's batches that the step accumulates."""
    part: int
    """Which of those the pass is in."""
    is_first: bool
    is_last: bool
    """These two are about this worker's passes."""

    @property
    def batch(self) -> range:
        return self.parts[self.part]


class Weighing:
    """Owns the open pass's weight, and sets the gradient's gain to suit it. The learner calls it."""

    # `open` sets these.
    _place: PassPlace
    _samples: int
    _grouping: Grouping

    def __init__(self, training: Training, watch: BackwardWatch, read_again: Callable[[Piece], Any]) -> None:
        self._training, self._watch, self._read_again = training, watch, read_again
        self.weight = 0.0
        self._is_given = self._has_sums = False
        self._share: float | None = None
        self._likely_share = 0.0
        self._targets = TargetCounter()

    def open(self, place: PassPlace, samples: int, grouping: Grouping) -> None:
        self._place, self._samples, self._grouping = place, samples, grouping
        self.weight, self._is_given = float(samples * place.piece.counts), False
        self._share, self._likely_share = None, 0.0
        self._set_gain()

    def give(self, weight: float) -> None:
        self.weight, self._is_given = weight * self._place.piece.counts, True
        self._set_gain()

    def rescale(self, factor: float) -> None:
        self._grouping.scale = factor
        self._set_gain()

    def _set_gain(self) -> None:
        """The step's mean is of its accumulated batches, unless the script's weights span them all."""
        batches = 1 if self._is_given else len(self._place.parts)
        self._training.gradients.gain = batches * self._grouping.scale

    @property
    def _accumulates(self) -> bool:
        return len(self._place.parts) > 1

    @property
    def loss_factor(self) -> float:
        """The step's loss is the weighted mean of each pass's loss times this. It is known after backward."""
        parts = len(self._place.batch) / len(self._place.piece.positions) if self._watch.is_sum else 1
        return parts * self._training.gradients.gain

    def foresee_share(self) -> None:
        """Finding the share may read the batch again, which must not happen within backward."""
        self._watch.before_backward = None
        if not self._is_given:
            with contextlib.suppress(InputError):  # The script may yet give `job.step` a weight.
                self._likely_share = self.share_of_loss()

    def likely_weight(self) -> float:
        if self._is_given:
            return self.weight
        return self._likely_share if self._accumulates else self.count_of_loss()

    def count_of_loss(self) -> float:
        """Without a word from the script, the loss is the mean over its targets, or else over the samples."""
        piece = self._place.piece
        count = len(piece.positions) if self._watch.is_sum else self._watch.count()
        return float(self._samples if count is None else count) * piece.counts

    def share_of_loss(self) -> float:
        """Returns how much the pass's loss counts in that of its batch. It is known after backward."""
        piece, batch, watch = self._place.piece, self._place.batch, self._watch
        if piece.positions == batch or not piece.counts:
            return float(piece.counts)
        by_samples = len(piece.positions) / len(batch)
        if watch.is_sum or watch.count() is None:
            return by_samples
        if self._share is None:
            pieces = piece, piece._replace(positions=batch)
            share = self._targets.share(
                self.count_of_loss(), watch.kind, self._samples, lambda whole: self._read_again(pieces[whole])
            )
            self._share = by_samples if share is None else share
        return self._share

    def settle(self, given: float | None) -> float:
        """Returns the pass's weight. If it had nothing to learn from, this also corrects its gradient."""
        piece, watch, gradients = self._place.piece, self._watch, self._training.gradients
        self._has_sums = self._has_sums or watch.is_sum
        if watch.is_sum and (given or self._is_given):
            raise InputError(
                "the loss is a sum, so it needs no weight; remove weight=, or divide the loss by it"
            )
        if given is not None or self._is_given:
            weight, self._is_given = self.weight if given is None else given * piece.counts, True
            self._set_gain()
        else:
            weight = self.share_of_loss() if self._accumulates else self.count_of_loss()
            if weight and self._accumulates and watch.count() == 0:  # The batch adds zeros.
                watch.forget_pass()
                gradients.zero()
        if weight:
            self._check_backward()
        elif self._has_sums and not watch.is_sum:  # It adds nothing to the sum, but is a part of the batch.
            gradients.clear()
            return len(piece.positions) * piece.counts / (len(self._place.batch) if self._accumulates else 1)
        elif piece.counts and not self._is_given and watch.count() == 0:
            watch.forget_pass()  # All targets are ignored. One process would step all the same, on zeros.
            gradients.zero()
            return LEAST_WEIGHT
        return weight

    def _check_backward(self) -> None:
        if all(param.grad is None for param in reversed(self._training.layout.params)):
            raise InputError(
                "no parameter has a gradient; call loss.backward() before job.step(), with no zero_grad() "
                "between them. To leave a batch out, call job.step(weight=0)"
            )
        self._training.state.check_scaled()
