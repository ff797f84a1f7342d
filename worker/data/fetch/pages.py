"""Tells the kernel how an array in a mapped file will be read. Arrays in memory are left alone."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Above this size a file may not fit in memory, and reading ahead of a random row only evicts others.
_NO_READ_AHEAD = 1 << 30


def release(array: NDArray[Any]) -> None:
    """Takes a mapped array's pages out of this process's memory. They return when they are next read."""
    if (mapping := _mapping(array)) is not None:
        mapping.madvise(mmap.MADV_DONTNEED)


def expect_random_reads(array: NDArray[Any]) -> None:
    if (mapping := _mapping(array)) is not None and len(mapping) > _NO_READ_AHEAD:
        mapping.madvise(mmap.MADV_RANDOM)


def _mapping(array: object) -> mmap.mmap | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, mmap.mmap) else None
