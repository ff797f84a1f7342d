"""Reading a job's status and events from outside, as the launcher and `ps-status` do."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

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


def last_status(folder: RunFolder) -> Status | None:
    """Returns the status of a job that has ended, or None.

    The result overrules the stored status, which a crash leaves unwritten.
    """
    result = folder.read_result()
    if not result or not isinstance(result.get("state"), str):
        return None
    try:
        status = _checked(json.loads(folder.last_status.read_bytes()))
    except (OSError, ValueError):
        status = {"name": folder.path.absolute().name, "job_id": job_id_in(folder), "steps": None}
        status |= {"workers": [], "servers": [], "events": list(read_lines(folder.events))[-50:]}
    known = {key: result.get(key) for key in ("state", "reason", "seconds")}
    return status | known | {"step": result.get("steps") or 0, "metrics": result.get("metrics") or {}}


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
