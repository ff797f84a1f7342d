"""What the coordinator has asked of the disk, through all views, and which step is safe there."""

from collections.abc import Callable, Sequence

from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.saves import Saves
from pscluster.psserver.coordinator.view_change import ViewChange


class Checkpointing:
    """Owns the present view's `Saves`, and counts the disk's open jobs. The `Coordinator` calls it."""

    def __init__(self, settings: e.CoordinatorSettings, saved: int, now: float) -> None:
        self._settings = settings
        self.saved, self._saved_at = saved, now
        """The step of the newest checkpoint, and when that was written."""
        self.saves: Saves | None = None
        """This is None from when a view is published until the servers have restored it."""
        self.halting = False
        """Whether the present view takes no step, and only serves to save what the servers hold."""
        self.disk_jobs = 0
        self._earlier_commits = 0
        """Commits that earlier views have asked for, and that the disk has yet to answer."""

    def count_jobs(self, effects: Sequence[e.Effect]) -> None:
        self.disk_jobs += sum(isinstance(effect, e.Commit | e.FindCheckpoint) for effect in effects)

    def found(self, step: int | None, *, current: bool) -> None:
        """Takes the answer to a `FindCheckpoint`, which may be that of an earlier view."""
        self.disk_jobs -= 1
        if current:
            self.saved = step or 0

    def enter_view(self, change: ViewChange, awaits_frozen: Callable[[], bool]) -> Saves:
        self.saves = Saves(change, self._settings.checkpoints, awaits_frozen)
        return self.saves

    def start(self, step: int, now: float, *, first: bool) -> list[e.Effect]:
        """Asks for the checkpoints of a view that has become active. The `first` one starts the timer."""
        assert self.saves is not None
        if first:
            self._saved_at = now
        return self.saves.start(step, self.saved, timed=bool(self._settings.checkpoint_seconds))

    def set_halting(self, halting: bool) -> None:
        self.halting = halting

    def arm_if_due(self, step: int, now: float) -> list[e.Effect]:
        """Asks for a checkpoint if the last one is older than `checkpoint.minutes`."""
        if self.saves and 0 < self._settings.checkpoint_seconds < now - self._saved_at:
            return self.saves.arm_soon(step)
        return []

    def committed(self, committed: e.Committed, now: float) -> list[e.Effect] | None:
        """Takes the answer to a `Commit`. Returns None if the present view is not the one that asked."""
        self.disk_jobs, self._saved_at = self.disk_jobs - 1, now
        if not committed.error:
            self.saved = committed.stamp.step
        if self._earlier_commits:  # They come first, and may have this view's stamp but not its state.
            self._earlier_commits -= 1
            return None
        if self.saves is None or committed.stamp not in self.saves.committing:
            return None
        return self.saves.committed(committed.stamp)

    def leave_view(self) -> list[e.Effect]:
        """Abandons the snapshots that are incomplete. The commits that are under way go on."""
        saves, self.saves, self.halting = self.saves, None, False
        if saves is None:
            return []
        self._earlier_commits += len(saves.committing)
        return saves.abandon()
