"""Refuses a start or a version of a framework with which an adapter could not give one process's model."""

import functools
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from pscluster.common.errors import InputError


@functools.cache
def _end_plainly() -> None:
    """Where no job runs the script, a refusal must still end it with its message and status 2."""
    earlier = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if not isinstance(error, InputError):
            return earlier(kind, error, traceback)
        print(f"pscluster: {error}", file=sys.stderr)
        raise SystemExit(2)

    sys.excepthook = excepthook


def refuse_other_launchers() -> None:
    """Comes first in every adapter. torchrun, `accelerate launch` and `deepspeed` all set these variables."""
    _end_plainly()
    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("LOCAL_RANK", -1)) >= 0:
        raise InputError(
            "this script was started by torchrun, accelerate launch or deepspeed (LOCAL_RANK is set), and "
            "pscluster starts its own workers. Run `ps-launch SCRIPT -- ARGS`, or `python SCRIPT ARGS` alone"
        )


def check_hooks(package: str, version: str, hooks: Mapping[tuple[Any, str], str], tested: str) -> None:
    """Raises InputError if a private name that the adapter relies on is gone, or takes other arguments.

    `hooks` maps a class or an object and a name to the arguments that must lead its list, as in
    "model, trial". They are empty for a name that only has to exist. `tested` is a requirement that works.
    """
    for (owner, name), wanted in hooks.items():
        found = getattr(owner, name, check_hooks)
        names = list(inspect.signature(found).parameters) if wanted and callable(found) else []
        if found is check_hooks or not f"{', '.join(n for n in names if n != 'self')}, ".startswith(
            f"{wanted}, " if wanted else ""
        ):
            kind = owner if isinstance(owner, type) else type(owner)
            raise InputError(
                f"pscluster cannot work with {package} {version}, whose {kind.__name__}.{name} is not what "
                f"it knows. Upgrade pscluster, or run: pip install '{tested}'"
            )
