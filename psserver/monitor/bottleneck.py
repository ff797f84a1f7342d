"""One sentence on what limits the job, from how its members have spent the last few seconds.

A step lasts as long as its slowest worker computes, plus what that worker then waits. The others wait
for it as well, so only its wait says anything about the servers or the network.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pscluster.common.codec.registry import CODECS
from pscluster.common.model.tensors import Sync
from pscluster.common.protocol.modes import MODES

Row = dict[str, Any]

STRAGGLER = 1.5
"""A worker that takes this many times as long as the fastest is named as the cause."""
CROWDED = 0.25
"""The part of a step that a worker may spend waiting for a core before that is the cause."""
BUSY, EXPLAINED = 0.5, 0.7
"""A server is the cause at this load, if its work also accounts for this part of the wait."""
TESTING = 0.5
GAIN = 1.1
"""`auto` is advised only if it is expected to be so many times as fast."""
_PAST = {" takes ": " took ", " waits ": " waited ", " computes ": " computed ", " is ": " was "}
_VERBS = "|".join(_PAST)


class Terms(NamedTuple):
    """What the advice depends on, since it must be a setting that this job accepts."""

    sync: Sync
    is_script: bool = False
    under_auto: Callable[[], tuple[str, float] | None] = lambda: None
    """Returns in words what `auto` would choose, and how many times as fast that is, if known."""


def limit(
    workers: Sequence[Row], servers: Sequence[Row], testing: float, terms: Terms, *, ended: bool
) -> str | None:
    """Returns the sentence, or None if no worker has been timed.

    The rows are those of the status, and `testing` is the part of the time that passes between steps.
    """
    timed = [worker for worker in workers if worker["share"] and worker["compute_seconds"]]
    if not timed:
        return None
    timed.sort(key=lambda worker: worker["compute_seconds"])
    cause, detail = _cause(timed, servers, testing, terms)
    if ended:
        return f"{cause} limited the job: {re.sub(_VERBS, lambda verb: _PAST[verb[0]], detail, count=1)}."
    return f"{cause} limits the job: {detail}."


def _larger_batch(terms: Terms) -> str:
    return "try a larger batch" if terms.is_script else "try a larger train.batch"


def _cure_for_network(terms: Terms) -> str:
    sync = terms.sync
    if sync.auto:
        return f"auto is following it; if this lasts, {_larger_batch(terms)}"
    is_exact = MODES[sync.mode].is_lockstep and not CODECS[sync.codec].packs
    setting = "try sync.mode=auto" if is_exact else "try `sync: {mode: auto}` with no other key there"
    if (expected := terms.under_auto()) is None:
        return setting
    choice, gain = expected
    if gain < GAIN:
        return _larger_batch(terms)
    return f"{setting}, which should be about {gain:.{0 if gain >= 10 else 1}f} times as fast ({choice})"


def _cause(workers: Sequence[Row], servers: Sequence[Row], testing: float, terms: Terms) -> tuple[str, str]:
    # Without a bound, async groups do not wait for each other, and the fastest does the most.
    free = MODES[terms.sync.mode].hands_out_batches and terms.sync.staleness is None
    fastest, slowest = workers[0], workers[0 if free else -1]
    compute = slowest["compute_seconds"]
    step = compute + slowest["wait_seconds"]
    computing, queued = compute / step, slowest["queued_seconds"] / step
    if testing >= TESTING and terms.is_script:
        return (
            "The script's work between steps",
            f"it takes {testing:.0%} of the time; evaluate or save less often",
        )
    if testing >= TESTING:
        return "Testing", f"it takes {testing:.0%} of the time; raise train.test_every"
    if queued >= CROWDED:
        return (
            f"A lack of free cores on {slowest['host']}",
            f"{slowest['id']} waits for one during {queued:.0%} of each step",
        )
    if computing >= 0.5 or not servers:
        if (ratio := compute / fastest["compute_seconds"]) >= STRAGGLER:
            return slowest["id"], f"it computes {ratio:.1f} times as long as {fastest['id']}"
        return "Computing", f"it takes {computing:.0%} of each step"
    busiest = max(servers, key=lambda server: server["load"])
    if busiest["load"] >= max(BUSY, EXPLAINED * (1 - computing)):
        return busiest["id"], f"it is busy {busiest['load']:.0%} of the time; add servers"
    one_host = len({member["host"] for member in (*workers, *servers)}) == 1
    if one_host:
        return (
            "The exchange with the servers",
            f"it takes {1 - computing:.0%} of each step; {_larger_batch(terms)}",
        )
    return "The network", f"it takes {1 - computing:.0%} of each step; {_cure_for_network(terms)}"
