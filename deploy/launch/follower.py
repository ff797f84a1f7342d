"""Follows a running job through its folder and its status URL, and shows its events and its progress."""

import contextlib

from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.status.client import EventTail, Status, fetch_status
from pscluster.deploy.status.progress import Display
from pscluster.worker.compat.hooks import Hooks

POLL_SECONDS = 0.25


class Follower:
    """Shows a job to its user. It owns the place reached in the run's events, and the newest status.

    The launcher's monitor and a `ps-node coordinator` each call it from their loop. It needs no hold on the
    job's processes, and starts no thread.
    """

    def __init__(
        self, folder: RunFolder, job_id: str, hooks: Hooks, display: Display, *, show_end: bool
    ) -> None:
        """A caller that words the job's end itself turns `show_end` off."""
        self.folder, self.job_id, self.display = folder, job_id, display
        self._hooks, self._show_end = hooks, show_end
        self._events = EventTail(folder)
        self.status: Status = {}
        """The status that was last shown. It is empty before the first one."""
        self.chief = ""
        """The name of the chief worker, once an event has named one."""
        self.refused = False
        """Whether an event has said that the job refused its input."""

    def fetch_status(self, seconds: float) -> Status | None:
        """Returns None unless this job's coordinator answers in time. Any thread may call it."""
        if url := self.folder.read_status_url():
            with contextlib.suppress(OSError):
                status = fetch_status(url, seconds)
                if status["job_id"] == self.job_id:  # Another job may have a dead coordinator's port.
                    return status
        return None

    def show_status(self, status: Status) -> None:
        self.status = status
        self.display.progress(status)

    def show_events(self) -> None:
        """Shows the events that have been written since the last call."""
        for event in self._events.read():
            lines = self._hooks.lines(event)
            self.chief = event.get("chief", self.chief)
            self.refused |= event.get("refused") is True
            if self._show_end or event.get("kind") != "end":
                self.display.line("\n".join(lines))

    def finish(self) -> None:
        """Waits for the export of the last snapshots, shows the last events, and removes the progress bar."""
        self._hooks.finish()
        self.show_events()
        self.display.close()
