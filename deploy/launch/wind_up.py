"""What the launcher does once its job is over: it releases the hosts, and brings their files home."""

import contextlib
import math
import queue
import shlex
import time
from collections.abc import Sequence

from pscluster.common.errors import JobFailed
from pscluster.deploy.hosts.supervisor_link import Deliver, SupervisorLink
from pscluster.deploy.launch.follower import Follower, Transcript
from pscluster.deploy.launch.members import Members
from pscluster.deploy.launch.outputs import HostOutputs, store_outputs
from pscluster.deploy.launch.standby import Standby
from pscluster.deploy.launch.stopping import Stopping
from pscluster.deploy.status.client import Status
from pscluster.deploy.supervise.orders import Ask, Exited, Output, Report, Standing

DOUBT_SECONDS = 3.0
"""At the job's end, a deputy that may have taken over gets so long to say that it has not. One that
is dismissed gets as long to answer."""

News = tuple[SupervisorLink, Report | str | None] | Status | int
"""What a supervisor's link has delivered, a status, or the number of a signal."""


class WindUp:
    """Owns the hosts' outputs. When the monitor's loop has ended, it takes the news, and restarts nothing."""

    def __init__(
        self,
        news: queue.SimpleQueue[News],
        follower: Follower,
        transcript: Transcript,
        members: Members,
        stopping: Stopping,
        standby: Standby | None,
    ) -> None:
        self._news, self._follower, self._folder = news, follower, follower.folder
        self._transcript, self._members = transcript, members
        self._stopping, self._standby = stopping, standby
        self.outputs: dict[SupervisorLink, HostOutputs] = {}
        self._writing: Sequence[SupervisorLink] = ()

    def expect_outputs(self, links: Sequence[SupervisorLink], *, script: bool) -> None:
        """A `script` may write files on its workers' hosts. Any host may have output that is unsent."""
        self._writing = [link for link in links if script and any(c.role == "worker" for c in link.members)]
        self.outputs = {link: HostOutputs(link, self._folder) for link in (*self._writing, *links[1:])}

    def settle(self, standby: Standby) -> None:
        """Ends the job on its hosts too, unless the standby may know better. Then it raises JobFailed."""
        deadline, stopping = time.monotonic() + DOUBT_SECONDS, self._stopping
        while standby.in_doubt and standby.leads and not stopping.hurried and time.monotonic() < deadline:
            self._take_next(0.1)
        is_ours = standby.is_sure or standby.has_finished_here()
        if is_ours or stopping.hurried:
            standby.dismiss()
        if not is_ours:
            if standby.phase != "fetching":
                self._folder.result.unlink(missing_ok=True)
            path, why = shlex.quote(str(self._folder.path)), standby.problem or "this launcher lost touch"
            raise JobFailed(
                f"{why}, and the job may have gone on at {standby.link.name}; `ps-launch --attach {path}` "
                f"follows it and fetches its results, and `ps-launch --stop {path}` ends it"
            )
        if standby.armed and standby.place and not self._answers(standby.link):
            text = f"{standby.link.name} does not answer; a copy of the run may stay there in {standby.place}"
            self._follower.display.line(text, error=True)

    def _answers(self, deputy: SupervisorLink) -> bool:
        asked_at = time.monotonic()
        deputy.order(Ask())
        while deputy.in_touch and deputy.heard_at < asked_at and time.monotonic() < asked_at + DOUBT_SECONDS:
            self._take_next(0.02)
        return deputy.heard_at >= asked_at

    def bring_outputs(self, deliver: Deliver, *, was_away: bool) -> None:
        """Waits for the files that a script wrote on its hosts, unless the user asks again to stop.

        `was_away` says that the job has run without this launcher.
        """
        self.take_the_rest()
        follower, stopping = self._follower, self._stopping
        follower.show_events()
        self.outputs = {k: own for k, own in self.outputs.items() if k in self._writing or was_away}
        if not stopping.hurried:
            for outputs in self.outputs.values():
                outputs.ask(deliver, unseen=was_away)
        tell_at = time.monotonic() + 2
        while not stopping.hurried and (late := [k.name for k, own in self.outputs.items() if own.under_way]):
            if time.monotonic() > tell_at:
                tell_at = math.inf
                follower.display.line(f"waiting for the script's files from {', '.join(late)}", error=True)
            self._take_next(0.02)
        for notice in store_outputs(self.outputs, self._folder, follower.job_id, follower.chief):
            follower.display.line(notice, error=True)

    def take_the_rest(self) -> None:
        while not self._news.empty():
            self._take(self._news.get())

    def _take_next(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._take(self._news.get(timeout=seconds))

    def _take(self, news: News) -> None:
        match news:
            case int():
                self._stopping.hurried |= self._stopping.is_new_signal()
            case (link, Standing() as standing) if self._standby and link is self._standby.link:
                self._standby.take(standing)
            case (_, Output(name, line)):
                self._transcript.from_member(name, line, is_worker=self._members.roles.get(name) == "worker")
            case (_, Exited() as exited):
                self._members.note_refusal(exited)
            case (SupervisorLink() as link, None):
                link.note_gone()
                if link in self.outputs:
                    self.outputs[link].give_up()
