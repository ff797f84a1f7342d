"""Remembers on disk which plan was fastest, so that later runs start sooner and round alike."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from pscluster.worker.data.fetch.cache import cache_folder, make_once

log = logging.getLogger(__name__)


def _path(question: object) -> Path:
    return cache_folder() / "plans" / hashlib.sha256(repr(question).encode()).hexdigest()[:32]


def recall(question: object) -> int | None:
    try:
        return int(_path(question).read_bytes())
    except (OSError, ValueError):
        return None


def decide_once(question: object, decide: Callable[[], int]) -> int:
    """Returns the stored choice, or else decides and stores it.

    Of the processes that share a GPU, one times the plans while the others wait, which also keeps the GPU
    quiet.
    """
    try:
        make_once(_path(question), lambda file: file.writelines([b"%d\n" % decide()]))
    except OSError as error:
        log.warning("cannot keep the choice of plans in %s (%s)", cache_folder(), error.strerror or error)
    found = recall(question)
    return decide() if found is None else found
