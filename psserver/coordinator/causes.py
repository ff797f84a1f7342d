"""Why a job has failed, which the launcher and the scripts often know better than its state machine."""

from pscluster.common.protocol.messages import Raised
from pscluster.common.stored.run_events import Failure, told_failure
from pscluster.common.stored.runfolder import RunFolder


class Causes:
    """Remembers the last exception that a script has raised. `Leadership` asks it at a failed job's end."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._last: tuple[str, Raised, int] | None = None

    def raised(self, worker: str, message: Raised, step: int) -> None:
        self._last = worker, message, step

    def explain(self, reason: str, step: int) -> Failure:
        """Takes the machine's reason, and the step at which the job has ended."""
        if told := told_failure(self._folder):
            return told
        if self._last:
            worker, raised, then = self._last
            if raised.exception in reason:
                return Failure(reason, raised.traceback)
            if then >= step:  # Without a launcher, the machine has only seen the job's workers go.
                return Failure(f"{worker} failed: {raised.exception}; {reason}", raised.traceback)
        return Failure(reason)
