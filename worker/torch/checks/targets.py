"""Counts the targets of a batch of which this worker has only a part.

Under gradient accumulation, each batch's loss is the mean over its own targets. A part's gradient therefore
counts by its share of them, and this worker never computes the loss of the other parts.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pscluster.common.errors import InputError
from pscluster.worker.torch.checks.loss import LossKind

USUALLY_IGNORED = -100
PLAIN_SAMPLES = 1024
"""After batches with so many samples have had a target for each, it is taken to stay so."""


def _tensors(batch: Any, path: str = "") -> dict[str, Tensor]:
    if isinstance(batch, Tensor):
        return {path: batch} if batch.dim() else {}
    parts = batch.items() if isinstance(batch, Mapping) else ()
    found: dict[str, Tensor] = {}
    for key, part in enumerate(batch) if isinstance(batch, list | tuple) else parts:
        found |= _tensors(part, f"{path}/{key}")
    return found


def _counts(batch: Any, kind: LossKind) -> dict[str, float]:
    """Returns what each usual way of counting gives. A language model leaves out each row's first token."""
    counts: dict[str, float] = {}
    weights = None if kind.class_weights is None else kind.class_weights.cpu()
    for path, whole in _tensors(batch).items():
        for name, own in ((path, whole), (f"{path} shifted", whole[..., 1:]))[: whole.dim()]:
            own = own.cpu()
            if ((own == 0) | (own == 1)).all():
                counts[f"{name} as a mask"] = float(own.sum())
            targets = own[(own != USUALLY_IGNORED) & (own != kind.ignored)]
            if weights is None:
                counts[name] = targets.numel()
            elif not own.is_floating_point() and ((targets >= 0) & (targets < len(weights))).all():
                counts[name] = float(weights[targets.long()].sum())
    return counts


class TargetCounter:
    """Learns how the loss counts its targets, from the ways that have given its count in every pass."""

    def __init__(self) -> None:
        self._ways: set[str] | None = None
        self._plain = 0.0

    def share(self, count: float, kind: LossKind, samples: int, read: Callable[[bool], Any]) -> float | None:
        """Returns the part's share of the whole batch's targets, or None if that is its share of the samples.

        `count` is what the part's loss was divided by. `read` gives the whole batch, or else the part.
        """
        seems_plain = count == samples and self._ways is None  # The batch's other parts may not be.
        if seems_plain and self._plain >= PLAIN_SAMPLES:
            return None
        batch = read(True)
        own, whole = _counts(read(False), kind), _counts(batch, kind)
        ways = {way for way in own.keys() & whole.keys() if math.isclose(own[way], count, rel_tol=1e-4)}
        if seems_plain:  # Labels that happen to be all ones are no mask.
            total = min((whole[way] for way in ways if not way.endswith("as a mask")), default=0)
            if total and all(len(tensor) != total for tensor in _tensors(batch).values()):
                self._plain = -math.inf
            self._plain += total or PLAIN_SAMPLES
            return count / total if total else None
        self._ways = ways = (ways & self._ways or ways) if self._ways else ways
        if not ways:
            raise InputError(
                "the gradient is accumulated, and nothing in a batch shows how many targets its loss is the "
                "mean over, so a batch cannot be split among workers. Set the job's train.pieces to the "
                "number of accumulated batches, which gives each to one worker whole"
            )
        # A part may happen to have no padding, so the way that leaves out the most is the likeliest.
        total = min(whole[way] for way in ways)
        return count / total if total else None
