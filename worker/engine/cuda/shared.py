"""The engine's GPU as a pool uses it."""

import cupy
import numpy as np

from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.runtime.pool.cuda import CudaDevice
from pscluster.worker.runtime.pool.device import Block


class CupyDevice(CudaDevice):
    def __init__(self) -> None:
        major, _ = cupy.cuda.nvrtc.getVersion()  # This call also loads the compiler.
        super().__init__(0, str(major))

    def allocate(self, values: int) -> tuple[Block, int]:
        self.trim()
        return super().allocate(values)

    def trim(self) -> None:
        """Gives back the memory that CuPy keeps for arrays that are gone, once queued work has used it."""
        cupy.cuda.Device().synchronize()
        cupy.get_default_memory_pool().free_all_blocks()

    def array(self, block: Block) -> Array:
        """Returns a flat array on the block's memory, which it does not keep alive."""
        memory = cupy.cuda.UnownedMemory(block.address, 4 * block.values, self, 0)
        return cupy.ndarray((block.values,), np.float32, cupy.cuda.MemoryPointer(memory, 0))
