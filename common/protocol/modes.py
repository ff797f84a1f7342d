"""The modes in which workers and servers can cooperate, by the name that `sync.mode` gives.

Code never compares a mode's name. It looks the mode up and asks what it needs to know, as in
`MODES[view.sync.mode].has_periods`, so that a new mode is described in this one place.
"""

from dataclasses import dataclass

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.tensors import Sync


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
    default_period: int = 1

    @property
    def is_lockstep(self) -> bool:
        """Whether all workers take every step together, which gives the result of a single process."""
        return not (self.has_periods or self.hands_out_batches)


MODES = {
    mode.name: mode
    for mode in (
        Mode("sync", "step"),
        Mode("async", "batch", ("staleness", "group_size", "scale_rate"), hands_out_batches=True),
        Mode(
            "local",
            "period",
            ("period", "outer", "outer_lr", "outer_momentum", "nesterov", "reset_momentum"),
            has_periods=True,
            default_period=16,
        ),
    )
}


def shares_weights(sync: Sync) -> bool:
    """Returns whether workers compute on the very weights that the servers hold, and so can map them."""
    return not CODECS[sync.codec].packs and not MODES[sync.mode].hands_out_batches


def check_names(sync: Sync) -> None:
    """Raises ValueError for a mode or codec that is not registered, so that its message is refused."""
    if sync.mode not in MODES or sync.codec not in CODECS:
        raise ValueError(f"unknown mode or codec: {sync.mode}, {sync.codec}")
