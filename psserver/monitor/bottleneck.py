"""One sentence on what limits the job, from how its members have spent the last few seconds.

A step lasts as long as its slowest worker computes, plus what that worker then waits. The others wait
for it as well, so only its wait says anything about the servers or the network.
"""

import re
from collections.abc import Sequence
from typing import Any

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
_PAST = {" takes ": " took ", " waits ": " waited ", " computes ": " computed ", " is ": " was "}
_VERBS = "|".join(_PAST)


def limit(
    workers: Sequence[Row], servers: Sequence[Row], testing: float, sync: Sync, *, ended: bool
) -> str | None:
    """Returns the sentence, or None if no worker has been timed.

    The rows are those of the status, and `testing` is the part of the time that passes between steps.
    """
    timed = [worker for worker in workers if worker["share"] and worker["compute_seconds"]]
    if not timed:
        return None
    timed.sort(key=lambda worker: worker["compute_seconds"])
    cause, detail = _cause(timed, servers, testing, sync)
    if ended:
        return f"{cause} limited the job: {re.sub(_VERBS, lambda verb: _PAST[verb[0]], detail, count=1)}."
    return f"{cause} limits the job: {detail}."


def _cure_for_network(sync: Sync) -> str:
    codec = CODECS[sync.codec]
    if not codec.packs:
        return "try sync.codec=bf16 to halve the bytes, int8 for a quarter, or onebit for a 28th"
    if smaller := [other for other in CODECS.values() if other.ratio < codec.ratio]:
        return f"try sync.codec={max(smaller, key=lambda other: other.ratio).name}"
    return "raise sync.period" if MODES[sync.mode].has_periods else "try sync.mode=local"


def _cause(workers: Sequence[Row], servers: Sequence[Row], testing: float, sync: Sync) -> tuple[str, str]:
    # Without a bound, async groups do not wait for each other, and the fastest does the most.
    free = MODES[sync.mode].hands_out_batches and sync.staleness is None
    fastest, slowest = workers[0], workers[0 if free else -1]
    compute = slowest["compute_seconds"]
    step = compute + slowest["wait_seconds"]
    computing, queued = compute / step, slowest["queued_seconds"] / step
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
            f"it takes {1 - computing:.0%} of each step; try a larger train.batch",
        )
    return "The network", f"it takes {1 - computing:.0%} of each step; {_cure_for_network(sync)}"
