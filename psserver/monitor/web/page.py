"""The dashboard as one file. The endpoint serves it, and with runs inside it is their report."""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from pscluster.common.stored.runfolder import json_safe

REPORT_FORMAT = 1
REPORT_MARK = '<meta name="generator" content="pscluster report'
"""Every report has this near its start, followed by its format."""
_MODULES = ("format", "axis", "chart", "curves", "tables", "summary", "stream", "dashboard")
"""They are joined into one script, so each comes after those that it imports, and no two share a name."""


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _code() -> dict[str, str]:
    script = "".join(re.sub(r"(?m)^import [^;]*;\n", "", _read(f"{name}.js")) for name in _MODULES)
    return {"script": script, "style": _read("dashboard.css")}


def content_policy(*, live: bool) -> str:
    """Returns a policy that lets only the page's own script and style run. A report may request nothing."""
    rules = ["default-src 'none'", "img-src data:", "base-uri 'none'", "form-action 'none'"]
    for kind, text in _code().items():
        rules.append(
            f"{kind}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        )
    return "; ".join([*rules, "connect-src 'self'"] if live else rules)


def page(runs: Sequence[dict[str, Any]] = ()) -> str:
    """Returns the report of these runs; or without any, the page that follows the endpoint's stream."""
    data = json.dumps(json_safe(runs), separators=(",", ":"))
    return Template(_read("index.html")).substitute(
        _code(),
        mark=f'{REPORT_MARK} {REPORT_FORMAT}">' if runs else "",
        policy=content_policy(live=not runs),
        runs=data.replace("<", "\\u003c"),  # So that no text can end the element that holds it.
    )
