"""Compiles the files in kernels/ for given constants. CuPy keeps the results on disk."""

import functools
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from pscluster.worker.engine.base.shapes import BF16, Array

WARP, BLOCK = 32, 256

_TYPES = {np.float32: "float", BF16: "Bf16", np.uint8: "Byte", np.int32: "int", np.int64: "Long"}


class Kernels:
    """One file's kernels. `wide` makes their indices 64 bits wide. A constant may be a dtype, or C text."""

    def __init__(self, file: str, wide: bool, constants: Sequence[tuple[str, Any]]) -> None:
        folder = files("pscluster.worker.engine.cuda") / "kernels"
        lines = [f"typedef {'long long' if wide else 'unsigned'} Index;", (folder / "common.cuh").read_text()]
        for name, value in constants:
            if isinstance(value, np.dtype):
                lines.append(f"typedef {_TYPES[value.type]} {name};")
            elif isinstance(value, str):
                lines.append(f"#define {name} {value}")
            else:
                lines.append(f"constexpr {'int' if abs(value) < 2**31 else 'Long'} {name} = {int(value)};")
        source = "\n".join([*lines, (folder / f"{file}.cu").read_text()])
        # Without fused multiply-adds, an update rounds as the servers' does.
        options = ("--std=c++17", *(("--fmad=false",) if file == "update" else ()))
        self.get = functools.cache(cupy.RawModule(code=source, options=options).get_function)

    def each(self, name: str, count: int, *arguments: object) -> None:
        """Launches a thread for each of `count` items, and passes `count` first.

        A Python int passes as 64 bits.
        """
        self.get(name)((-(-count // BLOCK),), (BLOCK,), (count, *arguments))


_compiled = functools.cache(Kernels)


def kernels(file: str, *arrays: Array, **constants: Any) -> Kernels:
    """Returns a file's kernels, compiled for these constants.

    `arrays` are the largest that they will index.
    """
    return _compiled(file, any(array.size >= 2**31 - 2**20 for array in arrays), tuple(constants.items()))


def pack_width(length: int, *arrays: Array | None) -> int:
    """Returns the most values, up to 16 bytes of the narrowest type, in which all of these can be read."""
    given = [array for array in arrays if array is not None]
    width = min(8, 16 // min(array.itemsize for array in given))
    while length % width or any(array.data.ptr % min(16, width * array.itemsize) for array in given):
        width //= 2
    return width
