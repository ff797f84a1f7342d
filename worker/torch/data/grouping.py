"""How a framework's adapter wants a DataLoader's batches made into steps."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pscluster.common.spec.job import TrainSpec
from pscluster.worker.torch.data.plain_draws import PlainDraws


@dataclass
class Grouping:
    """A step has `accumulate` of the loader's batches, and the last step of an epoch may have fewer.

    Its gradient is the sum of those batches' gradients, times `scale`. That is what one process gets from as
    many calls of `backward`. But if the passes are given a weight, it is their weighted mean times `scale`.
    """

    accumulate: int = 1
    scale: float = 1.0
    most_batches: int | None = None
    """An epoch ends after so many of the loader's batches."""
    skip: int = 0
    """So many steps at the start are left out. A worker that joins takes the job's number."""
    on_epoch: Callable[[int], object] = lambda _: None
    """It is called with the number of each pass over the loader, before that pass's order is drawn."""
    draws: PlainDraws | None = None
    """If it is given, the first pass's order is drawn from this."""
    has_pass_per_batch: bool = False
    """Every worker has exactly one pass for each of the loader's batches, as a script's own loop expects."""
    has_carry: Callable[[], bool] = lambda: False
    """It says whether the coming update will also take gradients that earlier steps have held back."""
    steps_to_go: Callable[[float], float] = lambda _: math.inf
    """It takes the steps that are left of this loop, and returns how many the framework still plans."""


def accumulated(train: TrainSpec, grouping: Grouping) -> TrainSpec:
    """Returns the settings with the size of a whole step as their `batch`."""
    return train.model_copy(update={"batch": train.batch * grouping.accumulate})


def spans(sizes: Iterable[int]) -> list[range]:
    """Returns the positions that batches of these sizes have when they are laid end to end."""
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
