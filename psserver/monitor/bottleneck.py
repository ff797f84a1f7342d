"""One sentence on what limits the job, from the parts of its workers' clocks.

A step lasts as long as the worker takes that waits for no other. So the largest part of that worker's clock
is the cause, unless the others are so much faster that the worker itself is.
"""

import re
from collections.abc import Sequence
from typing import Any

from pscluster.common.protocol.modes import MODES
from pscluster.psserver.monitor.advice import Terms

Row = dict[str, Any]

OWN_PARTS = ("loading", "computing", "script")
STRAGGLER, HELD_UP = 1.5, 0.2
"""A worker is the cause if it takes so many times as long as the fastest, and that waits for this part."""
CROWDED = 0.25
"""The part of a step that a worker may spend waiting for a core before that is the cause.
It must also be half of the largest part, unless that is computing."""
BUSY, EXPLAINED = 0.5, 0.7
"""A server is the cause at this load, if its work also accounts for this part of the exchange."""
_PAST = {" takes ": " took ", " waits ": " waited ", " spends ": " spent ", " is ": " was "}
_VERBS = "|".join(_PAST)


def limit(workers: Sequence[Row], servers: Sequence[Row], terms: Terms, *, ended: bool) -> str | None:
    """Returns the sentence, or None if no worker has a speed. The rows are those of the status."""
    timed = [own for own in workers if own["share"] and own["clock"] and own["samples_per_second"]]
    if not timed:
        return None
    cause, detail, cure = _cause(timed, servers, terms)
    if ended:
        detail = re.sub(_VERBS, lambda verb: _PAST[verb[0]], detail)
    return f"{cause} {'limited' if ended else 'limits'} the job: {'; '.join(filter(None, [detail, cure]))}."


def _seconds(worker: Row, parts: Sequence[str], terms: Terms) -> float:
    """Returns what these parts take of one of the worker's steps, in a unit that all workers share."""
    step = 1 if MODES[terms.sync.mode].is_lockstep else worker["share"] / worker["samples_per_second"]
    return float(step * sum(worker["clock"][part] for part in parts))


def _cause(workers: Sequence[Row], servers: Sequence[Row], terms: Terms) -> tuple[str, str, str]:
    """Returns the cause, the figure that shows it, and any cure."""
    ranked = sorted(workers, key=lambda worker: _seconds(worker, OWN_PARTS, terms))
    fastest, slowest = ranked[0], ranked[-1]
    is_uneven = _seconds(slowest, OWN_PARTS, terms) > STRAGGLER * _seconds(fastest, OWN_PARTS, terms)
    is_held_up = fastest["clock"]["waiting"] >= HELD_UP
    # Where workers go at their own pace, the fastest does the most.
    goes_ahead = is_uneven and not is_held_up and not MODES[terms.sync.mode].is_lockstep
    pacer = fastest if goes_ahead else slowest
    clock = pacer["clock"]
    own = sum(clock[part] for part in OWN_PARTS)
    part = max(clock, key=clock.__getitem__)
    queued = min(1, pacer["queued_seconds"] / pacer["step_seconds"]) if pacer["step_seconds"] else 0
    if queued >= CROWDED and (part == "computing" or queued >= clock[part] / 2):
        detail = f"{pacer['id']} waits for one during {queued:.0%} of the time"
        return f"A lack of free cores on {pacer['host']}", detail, ""
    if is_uneven and is_held_up and own >= clock["exchanging"]:
        return _straggler(slowest, fastest, terms)
    cause, detail, cure = _largest_part(part, clock[part], workers, servers, terms)
    if goes_ahead:
        detail += f", and {slowest['id']} is the slowest worker"
    return cause, detail, cure


def _straggler(slowest: Row, fastest: Row, terms: Terms) -> tuple[str, str, str]:
    part = max(OWN_PARTS, key=lambda one: _seconds(slowest, [one], terms) - _seconds(fastest, [one], terms))
    words, cure = _own_part(part, terms)
    detail = f"it spends {slowest['clock'][part]:.0%} of its time on {words}"
    return (
        slowest["id"],
        f"{detail}, and {fastest['id']} waits during {fastest['clock']['waiting']:.0%}",
        cure,
    )


def _own_part(part: str, terms: Terms) -> tuple[str, str]:
    """Returns the part in words, and its cure."""
    if part == "script":
        return terms.between_steps()
    return ("loading data", terms.faster_loading()) if part == "loading" else ("computing", "")


def _largest_part(
    part: str, size: float, workers: Sequence[Row], servers: Sequence[Row], terms: Terms
) -> tuple[str, str, str]:
    detail = f"it takes {size:.0%} of the time"
    if part in OWN_PARTS:
        words, cure = _own_part(part, terms)
        return words.capitalize(), detail, cure
    if part == "waiting":  # The slowest is another in each step, or the job has paused for a member.
        return "Waiting for other members", detail, ""
    busiest = max(servers, key=lambda server: server["load"], default=None)
    if busiest and busiest["load"] >= max(BUSY, EXPLAINED * size):
        return busiest["id"], f"it is busy {busiest['load']:.0%} of the time", "raise cluster.servers"
    if len({member["host"] for member in (*workers, *servers)}) > 1:
        return "The network", detail, terms.fewer_bytes()
    return (
        ("The exchange with the servers", detail, terms.larger_batch()) if servers else ("Saving", detail, "")
    )
