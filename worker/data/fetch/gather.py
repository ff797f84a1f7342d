"""Reads pieces of a file straight into their places, on several threads if they are large.

Unlike a mapping, this leaves no pages in the process, and a file that shrinks gives an error and no SIGBUS.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.host.limits import usable_cores
from pscluster.worker.data.fetch.files import reading

MAX_THREADS = 16
_COPY_THREADS = 8  # More only contend for the memory bus.
_THREAD_BYTES = 2 << 20
_WORTH_COMPILING = 256 << 20

cores = functools.cache(usable_cores)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="read")


def in_parts(count: int, work: Callable[[range], None], threads: int = MAX_THREADS) -> None:
    """Runs `work` on parts of range(count). All have ended when this returns or raises the first's error."""
    threads = max(min(threads, count, cores()), 1)
    parts = [range(count * i // threads, count * (i + 1) // threads) for i in range(threads)]
    others = [_pool().submit(work, part) for part in parts[1:]]
    try:
        work(parts[0])
    finally:
        wait(others)
    for other in others:
        other.result()


class File:
    """An open file that any thread may read. Its methods raise InputError."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        with reading(path):
            self.descriptor = os.open(path, os.O_RDONLY) if descriptor is None else descriptor
            weakref.finalize(self, os.close, self.descriptor)
            self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self.descriptor, size, offset) if offset + size <= self.size else b""
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        if len(data) < size:
            raise self.truncated(offset + size)
        return data

    def truncated(self, needed: int) -> InputError:
        found = os.fstat(self.descriptor).st_size
        return InputError(
            f"{self.path} is truncated: it has {found:,} bytes, and its contents reach to byte {needed:,}; "
            "get it again"
        )

    def expect(self, offset: int, size: int) -> None:
        """Asks the disk to fetch these bytes while earlier pieces are being looked at."""
        if hasattr(os, "posix_fadvise") and offset + size <= self.size:
            os.posix_fadvise(self.descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def gather(self, offsets: NDArray[np.int64], out: NDArray[Any]) -> None:
        """Fills each row of the C-contiguous `out` from its offset."""
        if not len(offsets):
            return
        assert out.flags.c_contiguous and len(out) == len(offsets)
        rows = out.reshape(len(offsets), -1).view(np.uint8)
        compiled: Any = None
        # A loop in Python takes the GIL from the training thread at every row. Loading Numba takes longer
        # than reading a small set once.
        if len(offsets) > 1 and (self.size > _WORTH_COMPILING or "numba" in sys.modules):
            from pscluster.worker.data.fetch.gather_kernel import read_rows

            compiled = read_rows

        def work(part: range) -> None:
            own = slice(part.start, part.stop)
            done = compiled(self.descriptor, offsets[own], rows[own]) if compiled else 0
            with reading(self.path):
                for row, offset in zip(rows[own][done:], offsets[own][done:].tolist(), strict=True):
                    if os.preadv(self.descriptor, [row], offset) < len(row):
                        raise self.truncated(offset + len(row))

        in_parts(len(offsets), work, min(_COPY_THREADS, rows.size // _THREAD_BYTES))
