"""The settings from the most exact to the least, and the pure function that picks one and says why."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.tensors import Sync
from pscluster.common.protocol.modes import FEWEST_ROUNDS, MODES
from pscluster.psserver.coordinator.auto.costs import Costs, Link, duration

COMPUTING = 0.9
"""The part of their time for which workers should compute."""
NEGLIGIBLE_SECONDS = 0.005
"""An exchange that is this short never counts against the link, since any LAN's would take as long."""
WORTHWHILE = 0.05
"""The least part of a step that a less exact setting must save."""
SHORTEST_PERIOD = 4
"""In trials on a language model, shorter periods learnt no better."""
FAST_RATE, BEARABLE_SECONDS, GUESSED_STEP = 100e6, 1.0, 0.1
"""Before a step has been timed, a job is exact on a link of this many bytes a second. On a slower one it
takes the first setting whose exchange is bearable, or else the period that would suit the guessed step."""


class Rung(NamedTuple):
    mode: str
    codec: str
    longest: int = 1
    """The longest period for which this is better than the next rung."""


LADDER = (
    Rung("sync", "none"),
    Rung("sync", "bf16"),
    Rung("sync", "int8"),  # Fewer bits are unsound on a gradient that Adam has yet to scale.
    Rung("overlap", "int8", 4),
    Rung("overlap", "int4", 16),
    Rung("overlap", "onebit", 256),
)


class Situation(NamedTuple):
    """All that a choice depends on."""

    costs: Costs
    link: Link
    compute: float | None
    """The seconds for which the slowest worker computes in a step, or None before the first steps."""
    steps: int
    """The length of the whole job."""
    ladder: tuple[Rung, ...] = LADDER
    """The rungs that this job can take."""


class Choice(NamedTuple):
    sync: Sync
    reason: str
    computing: float | None = None
    """The part of the time for which workers are then expected to compute."""


EXACT = Sync(auto=True)


def in_words(sync: Sync) -> str:
    """Names a setting for people, as in "local, overlapped, period 8, int4"."""
    mode, codec = MODES[sync.mode], [sync.codec] if CODECS[sync.codec].packs else []
    if mode.overlaps:
        return ", ".join(["local, overlapped", f"period {sync.stride}", *codec])
    if mode.has_periods:
        return ", ".join([mode.name, f"period {sync.period}", *codec])
    return ", ".join([mode.name, *(codec or (["exact"] if mode.is_lockstep else []))])


def rung_of(sync: Sync) -> int:
    """Returns a setting's place on the ladder. One that is not on it counts as the least exact."""
    places = (place for place, rung in enumerate(LADDER) if rung[:2] == (sync.mode, sync.codec))
    return next(places, len(LADDER))


def choose(situation: Situation) -> Choice:
    """Returns the most exact setting that keeps the workers computing; or else the one that comes nearest."""
    costs, link, compute, steps, ladder = situation
    exact = costs.exchange("none", link)
    measured = f"at {link}, an exact exchange takes {duration(exact)}"
    if compute is None:
        return Choice(_first(situation), f"{measured}, and no step has been timed yet")
    measured += f" and a step computes for {duration(compute)}"
    allowed = max(compute * (1 / COMPUTING - 1), costs.on_cores("none"), NEGLIGIBLE_SECONDS)
    best = None
    for rung in ladder:
        seconds, sync = costs.exchange(rung.codec, link), Sync(rung.mode, rung.codec, auto=True)
        if not MODES[rung.mode].overlaps:
            step, holds = compute + seconds, seconds <= allowed
        elif (longest := min(rung.longest, steps // FEWEST_ROUNDS)) >= SHORTEST_PERIOD:
            needed = max(SHORTEST_PERIOD, math.ceil(seconds / compute))
            sync = Sync(rung.mode, rung.codec, stride=min(needed, longest), auto=True)
            if sync.stride == steps // FEWEST_ROUNDS:  # Workers must wait, or rounds would get longer still.
                sync = replace(sync, staleness=sync.stride // 4)
            step, holds = max(compute, seconds / sync.stride), needed <= longest
        else:
            continue
        if holds:
            return Choice(sync, measured + _outlook(sync, seconds, compute / step), compute / step)
        if best is None or step < (1 - WORTHWHILE) * best[0]:
            best = step, sync, seconds
    assert best is not None, "every ladder has a rung that a job of any length can take"
    step, sync, seconds = best
    reason = (
        f"{measured}{_outlook(sync, seconds, compute / step)}, and no setting open to this job does better"
    )
    return Choice(sync, reason, compute / step)


def _outlook(sync: Sync, seconds: float, computing: float) -> str:
    packed = f"; with {sync.codec} it takes {duration(seconds)}" if CODECS[sync.codec].packs else ""
    behind = f", behind {sync.stride} steps" if MODES[sync.mode].overlaps else ""
    return f"{packed}{behind}, so workers should compute for {computing:.0%} of the time"


def _first(situation: Situation) -> Sync:
    """Errs towards sync mode, since entering overlap costs little and leaving it costs much."""
    costs, link = situation.costs, situation.link
    if link.rate >= FAST_RATE:
        return EXACT
    for rung in situation.ladder:
        if not MODES[rung.mode].overlaps and costs.exchange(rung.codec, link) <= BEARABLE_SECONDS:
            return Sync(rung.mode, rung.codec, auto=True)
    return choose(situation._replace(compute=GUESSED_STEP)).sync
