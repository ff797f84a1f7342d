"""What the job is waiting for: as a kind, which decides the deadline, and in words for the user."""

from pscluster.psserver.coordinator.checkpointing import Checkpointing
from pscluster.psserver.coordinator.event_text import busy_with, change_waits_for
from pscluster.psserver.coordinator.results import Results
from pscluster.psserver.coordinator.roster import Roster
from pscluster.psserver.coordinator.views import Views
from pscluster.psserver.coordinator.watchdog import Wait


def kind_of_wait(
    views: Views, saving: Checkpointing, results: Results, steps: int, *, stopping: bool
) -> Wait:
    """`steps` is the step at which the job ends."""
    if saving.disk_jobs:
        return "disk"
    if stopping:
        return "stop"
    if views.obstacle or views.change is None:
        return "members" if views.view else "start"
    if results.final_error and saving.saves and not saving.saves.is_armed(steps):
        return "room"
    return "registry" if views.change.phase == "publishing" else "messages"


def wait_in_words(
    views: Views,
    saving: Checkpointing,
    results: Results,
    roster: Roster,
    step: int,
    *,
    slow: bool,
    last: bool,
) -> str | None:
    """A step is only worth a mention if it is `slow`. `last` says that the job is about to save and end."""
    if views.obstacle or views.change is None:
        return views.obstacle
    busy = busy_with(roster.seated(views.view))
    if busy and views.change.phase == "asking" and views.change.view.solo:
        return f"{busy}, since only that worker has the model" + (" to save" if last else "")
    if awaited := busy_with([roster.entries[worker] for worker in sorted(views.change.unanswered_workers)]):
        return f"{awaited}, since the workers have the job's state" + (" to save" if last else "")
    if reason := change_waits_for(views.change):
        return reason
    if results.final_error:
        return f"the model to be saved, which failed: {results.final_error}"
    if saving.halting or results.final_tested:
        return f"step {step} to be written to disk"
    return (busy or f"the servers' replies at step {step}") if slow else None
