"""The run's status.json while its job runs."""

import contextlib
import json
import time
from typing import Any

from pscluster.common.stored.runfolder import RunFolder

PERIOD_SECONDS = 10.0


class StatusFile:
    """Stores a status now and then, so that the report of a job that was killed has its members.

    The coordinator's thread calls it, so it never waits for the disk to have the file.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._view, self._due = folder, None, 0.0

    def refresh(self, status: dict[str, Any]) -> None:
        """Stores it if a new view has begun to run, or the last one is old. A failure costs only that."""
        view = status["view"] if status["state"] == "running" else self._view
        if view != self._view or time.monotonic() >= self._due:
            self._view, self._due = view, time.monotonic() + PERIOD_SECONDS
            path = self._folder.last_status
            partial = path.with_name(f".{path.name}.new")
            with contextlib.suppress(OSError):
                try:
                    partial.write_text(json.dumps(status) + "\n")
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
