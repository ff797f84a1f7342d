"""The one job that `ps-status` was asked about, wherever its coordinator is at the moment."""

import contextlib
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from pscluster.common.errors import EXIT_STATUS, InputError, JobFailed
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.status.client import Status, fetch_status, job_id_in, last_status, stream_status

ANSWER_SECONDS = 5.0
RETRY_SECONDS = 0.25
FIRST_ANSWER_SECONDS = 30.0
"""How long a watch waits for a job that it has not yet seen. Later it waits as long as the members do."""


class WatchedJob:
    """Finds the coordinator of the job that `ps-status` shows, and reads its status.

    A URL stands for the first job that answers there, and a folder for the job that writes to it.
    """

    def __init__(self, target: str) -> None:
        self._folder: RunFolder | None = None
        self._url: str | None = None
        self._job_id: str | None = None
        try:
            is_folder = bool(target) and Path(target).is_dir()
            if is_folder:
                self._folder = folder = RunFolder(target)
                if not (folder.is_run() or last_status(folder)):
                    raise InputError(f"{target} is not a run's folder; name the one that holds events.jsonl")
        except OSError as error:
            raise InputError(f"cannot read {target}: {error.strerror}") from None
        if not is_folder:
            self._url = _as_url(target)

    def now(self) -> Status:
        """Returns the job's status.

        Raises JobFailed if it has not ended and its coordinator does not answer.
        """
        try:
            return self._ended() or self._own(fetch_status(self._locate(), ANSWER_SECONDS))
        except OSError as error:
            if status := self._ended():
                return status
            raise JobFailed(self._silence(error)) from None

    def follow(self) -> Iterator[Status | str]:
        """Yields statuses up to the job's last, and a text for each silence.

        Raises JobFailed if one lasts.
        """
        patience, heard = FIRST_ANSWER_SECONDS, time.monotonic()
        while not (status := self._ended()):
            try:
                for status in map(self._own, stream_status(self._locate(), ANSWER_SECONDS)):
                    yield status
                    if status["state"] in EXIT_STATUS:
                        return
                    patience, heard = status.get("recovery_timeout", patience), time.monotonic()
            except OSError as error:
                if self._ended():
                    continue
                if isinstance(error, AnotherJob) and not self._folder:
                    raise JobFailed(self._silence(error)) from None
                if time.monotonic() - heard > patience:
                    raise JobFailed(f"gave up after {patience:g} s: {self._silence(error)}") from None
                yield self._silence(error)
                time.sleep(RETRY_SECONDS)
        yield status

    def _ended(self) -> Status | None:
        return last_status(self._folder) if self._folder else None

    def _locate(self) -> str:
        if self._folder:
            self._url, self._job_id = self._folder.read_status_url(), job_id_in(self._folder)
        if not self._url:
            raise OSError("none has started")
        return self._url

    def _own(self, status: Status) -> Status:
        if not self._folder:
            self._job_id = self._job_id or status["job_id"]
        if status["job_id"] != self._job_id:
            raise AnotherJob("another job has its port now")
        return status

    def _silence(self, error: OSError) -> str:
        place = f" at {self._url}" if self._url else ""
        text = f"the job's coordinator does not answer{place}: {error.strerror or error}"
        if self._folder:
            run = shlex.quote(str(self._folder.path))
            way_on = (
                f"--attach {run}` follows it" if self._folder.record.exists() else f"{run} --resume` goes on"
            )
            return (
                f"{text}. The job has left no result; see {self._folder.logs}. "
                f"`ps-status {run} --report` shows how far it came, and `ps-launch {way_on}"
            )
        return f"{text}. If the job has ended, name its folder instead"


class AnotherJob(OSError):
    """A different job answers at the URL."""


def _as_url(target: str) -> str:
    url = f"http://{target}" if re.fullmatch(r"[^/\s]+:\d+/?", target) else target
    if "://" not in url:
        raise InputError(f"{target!r} is neither a run's folder nor a URL such as http://127.0.0.1:8080")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url
    raise InputError(f"{target!r} is not a status URL; write http://HOST:PORT, as in the run's status_url")
