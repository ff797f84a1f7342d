"""What the module of a codec has to define. `bf16.py` is the shortest example.

A codec only says how one run is packed: at most 512 values of one tensor. Everything else is shared, such as
cutting chunks into runs, error feedback, and the tensors that go exactly.
"""

from typing import Any, Protocol

from numba import types

from pscluster.common.jit import c_function

_POINTER = types.CPointer(types.float32)

packer = c_function(types.void(_POINTER, types.intp, _POINTER))
adder = c_function(types.void(_POINTER, types.intp, types.float32, _POINTER, _POINTER))


class RunFormat(Protocol):
    """The names in a codec's module. A value that is not finite must stay so, or its step is not skipped."""

    SMALLEST: int
    """Tensors with fewer values go exactly."""

    pack: Any
    """A `@packer` function `(values, count, packed)`, which writes all `words(count)` words of `packed`.

    Its arrays are bare pointers. Zeros follow the `count` values, up to the next multiple of 16."""

    add: Any
    """An `@adder` function `(packed, count, scale, base, out)`, which sets out = base + scale * values.

    `out` may be `base`. It must get zeros behind the `count` values, up to the next multiple of 16."""

    CUDA: str
    """The device functions `pack` and `unpack`, which `kernels.cu` describes."""

    def words(self, count: int) -> int:
        """Returns how many 32-bit words a packed run takes: at most `count`, rounded up to 16."""
