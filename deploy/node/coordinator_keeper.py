"""Keeps a `ps-node`'s coordinator running, and shows its job meanwhile."""

import signal
import time
from collections.abc import Callable

from pscluster.common.errors import EXIT_STATUS
from pscluster.common.node import NodeConfig
from pscluster.deploy.launch.follower import POLL_SECONDS, Follower, append_log
from pscluster.deploy.node.keeper import MemberKeeper
from pscluster.deploy.status.report import leave_report
from pscluster.worker.tools.terminal import named_figures

STOP_SECONDS = 15.0
"""The time to stop for a coordinator that does not say what it is waiting for."""


class CoordinatorKeeper(MemberKeeper):
    """A keeper that also follows the job. `coordinate` runs it.

    Ctrl-C saves a checkpoint and ends the job. Any other stop signal leaves the job to another coordinator.
    """

    def __init__(self, config: NodeConfig, has_ended: Callable[[], bool], follower: Follower) -> None:
        super().__init__(config, has_ended, follower.display)
        self._follower, self._folder = follower, follower.folder
        self._next_look = 0.0

    def run(self, leave_status: int) -> int:
        status = super().run(leave_status)
        self._follower.finish()
        folder, result = self._folder, self._folder.read_result()
        if result is None:
            return status
        if result["state"] == "finished":
            figures = ", ".join(named_figures(result["metrics"]))
            self.display.line(f"{figures}\nthe model is {folder.model}".lstrip())
        self.display.line(leave_report(folder), error=result["state"] != "finished")
        if result["state"] != "finished" and any(folder.checkpoints.glob("step-*")):
            self.display.line(
                f"to go on, start the members again, with --out {folder.path} --resume", error=True
            )
        return EXIT_STATUS[result["state"]]

    def poll(self) -> None:
        self._follower.show_events()
        if time.monotonic() >= self._next_look:
            if status := self._follower.fetch_status(POLL_SECONDS):
                self._follower.show_status(status)
            self._next_look = time.monotonic() + POLL_SECONDS

    def output(self, line: str) -> None:
        append_log(self._folder, self.config.name, line)
        if not (line.startswith("INFO ") and self._folder.read_result()):  # The last event says it better.
            super().output(line)

    def stop_order(self, number: int) -> tuple[int, float, str]:
        if number != signal.SIGINT:
            return signal.SIGTERM, STOP_SECONDS, "leaving the job to another coordinator"
        leader = self._follower.status.get("coordinator", {})
        leads = (leader.get("host"), leader.get("pid")) == (self.config.host, self.pid)
        return signal.SIGINT, STOP_SECONDS, "stopping after a checkpoint" if leads else "stopping"
