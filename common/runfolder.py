"""The files of a run's folder, and how they are written so that a crash leaves none half done."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT = 1
"""Of the folder as a whole; `result.json` states it."""


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_line(path: Path, record: dict[str, Any]) -> None:
    """A full disk loses the line, and not the job."""
    with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(json_safe(record)) + "\n")


def parse_lines(data: bytes) -> Iterator[dict[str, Any]]:
    """Passes over a line that a crash or a full disk cut short."""
    for line in data.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                yield record


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    return parse_lines(path.read_bytes() if path.is_file() else b"")


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.job = self.path / "job.yaml"
        self.data = self.path / "data.json"
        self.status_url = self.path / "status_url"
        self.model = self.path / "model.safetensors"
        self.result = self.path / "result.json"
        self.last_status = self.path / "status.json"
        self.events = self.path / "events.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.tensorboard = self.path / "tensorboard"

    def read_result(self) -> dict[str, Any] | None:
        try:
            result = json.loads(self.result.read_bytes())
        except (OSError, ValueError):
            return None
        return result if isinstance(result, dict) else None

    def write_result(
        self, state: str, steps: int, seconds: float, metrics: dict[str, Any], reason: str
    ) -> None:
        result = {"format": FORMAT, "state": state, "steps": steps, "seconds": round(seconds, 3)}
        result |= {"metrics": json_safe(metrics), "reason": reason or None}
        write_atomically(self.result, json.dumps(result, indent=2) + "\n")

    def read_status_url(self) -> str | None:
        try:
            return self.status_url.read_text().strip() or None
        except (OSError, ValueError):
            return None
