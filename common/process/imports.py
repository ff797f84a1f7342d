"""Keeps the garbage collector out of large imports, where it takes a third of the time and frees nothing."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def never_collected() -> Iterator[None]:
    """Pauses the collector for the block, and then hides from it every object that exists.

    Later collections, the one at the process's exit among them, do not walk those objects. So a forked child
    does not copy their pages either.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
