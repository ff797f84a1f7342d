"""Whether a coordinator starts a run or serves one that is under way, and which folder it may write to.

A run has a random token, kept both in its ZooKeeper entry and in each folder that a coordinator of it uses.
A folder that is not empty is used only if it holds the token of the running job, or with `--resume`.
"""

import contextlib
import fcntl
import hashlib
import secrets
import time
from pathlib import Path

import msgspec

from pscluster.common.errors import InputError
from pscluster.common.registry.entry import Founding, JobEntry, JobEntryClient
from pscluster.common.spec.load import LoadedJob
from pscluster.common.stored.runfolder import RunFolder, write_atomically
from pscluster.deploy.launch.checked_job import CheckedJob
from pscluster.deploy.launch.folder import Lease, choose_folder, lock_folder
from pscluster.deploy.node.access import NotYet
from pscluster.deploy.options import NodeOptions
from pscluster.worker.data.inspect import stored_data

FOUNDER_SECONDS = 5.0
"""How long an entry with no session may be that of a coordinator which is about to stand for election."""
_OWN_KEYS = {"cluster": {"zookeeper", "address", "status_address", "status_port"}}
"""The coordinators of one job may differ in these."""


class Claim(msgspec.Struct, frozen=True):
    """A coordinator's decision: the run that it serves, and the folder that it writes to."""

    run: str
    out: str
    founder: bool
    taken_over: bool = False
    """Whether the folder already belongs to this run."""
    leaderless: bool = False
    """Whether the job's members are there, and its coordinator is not."""
    notices: list[str] = []
    data: str = ""
    """The data as the run in the folder knows it, as JSON. It is empty for a new run."""


def digests(job: LoadedJob, data: str) -> dict[str, str]:
    """Returns a digest of each section of the job, by which a standby is known to have the same job."""
    sections = job.spec.model_dump(mode="json", exclude=_OWN_KEYS)
    sections["data"] = [sections.get("data"), data]
    return {
        name: hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
        for name, value in sections.items()
    }


def _token_file(folder: RunFolder) -> Path:
    return folder.logs / ".run"


def _holds(folder: RunFolder, run: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return _token_file(folder).read_text() == run
    return False


class Claimant:
    """Works out a coordinator's `Claim`.

    `coordinate` repeats `decide` until it returns, which may change ZooKeeper but only looks at folders.
    """

    def __init__(self, job: CheckedJob, options: NodeOptions, job_id: str, needs: str) -> None:
        """`needs` is what a new run's entry tells the members about the memory that they need."""
        self._checked, self._job, self._job_id, self._needs = job, job.source, job_id, needs
        self._out, self._resume = options.out, options.resume
        self._digests = digests(job.source, job.data_json)
        self._new: Claim | None = None
        self._run = secrets.token_hex(16)
        self._since: dict[str, float] = {}

    def decide(self, clerk: JobEntryClient) -> Claim:
        entry = clerk.look()
        if entry is None:
            try:
                self._new = self._new or self._plan_new_run()
            except InputError:
                if clerk.look() is None:  # Or else the folder was just taken by this job's first coordinator.
                    raise
            else:
                clerk.found(Founding(self._run, self._new.out, self._digests, self._needs))
            entry = clerk.look()
        if entry is None:
            raise NotYet(f"the entry of job {self._job_id} keeps changing")
        founding = entry.founding
        if self._new and founding.run == self._run:
            return self._new
        folder = RunFolder((self._out or Path(founding.out)).absolute())
        own, alike = _holds(folder, founding.run), founding.digests == self._digests
        if own and alike and (entry.led or entry.attended or not entry.begun):
            known = stored_data(folder)
            return Claim(
                founding.run,
                str(folder.path),
                founder=False,
                taken_over=True,
                leaderless=entry.attended and not entry.led,
                data=msgspec.json.encode(known).decode() if known else "",
            )
        if entry.led or entry.attended:
            return self._serve_from_elsewhere(entry)
        if not (own and entry.begun):
            self._linger("founder", FOUNDER_SECONDS, "has an entry in ZooKeeper, and no coordinator yet")
        self._new = self._plan_new_run()  # The dead run's entry stays if this one is refused.
        clerk.remove()
        raise NotYet(f"an earlier run of job {self._job_id} is being cleared away")

    def _linger(self, key: str, seconds: float, reason: str) -> None:
        """Raises NotYet until `seconds` have passed since the first call with this key."""
        if time.monotonic() - self._since.setdefault(key, time.monotonic()) < seconds:
            raise NotYet(f"job {self._job_id} {reason}")

    def _plan_new_run(self) -> Claim:
        folder = choose_folder(self._job, self._out, self._resume)
        if not self._resume:
            return Claim(self._run, str(folder.path), founder=True)
        job = self._checked.resuming(folder)
        return Claim(
            self._run, str(folder.path), founder=True, notices=[*job.start_notices], data=job.data_json
        )

    def _serve_from_elsewhere(self, entry: JobEntry) -> Claim:
        founding = entry.founding
        try:
            if not founding.run:
                raise InputError(f"job {self._job_id} is run by ps-launch; choose another --job-name")
            if differing := [name for name, d in self._digests.items() if founding.digests.get(name) != d]:
                raise InputError(
                    f"job {self._job_id} is running with another `{'`, `'.join(differing)}`. A standby needs "
                    "the same JOB and options; for a job of its own, choose another --job-name"
                )
            if self._resume:
                raise InputError(
                    f"job {self._job_id} is running in {founding.out}. To stand by for it, drop --resume; "
                    "to resume another run, choose another --job-name"
                )
            folder = choose_folder(self._job, self._out, False)
        except InputError:
            # The sessions of a job that was killed a moment ago have yet to expire.
            self._linger("expiry", self._job.spec.cluster.session_timeout + 1, "seems to be running")
            raise
        notice = (
            f"this coordinator does not share the job's folder ({founding.out}), so it knows none of the "
            f"checkpoints there; if it takes over, the job's files go to {folder.path}"
        )
        return Claim(
            founding.run, str(folder.path), founder=False, leaderless=not entry.led, notices=[notice]
        )


def occupy(claim: Claim, folder: RunFolder, job: LoadedJob, data: str, resume: bool) -> Lease | None:
    """Keeps other jobs out for as long as this process lives. A folder that is taken over has no lease."""
    if claim.taken_over:
        lock_folder(folder, shared=True)
        return None
    lease = Lease(folder, job, data, resume)
    try:
        fcntl.flock(lease.lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        write_atomically(_token_file(folder), claim.run)
    except OSError as error:
        lease.undo()
        raise folder.cannot_write(error) from None
    return lease
