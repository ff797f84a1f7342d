"""The files of a run's folder, and how they are written so that a crash leaves none half done."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pscluster.common.errors import InputError

FORMAT = 1
"""The format of the folder as a whole, which `result.json` states."""
DATA_FORMAT = 1

_START_EVENT = rb'\{"time": [0-9.]+, "kind": "start", .*"job_id": '
_STORED_DATA = rb'\{\s*"format": ?[0-9]+,\s*"data"'
_RESOLVED_JOB = rb"(?s).*\n  stall_timeout: .*\n  recovery_timeout: .*\n  step_timeout: .*\ncheckpoint:"


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a file beside `path`, which takes that name once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")  # Containers repeat process ids.
    try:
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    write_whole(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def set_aside(path: Path) -> Path:
    """Renames it to NAME.old, or to NAME.old2 and so on, and returns the new path."""
    names = (path.with_name(f"{path.name}.old{n if n > 1 else ''}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def json_safe(value: Any) -> Any:
    """Returns the value with None for each NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_line(path: Path, record: dict[str, Any]) -> None:
    """Appends a line of JSON. On a full disk the line is lost, and the job goes on."""
    with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(json_safe(record)) + "\n")


def parse_lines(data: bytes) -> Iterator[dict[str, Any]]:
    """Parses lines of JSON, and passes over one that a crash or a full disk cut short."""
    for line in data.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                yield record


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    return parse_lines(path.read_bytes() if path.is_file() else b"")


def _begins_with(path: Path, pattern: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(re.match(pattern, file.read(1 << 20)))
    return False


class _File:
    """A path within a `RunFolder`, wherever that is at the moment."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self._name


class RunFolder:
    """Knows where each file of a run lies. The launcher and the coordinator both go through it."""

    marker = _File(".pscluster-run")
    """An empty file. The job that runs in the folder holds a lock on it."""
    record = _File(".attach.json")
    """It is there while the job may be running on other hosts, even without its launcher."""
    job = _File("job.yaml")
    data = _File("data.json")
    status_url = _File("status_url")
    model = _File("model.safetensors")
    result = _File("result.json")
    last_status = _File("status.json")
    report = _File("report.html")
    events = _File("events.jsonl")
    metrics = _File("metrics.jsonl")
    checkpoints = _File("checkpoints")
    logs = _File("logs")
    outputs = _File("outputs")
    tensorboard = _File("tensorboard")
    before_resume = _File(".before-resume")
    """While a resumed job runs, this folder has the files that described the run before."""

    def __init__(self, path: Path | str, link: str = "") -> None:
        """`link` is what `follow` has returned, in this process or in another of this machine."""
        self._path, self._link = Path(path), link

    def follow(self) -> str:
        """From now on, `path` goes along if the folder is renamed. Returns a link that always leads there."""
        descriptor = os.open(self._path, os.O_RDONLY | os.O_CLOEXEC)
        self._link = f"/proc/{os.getpid()}/fd/{descriptor}"
        return self._link

    @property
    def path(self) -> Path:
        with contextlib.suppress(OSError):
            exists = self._link and os.stat(self._link).st_nlink
            if exists and not (self._path.exists() and self._path.samefile(self._link)):
                self._path = Path(os.readlink(self._link))
        return self._path

    def is_run(self) -> bool:
        """Returns whether a run made this folder.

        File names do not tell: a user's project may have a job.yaml, a data.json, logs and checkpoints too.
        A copy may have left some files behind, so there are several signs.
        """
        if os.path.exists(self.marker) or _begins_with(self.events, _START_EVENT):
            return True
        trained = self.has_data() or any(self.checkpoints.glob("step-*/manifest.json"))
        return trained and _begins_with(self.job, _RESOLVED_JOB)

    def has_data(self) -> bool:
        """Whether its data.json is a run's."""
        return _begins_with(self.data, _STORED_DATA)

    def cannot_write(self, error: OSError) -> InputError:
        return InputError(
            f"cannot write to {self.path}: {error.strerror}; make room, or choose another --out"
        )

    def write_data(self, data: str) -> None:
        """Stores the data's description as JSON. It is empty unless the data was checked in one place."""
        if data:
            write_atomically(self.data, f'{{"format": {DATA_FORMAT}, "data": {data}}}\n')

    def read_result(self) -> dict[str, Any] | None:
        try:
            result = json.loads(self.result.read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        return result if isinstance(result, dict) else None

    def write_result(
        self,
        state: str,
        steps: int,
        seconds: float,
        metrics: dict[str, Any],
        reason: str,
        choices: Sequence[dict[str, Any]] = (),
        traceback: str | None = None,
    ) -> None:
        result = {"format": FORMAT, "state": state, "steps": steps, "seconds": round(seconds, 3)}
        result |= {"metrics": json_safe(metrics), "reason": reason or None, "traceback": traceback}
        if choices:
            result["choices"] = choices
        write_atomically(self.result, json.dumps(result, indent=2) + "\n")

    def former_port(self) -> int:
        """Returns the port at which this run's status was last served, also before a resume; or else 0."""
        url = self.read_status_url() or RunFolder(self.before_resume).read_status_url()
        with contextlib.suppress(ValueError):
            return urlsplit(url or "").port or 0
        return 0

    def read_status_url(self) -> str | None:
        try:
            return self.status_url.read_text().strip() or None
        except (OSError, ValueError):
            return None
