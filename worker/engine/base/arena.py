"""Named buffers that are reused from step to step."""

import math
from collections.abc import Hashable
from types import ModuleType

import numpy as np

from pscluster.worker.engine.base.shapes import Array, Shape


class Arena:
    """Owns one block for each name, so memory follows the largest request and not the number of shapes."""

    def __init__(self, xp: ModuleType) -> None:
        self._xp = xp
        self._blocks: dict[tuple[Hashable, type], Array] = {}

    def get(self, name: Hashable, shape: Shape, dtype: type = np.float32) -> Array:
        """Returns an uninitialised array. Asking again for the same name and shape gives the same memory."""
        size = math.prod(shape)
        block = self._blocks.get((name, dtype))
        if block is None or block.size < size:
            # CuPy's pool keeps outgrown blocks; growing by at least a quarter bounds their sum.
            capacity = size if block is None else max(size, block.size * 5 // 4)
            block = self._blocks[name, dtype] = self._xp.empty(capacity, dtype)
        return block[:size].reshape(shape)
