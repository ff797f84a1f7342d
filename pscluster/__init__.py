"""Distributed training on parameter servers, with the result of one process."""

import importlib
from typing import TYPE_CHECKING, Any

from pscluster.common.errors import InputError, JobFailed

if TYPE_CHECKING:
    from pscluster.launching import in_job, launch
    from pscluster.worker.script.client import Client, Step

__version__ = "0.2.0"
__all__ = ["Client", "InputError", "JobFailed", "Step", "in_job", "launch"]


def __getattr__(name: str) -> Any:
    """Every command imports this package, and most of them need none of these."""
    if name in ("Client", "Step"):
        from pscluster.worker.script import client

        return getattr(client, name)
    if name in ("in_job", "launch"):
        from pscluster import launching

        return getattr(launching, name)
    if name in ("torch", "transformers", "lightning", "accelerate"):
        return importlib.import_module(f"pscluster.{name}")
    raise AttributeError(f"module 'pscluster' has no attribute {name!r}")
