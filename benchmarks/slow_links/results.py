"""The measured figures, which results.json keeps with a line for each run."""

import fcntl
import json
from pathlib import Path

PATH = Path(__file__).with_name("results.json")
KEY = ("kind", "name", "link", "seed")


def load(path=PATH):
    return json.loads(path.read_text() or "[]") if path.exists() else []


def add(run, path=PATH):
    """Stores a run in place of an earlier one of the same case. Runs side by side may share the file."""
    run = json.loads(json.dumps(run), parse_float=lambda text: round(float(text), 4))
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        others = [own for own in load(path) if any(own.get(key) != run.get(key) for key in KEY)]
        lines = sorted(json.dumps(own) for own in [*others, run])
        path.write_text("[\n" + ",\n".join(lines) + "\n]\n")
    return run
