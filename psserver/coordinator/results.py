"""What one view has brought in: the workers' evaluations, and the final model on the disk."""

from pscluster.common.protocol.messages import Evaluated
from pscluster.common.protocol.totals import add_up
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator.events import Effect, Tested


class Results:
    """Tells the `Coordinator` when the job is done: its last step is both tested and saved."""

    def __init__(self) -> None:
        self.final_tested = self.final_saved = False
        self.final_error = ""
        """Why the last try at writing the final model failed."""
        self.failure = ""
        """What a script raised after its loop. The job still waits for its model and the other scripts."""
        self._parts: dict[tuple[int, str], dict[str, dict[str, float]]] = {}

    @property
    def complete(self) -> bool:
        return self.final_tested and self.final_saved

    def final_written(self, error: str | None) -> None:
        self.final_saved, self.final_error = not error, error or ""

    def evaluated(self, view: View, sender: str, evaluated: Evaluated, last_step: int) -> list[Effect]:
        """Adds the parts up in the workers' order, once all have come. All groups share the last test."""
        if evaluated.failure and not self.failure:
            name = view.members[sender].name
            self.failure = f"the model is saved, but then the script of {name} failed: {evaluated.failure}"
        testers = view.workers if evaluated.step == last_step else view.group(sender)
        key = evaluated.step, testers[0].member.id
        parts = self._parts.setdefault(key, {})
        parts[sender] = evaluated.totals
        if len(parts) < len(testers):
            return []
        del self._parts[key]
        self.final_tested |= evaluated.step == last_step
        ids = (seat.member.id for seat in view.workers)
        totals = add_up({number: parts[worker] for number, worker in enumerate(ids) if worker in parts})
        return [Tested(evaluated.step, totals)] if totals else []
