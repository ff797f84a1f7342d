"""Reading a job's status and events from outside, as the launcher and `ps-status` do."""

import contextlib
import http.client
import json
from collections import deque
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from pscluster.common.errors import EXIT_STATUS
from pscluster.common.stored.checkpoint_format import list_checkpoints
from pscluster.common.stored.runfolder import RunFolder, parse_lines, read_lines

MAX_STATUS_BYTES = 16 << 20
_FOREIGN = "what answers there is no pscluster coordinator"
_SHAPE = {"state": str, "step": int, "job_id": str, "workers": list, "servers": list, "metrics": dict}

Status = dict[str, Any]


def _checked(status: object) -> Status:
    if not isinstance(status, dict) or not all(isinstance(status.get(k), t) for k, t in _SHAPE.items()):
        raise OSError(_FOREIGN)
    return status


@contextlib.contextmanager
def _get(url: str, route: str, seconds: float) -> Iterator[http.client.HTTPResponse]:
    """Goes straight to the coordinator, whatever proxy is configured. Every fault becomes an OSError."""
    try:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(parts.hostname or "", parts.port, timeout=seconds)) as connection:
            connection.request("GET", parts.path.rstrip("/").removesuffix("/status") + route)
            with connection.getresponse() as response:
                if response.status == http.client.FORBIDDEN:
                    raise OSError("it refuses this host name; use its IP address")
                if response.status != http.client.OK:
                    raise OSError(f"{_FOREIGN} (HTTP status {response.status})")
                yield response
    except (http.client.IncompleteRead, http.client.RemoteDisconnected):
        raise OSError("the connection was closed") from None
    except (http.client.HTTPException, ValueError, RecursionError):
        raise OSError(_FOREIGN) from None


def fetch_status(url: str, seconds: float) -> Status:
    """Returns the status at this URL, or raises OSError."""
    with _get(url, "/status", seconds) as response:
        return _checked(json.loads(response.read(MAX_STATUS_BYTES)))


def stream_status(url: str, seconds: float) -> Iterator[Status]:
    """Yields a status each second, and the job's last one.

    Raises OSError at the end, or after a silence of `seconds`.
    """
    with _get(url, "/stream", seconds) as response:
        while line := response.readline(MAX_STATUS_BYTES):
            if line.startswith(b"data:"):
                update = json.loads(line[5:])
                yield _checked(update.get("status") if isinstance(update, dict) else None)
    raise OSError("the connection was closed")


def job_id_in(folder: RunFolder) -> str | None:
    """Returns the id of the job that last ran in this folder.

    That tells the job from another one that has taken its port.
    """
    with contextlib.suppress(OSError):
        named = [event["job_id"] for event in read_lines(folder.events) if "job_id" in event]
        return named[-1] if named else None
    return None


class _Result(msgspec.Struct):
    """What a status takes from result.json."""

    state: str
    steps: int = 0
    seconds: float | None = None
    metrics: dict[str, float | None] = {}
    reason: str | None = None
    traceback: str | None = None


def stored_status(folder: RunFolder, member_state: str) -> Status:
    """Returns the status that the coordinator stored last, or a bare one if there is none.

    If the job was running then, what held only for that moment is left out, and its members get this state.
    """
    try:
        status = _checked(json.loads(folder.last_status.read_bytes()))
        lists = {key: status.get(key, []) for key in ("workers", "servers", "tables")}
        msgspec.convert(lists, dict[str, list[dict[str, Any]]])
    except (OSError, ValueError, RecursionError):
        status = {"name": folder.path.resolve().name, "job_id": job_id_in(folder), "state": "starting"}
        status |= {"step": 0, "steps": None, "workers": [], "servers": []}
    if status["state"] not in EXIT_STATUS:
        for member in (*status["workers"], *status["servers"]):
            member["state"] = member["state"] if member.get("state") in ("lost", "left") else member_state
        status |= {"limit": None, "waiting_for": None, "seconds_left": None}
        with contextlib.suppress(OSError):
            status["checkpoint_step"] = next((step for step, _ in list_checkpoints(folder.checkpoints)), None)
            status["events"] = [*deque(read_lines(folder.events), 50)]
    return status


def last_status(folder: RunFolder) -> Status | None:
    """Returns the status of a job that has ended, or None.

    The result overrules the stored status, which after a crash is not the last one.
    """
    try:
        result = msgspec.structs.asdict(msgspec.convert(folder.read_result(), _Result))
    except ValueError:
        return None
    result["step"] = result.pop("steps")
    return stored_status(folder, "stopped") | result


class EventTail:
    """Reads the events that are added to a run's folder from now on. It owns the position in the file."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._position = folder.events.stat().st_size if folder.events.exists() else 0

    def go_back_to(self, position: int) -> None:
        """Makes the next read begin no later than at this byte, as when the file has been replaced."""
        self._position = min(self._position, position)

    def read(self) -> list[dict[str, Any]]:
        try:
            with self._folder.events.open("rb") as file:
                file.seek(self._position)
                data = file.read()
        except OSError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._position += len(whole)
        return list(parse_lines(whole))
