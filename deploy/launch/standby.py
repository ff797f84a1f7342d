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
from pscluster.deploy.launch.quorum import Quorum
from pscluster.deploy.launch.record import HostRecord, JobRecord
from pscluster.deploy.launch.succession import Succession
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
EXPOSED_SECONDS = 10.0
"""The user is told when the job has depended on this machine for so long. A restart takes less."""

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
        plan, patience = record.plan, spec.cluster.recovery_timeout / 4
        self._quorum = plan.ensemble and Quorum(plan.ensemble, plan.peers, links, patience)
        self._succession = Succession(links, plan.deputies, record.ticket, patience)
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
        self._has_copy = False
        """Whether the present deputy has stored a whole round."""
        self._is_recorded = bool(record.hosts)
        """Whether the record names the present deputy."""
        self._said: Literal["", "standby", "exposed"] = ""
        self._safe_at = self._record_at = math.inf
        self._relieving, self._phase_at = False, time.monotonic()
        self._complaint = ""
        self._cancelled = threading.Event()
        if record.hosts:
            self._outlast()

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
        self._held, self._rounds, self._has_copy = None, 0, False
        self._safe_at = min(self._safe_at, time.monotonic())
        self.link.order(Ask())
        if self._quorum:
            self._quorum.begin()

    def note_step(self, step: int) -> None:
        """Takes the step that this machine's coordinator shows. If it moves, that one still leads."""
        if 0 <= self._step < step:
            self.in_doubt = False
        self._step = step

    def tend(self) -> None:
        now = time.monotonic()
        far = [link for link in (self.link, *self._links) if link.is_lasting]
        if self.armed and now - max(link.heard_at for link in far) > self._terms.silence:
            self.in_doubt, self._step = True, -1
        if successor := self._succession.tend(self.link, is_sure=self.is_sure):
            self._replace_deputy(successor)
        self._succession.clear_former()
        self._keep_record()
        self._tell([link for link in far if link.in_touch])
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
                self.link.away = False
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
                self._held, self._has_copy = None, False
                self.link.note_gone()
                self.link.restart_later([self.link.members[0].name], "the loss of the launcher")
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
        self._held, self._rounds, self._relieving = None, 0, True
        self._has_copy, self._said = False, ""
        self.link.order(Relieved())
        self.link.order(Ask())

    def dismiss(self) -> None:
        """Makes every host end with this launcher again. The deputy then removes a copy that is not ahead."""
        self._cancelled.set()
        if self._quorum:
            self._quorum.close()
        self._succession.close()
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
        self._has_copy = bool(self._rounds) and not problem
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

    def _replace_deputy(self, successor: SupervisorLink) -> None:
        text = f"the deputy on {self.link.name} does not answer, so {successor.name} gets a copy of the run"
        if self.place:
            text += f"; the old one stays in {self.place} until {self.link.name} is back"
        append_event(self._folder, "host", text, host=self.link.name)
        self._cancelled.set()
        self.link, self.place, self._cancelled = successor, "", threading.Event()
        self._held, self._has_copy, self._is_recorded, self._relieving = None, False, False, False
        self._said = "exposed"

    def _lack(self) -> str:
        """Returns what keeps the job from outliving this machine, apart from the hosts' own word."""
        if not (self._has_copy and self.link.in_touch) or self._succession.under_way:
            return f"{self.link.name} has a copy of the run"
        if self._quorum and not self._quorum.is_whole:
            return "its ZooKeeper (release 3.5 or later) runs on three machines"
        return ""

    def _keep_record(self) -> None:
        """Lets the job outlast this launcher, once another could find it; and keeps that record current."""
        plan = replace(self.record.plan, ensemble=self._quorum and self._quorum.ensemble)
        is_due = (plan != self.record.plan or not self._is_recorded) if self.armed else not self._lack()
        if not is_due or 0 < time.monotonic() - self._record_at < RETRY_SECONDS:
            return
        hosts = [HostRecord.of(link) for link in (*self._links, self.link)]
        files = next((link.files for link in self._links if link.files), {})
        try:
            replace(self.record, plan=plan, hosts=hosts, files=files).write(self._folder)
        except OSError as error:
            self._record_at = time.monotonic()
            text = f"the job cannot outlive this launcher without {self._folder.record}: {error.strerror}"
            append_event(self._folder, "warning", f"{text}; trying again every {RETRY_SECONDS:g} s")
        else:
            self.record, self._is_recorded = replace(self.record, plan=plan), True
            self._outlast()

    def _tell(self, far: Sequence[SupervisorLink]) -> None:
        """Says that the job can do without this machine only when the `far` hosts have confirmed that."""
        now, lack = time.monotonic(), self._lack()
        if not (lack and self.is_sure):
            self._safe_at = now
        patience = EXPOSED_SECONDS if self._said else 6 * EXPOSED_SECONDS
        if self._said != "exposed" and now - self._safe_at > patience:
            self._said = "exposed"
            append_event(self._folder, "exposed", f"the job ends if this machine goes, until {lack}")
        is_safe = not lack and self.is_sure and self._is_recorded and all(link.outlasts for link in far)
        if self._said != "standby" and is_safe:
            self._said, host = "standby", self.link.name
            text = f"{host} stands by with a copy of the run, so the job can do without this machine"
            append_event(self._folder, "standby", text, host=host, place=self.place)

    def _outlast(self) -> None:
        self.armed = True
        for link in (self.link, *self._links):
            link.outlast(self._terms)
