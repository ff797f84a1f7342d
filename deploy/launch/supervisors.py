"""Keeps a supervisor running on each host of a launched job."""

import time
from collections import Counter
from collections.abc import Container, Sequence

from msgspec.structs import replace

from pscluster.common.node import NodeConfig
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.hosts.remote_process import end_all
from pscluster.deploy.hosts.supervisor_link import Deliver, SupervisorLink
from pscluster.deploy.launch.transcript import append_event

STEADY_SECONDS = 30.0
"""A supervisor that has run so long has earned its restarts back."""
RETRY_SECONDS = 10.0
"""The longest pause between two attempts to reach a lost host."""


class Supervisors:
    """Owns the links to a job's supervisors, and decides when a lost one is started again.

    The monitor calls it from its loop. The first link's supervisor runs the coordinator, on this machine.
    """

    def __init__(
        self, links: Sequence[SupervisorLink], folder: RunFolder, max_restarts: int, deliver: Deliver
    ) -> None:
        self._links, self._folder, self._max_restarts, self._deliver = links, folder, max_restarts, deliver
        self._due: dict[SupervisorLink, tuple[float, Sequence[NodeConfig]]] = {
            link: (0.0, link.members) for link in links
        }
        """When each waiting supervisor is to be started, and with which members."""
        self._began: dict[SupervisorLink, float] = {}
        self._connected: set[SupervisorLink] = set()
        self._away: set[SupervisorLink] = set()
        """Those that were lost, and have not started a member since."""
        self._losses: Counter[SupervisorLink] = Counter()

    @property
    def first(self) -> SupervisorLink:
        return self._links[0]

    def start_due(self) -> None:
        for link, (due, members) in list(self._due.items()):
            if time.monotonic() >= due:
                del self._due[link]
                self._start(link, members)

    def reconnect(self, link: SupervisorLink) -> None:
        """Starts a supervisor without members, unless the host has one."""
        if link not in self._connected:
            self._start(link, [])

    def note_member_started(self, link: SupervisorLink) -> None:
        if link in self._away:
            self._away.remove(link)
            append_event(self._folder, "host", f"the supervisor on {link.name} is back", host=link.name)

    def note_gone(self, link: SupervisorLink) -> None:
        self._connected.discard(link)

    def restart_later(self, link: SupervisorLink, living: Container[str]) -> bool:
        """Plans a new supervisor for a lost one's `living` members. Returns whether the job can go on.

        Other hosts are tried without end, but the coordinator's supervisor has a limit.
        """
        steady = link not in self._away and time.monotonic() - self._began[link] > STEADY_SECONDS
        losses = self._losses[link] = 1 if steady else self._losses[link] + 1
        if link is self.first and losses > self._max_restarts:
            return False
        members = [replace(c, note="the loss of its supervisor") for c in link.members if c.name in living]
        if not members and link is not self.first:
            return True  # They have all left, as when the host shuts down in good order.
        if link not in self._away:
            self._away.add(link)
            text = f"the supervisor on {link.name} is gone; trying to start it again"
            append_event(self._folder, "host", text, host=link.name)
        self._due[link] = time.monotonic() + min(0.1 * 4 ** min(losses - 1, 4), RETRY_SECONDS), members
        return True

    def close(self) -> None:
        """Ends every supervisor, and with it its members."""
        end_all([link.process for link in self._links if link.process])

    def _start(self, link: SupervisorLink, members: Sequence[NodeConfig]) -> None:
        self._began[link] = time.monotonic()
        self._connected.add(link)
        link.start(members, self._deliver)
