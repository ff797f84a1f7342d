"""The launcher's dealings with its deputy: it keeps the deputy's copy current, and takes the job back."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.launch import run_copy
from pscluster.deploy.launch.follower import append_event
from pscluster.deploy.launch.record import HostRecord, JobRecord
from pscluster.deploy.supervise.orders import (
    Ask,
    Fetch,
    Fetched,
    Held,
    Order,
    Outlast,
    Relieved,
    Report,
    Standing,
)

COPY_SECONDS = 0.5
RETRY_SECONDS = 30.0
"""The pause after a round of copying that failed, as on a full disk."""

Phase = Literal["copying", "asking", "overtaken", "fetching", "fetched", "lost"]
"""Only while `copying` may this machine's coordinator run.

A launcher that attaches begins by `asking`. If the standby has led, the launcher is `overtaken`: the monitor
ends its coordinator, and then has the run `fetched`. It is `lost` if that cannot be done.
"""


class Standby:
    """Owns the link to the deputy, and the job's record. The monitor calls it, and no method blocks."""

    def __init__(
        self,
        link: SupervisorLink,
        links: Sequence[SupervisorLink],
        record: JobRecord,
        folder: RunFolder,
    ) -> None:
        """`links` are the monitor's. A `record` that has hosts is that of an earlier launcher."""
        self.link, self.record, self._links, self._folder = link, record, links, folder
        charter = link.members[0].charter
        assert charter is not None
        spec = JobSpec.model_validate_json(charter.job)
        self._terms = Outlast(record.ticket, spec.cluster.session_timeout, spec.cluster.recovery_timeout)
        self.receiver = run_copy.Receiver(folder, spec.checkpoint.keep)
        """It is fed in the link's thread."""
        self.phase: Phase = "asking" if record.hosts else "copying"
        self.armed = False
        """Whether the hosts have been told to outlast this launcher."""
        self.in_doubt = False
        """Whether all hosts have been silent, so that the standby may have taken over unnoticed."""
        self.place = ""
        """Where the copy lies on the deputy's host."""
        self.problem = ""
        """Why the launcher is `lost`."""
        self._held: dict[str, int] | None = None
        """What the copy has. It is None while a question is open."""
        self._rounds, self._due_at, self._step = 0, 0.0, -1
        self._relieving, self._phase_at = False, time.monotonic()
        self._complaint = ""
        self._cancelled = threading.Event()
        if record.hosts:
            self._outlast()

    @property
    def in_touch(self) -> bool:
        return time.monotonic() - self.link.heard_at < 2 * self._terms.silence

    @property
    def leads(self) -> bool:
        """Whether this machine may run a coordinator, since the standby is not known to be ahead of it."""
        return self.phase == "copying"

    @property
    def is_sure(self) -> bool:
        """Whether the run's folder here is known to be the job's newest."""
        return self.leads and not self.in_doubt

    def has_finished_here(self) -> bool:
        """Returns whether this machine's own coordinator has finished the job, which nothing can undo."""
        return self.phase != "fetching" and (self._folder.read_result() or {}).get("state") == "finished"

    def note_started(self) -> None:
        """Begins the talk with a deputy whose link has just been started."""
        self._held, self._rounds = None, 0
        self.link.order(Ask())

    def note_step(self, step: int) -> None:
        """Takes the step that this machine's coordinator shows. If it moves, that one still leads."""
        if 0 <= self._step < step:
            self.in_doubt = False
        self._step = step

    def tend(self) -> None:
        now = time.monotonic()
        far = [link for link in (self.link, *self._links) if link.terms and link.terms.lasting]
        if self.armed and now - max(link.heard_at for link in far) > self._terms.silence:
            self.in_doubt, self._step = True, -1
        if self.phase == "copying":
            if self._held is not None and now >= self._due_at:
                self._rounds += 1
                self.link.order(self._round(self._held, self._cancelled))
                self._held = None
        elif now - max(self.link.heard_at, self._phase_at) > self._terms.recovery_timeout:
            self._lose(f"{self.link.name} does not answer")

    def take(self, news: Report | None) -> None:
        """Takes the deputy's report, or None when its connection has ended."""
        match news:
            case Standing(has_led) if not self._relieving:
                self._note_standing(has_led)
            case Held():
                self._relieving, self.place = False, news.place
                self._note_standing(news.has_led)
                self._note_copy(news)
            case Fetched(last, problem) if self.phase == "fetching":
                if problem := self.receiver.finish() or problem:
                    self._lose(f"the run cannot be copied from {self.link.name}: {problem}")
                elif last:
                    self._enter("fetched")
                else:  # Only now is the standby coordinator stopped, so the job is not long without one.
                    self.link.order(Fetch(run_copy.holdings(self._folder), last=True))
            case None:
                self._held = None
                self.link.note_gone()
                self.link.restart_later([run_copy.STANDBY], "the loss of the launcher")
                if self.phase == "asking":
                    self._lose(f"{self.link.name} does not answer")
                elif self.phase == "fetching":
                    self._enter("asking")

    def fetch(self) -> None:
        """Begins to bring the run home. No coordinator may be running on this machine."""
        self._enter("fetching")
        self._folder.result.unlink(missing_ok=True)  # It is the word of a coordinator that no longer led.
        self.link.order(Fetch(run_copy.holdings(self._folder), last=False))

    def resume_copying(self) -> None:
        self._enter("copying")
        self._held, self._relieving = None, True
        self.link.order(Relieved())
        self.link.order(Ask())

    def dismiss(self) -> None:
        """Makes every host end with this launcher again. The deputy then removes a copy that is not ahead."""
        self._cancelled.set()
        for link in (*self._links, self.link):
            link.tie()

    def _enter(self, phase: Phase) -> None:
        self.phase, self._phase_at = phase, time.monotonic()

    def _lose(self, problem: str) -> None:
        self.phase, self.problem = "lost", problem

    def _note_standing(self, has_led: bool) -> None:
        self.in_doubt = False
        if self.phase == "asking" or (has_led and self.phase == "copying"):
            self._cancelled.set()
            self._cancelled = threading.Event()
            self._enter("overtaken" if has_led else "fetched")

    def _note_copy(self, held: Held) -> None:
        problem = held.problem and f"{self.link.name} cannot store its copy of the run: {held.problem}"
        if not problem and self._rounds and not self.armed:
            problem = self._arm()
        if problem and problem != self._complaint:
            append_event(self._folder, "warning", f"{problem}; trying again every {RETRY_SECONDS:g} s")
        pause = RETRY_SECONDS if problem else COPY_SECONDS if self._rounds else -math.inf
        self._held, self._due_at, self._complaint = held.sizes, time.monotonic() + pause, problem

    def _round(self, held: dict[str, int], cancelled: threading.Event) -> Iterator[Order]:
        """Yields what the copy lacks, and then asks for its state. It runs in the link's writing thread."""
        try:
            for piece in run_copy.for_deputy(self._folder, held):
                if cancelled.is_set():
                    break
                yield piece
        except OSError as error:
            name = os.path.basename(error.filename or "the run")
            append_event(self._folder, "warning", f"cannot read {name} to copy it: {error.strerror}")
            cancelled.wait(self._terms.silence / 2)
        yield Ask()

    def _arm(self) -> str:
        """Lets the job outlast this launcher, once another could find it. Returns the problem, if any."""
        hosts = [HostRecord.of(link) for link in (*self._links, self.link)]
        files = next((link.files for link in self._links if link.files), {})
        try:
            replace(self.record, hosts=hosts, files=files).write(self._folder)
        except OSError as error:
            return f"the job cannot outlive this launcher without {self._folder.record}: {error.strerror}"
        self._outlast()
        text = f"{self.link.name} stands by with a copy of the run, so the job can do without this machine"
        append_event(self._folder, "standby", text, host=self.link.name, place=self.place)
        return ""

    def _outlast(self) -> None:
        self.armed = True
        for link in (self.link, *self._links):
            link.outlast(self._terms)
