"""View changes and waits, told in plain words for the log and the status."""

from collections.abc import Sequence

from pscluster.common.protocol.messages import BETWEEN_STEPS, BUSY, LOADING
from pscluster.common.protocol.modes import MODES
from pscluster.psserver.coordinator.events import Note
from pscluster.psserver.coordinator.roster import RosterEntry
from pscluster.psserver.coordinator.view_change import ViewChange

_BUSY_WITH = {state: f"{{}} to finish {state}" for state in sorted(BUSY)} | {
    "finishing": "the script of {} to end or to begin its next loop",
    LOADING: "{} to load data",
    BETWEEN_STEPS: "the script of {} to begin its next step",
}


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str]) -> str:
    shown = [*names[:8], *([f"{len(names) - 8} more"] if len(names) > 8 else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def view_note(change: ViewChange, causes: Sequence[str], paused: float, redone: int) -> Note:
    """Returns one line on a view that has become active: why it was needed, and what it cost."""
    view, step = change.view, change.stamp.step
    servers = {index for row in view.placement for index in row}
    members = count(len(view.workers), "worker")
    members += ", on its own" if view.solo else f" and {count(len(servers), 'server')}"
    shares = [seat.share for seat in view.workers]
    if max(shares) - min(shares) > 1:
        members += f", shares {'/'.join(map(str, shares))}"
    origin = {"checkpoint": f"the checkpoint of step {step}", "start": "the start"}
    doing = "ending at" if step == view.end and change.source not in origin else "training from"
    text = f"{doing} {origin.get(change.source, f'step {step}')} with {members}"
    has_choice = change.model.setup or change.model.updates_on_workers
    if has_choice and not (causes or view.solo or MODES[view.sync.mode].has_periods):
        text += f"; the {'workers' if change.model.updates_on_workers else 'servers'} run the optimiser"
    if view.pooled and not causes:
        text += ", and sum the gradients on their GPUs"
    if view.in_force != view.sync and not causes:
        text += f". None leaves those, so steps are exact, and sync.codec: {view.sync.codec} has no work"
    if causes and change.is_seamless and step != view.end:
        text = f"{'; '.join(causes[:4])}: steps go on with {members}; the exchange paused for {paused:.2f} s"
    elif causes:
        text = f"{'; '.join(causes[:4])}: {text}, after a pause of {paused:.2f} s"
        text += f"; {count(redone, 'step')} done again" if redone else ""
        text += f"; {count(change.copied, 'chunk')} copied" if change.copied else ""
    facts = {"view": view.number, "step": step, "source": change.source, "copied": change.copied}
    pooled = {"sum_on_gpu": [view.members[worker].name for worker in view.pooled]} if view.pooled else {}
    costs = {"seconds": round(paused, 3), "redone": redone, "seamless": change.is_seamless}
    workers = {"shares": shares, "chief": view.workers[0].member.name, **pooled}
    return Note("view", text, {**facts, **costs, **workers})


def busy_with(entries: Sequence[RosterEntry]) -> str:
    """Returns in words what these workers are too busy with to listen, or nothing if they all listen."""
    doing = {
        state: [own.member.name for own in entries if own.beat.activity == state] for state in _BUSY_WITH
    }
    return listing([_BUSY_WITH[state].format(listing(names)) for state, names in doing.items() if names])


def change_waits_for(change: ViewChange) -> str | None:
    view = change.view
    names = listing(
        sorted(view.members[member].name for member in change.unanswered | change.unanswered_workers)
    )
    return {
        "publishing": f"the registry to store view {view.number}",
        "asking": f"{names} to enter view {view.number}",
        "finding": "the newest checkpoint to be verified",
        "restoring": f"{names} to get step {change.stamp.step}",
    }.get(change.phase)
