"""The loop of `File.gather`, without the GIL."""

from typing import Any

from numba import types

from pscluster.common.jit import jit

_pread = types.ExternalFunction("pread", types.intp(types.int32, types.uintp, types.uintp, types.int64))


@jit()
def read_rows(descriptor: int, offsets: Any, out: Any) -> int:
    """Returns how many rows were read before the first that failed or fell short."""
    size = out.shape[1]
    for row in range(len(offsets)):
        if _pread(descriptor, out[row].ctypes.data, size, offsets[row]) != size:
            return row
    return len(offsets)
