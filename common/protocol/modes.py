"""The modes in which workers and servers can cooperate, by the name that a view's `sync.mode` gives.

Code never compares a mode's name. It looks the mode up and asks what it needs to know, as in
`MODES[view.sync.mode].has_periods`, so that a new mode is described in this one place. A job's own `sync`
section has the mode in which it begins as `kind`.
"""

from dataclasses import dataclass

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.tensors import Sync

FEWEST_ROUNDS = 40
"""In trials, a language model with 20 overlapped rounds in all ended no better than on one machine alone."""
FRAGMENTS = 4
"""Overlapped steps send the model in so many runs of chunks. Each should have a chunk on every server."""


@dataclass(frozen=True)
class Mode:
    """What the rest of the system has to know about one mode."""

    name: str
    unit: str
    """What one push stands for, as messages to the user call it."""
    keys: tuple[str, ...] = ()
    """The keys of a job's `sync` section that only this mode reads."""
    has_periods: bool = False
    """Each worker trains a copy of the model with its own optimiser, and pushes its change once a period."""
    hands_out_batches: bool = False
    """Groups of workers go at their own pace. The servers' reply tells a group which batch comes next."""
    overlaps: bool = False
    """Each worker trains a copy of the model, and rounds of exchange run behind its steps."""
    default_period: int = 1

    @property
    def shares_steps(self) -> bool:
        """Whether every worker runs through every step, on its share of the batch."""
        return not (self.has_periods or self.hands_out_batches)

    @property
    def steps_locally(self) -> bool:
        """Whether each worker runs the job's optimiser on a copy of its own."""
        return self.has_periods or self.overlaps

    @property
    def is_lockstep(self) -> bool:
        """Whether all workers take every step together, which gives the result of a single process."""
        return self.shares_steps and not self.overlaps


_OF_PERIODS = ("period", "overlap", "outer", "outer_lr", "outer_momentum", "nesterov")

MODES = {
    mode.name: mode
    for mode in (
        Mode("sync", "step"),
        Mode("async", "batch", ("staleness", "group_size", "scale_rate"), hands_out_batches=True),
        Mode("local", "period", (*_OF_PERIODS, "reset_momentum"), has_periods=True, default_period=16),
        Mode("overlap", "step", (*_OF_PERIODS, "staleness"), overlaps=True, default_period=16),
    )
}


def shares_weights(sync: Sync) -> bool:
    """Returns whether workers compute on the very weights that the servers hold, and so can map them."""
    mode = MODES[sync.mode]
    return not (CODECS[sync.codec].packs or mode.hands_out_batches or mode.overlaps)


def check_names(sync: Sync) -> None:
    """Raises ValueError for a mode or codec that is not registered, so that its message is refused."""
    if sync.mode not in MODES or sync.codec not in CODECS:
        raise ValueError(f"unknown mode or codec: {sync.mode}, {sync.codec}")
