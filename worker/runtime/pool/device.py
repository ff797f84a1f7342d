"""What a pool needs of a device. `cuda.py` has the real one, which needs neither PyTorch nor CuPy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from pscluster.common.model.tensors import Floats


class Block(NamedTuple):
    """Float32 values in some worker's device memory, as they are mapped in this process."""

    address: int
    values: int

    def part(self, span: slice) -> "Block":
        return Block(self.address + 4 * span.start, span.stop - span.start)


class SharedDevice(Protocol):
    """Makes, opens and sums blocks. One thread at a time calls it.

    Each call returns when the device has done its work, and raises OSError if it could not. A block's memory
    lives as long as any process has it mapped, so a worker's death never takes memory from under another.
    """

    def allocate(self, values: int) -> tuple[Block, int]:
        """Returns a block of zeros, and a descriptor by which others open it. The caller closes that."""

    def open(self, descriptor: int, values: int) -> Block: ...

    def free(self, block: Block) -> None: ...

    def upload(self, host: Floats, block: Block) -> None: ...

    def download(self, block: Block, host: Floats) -> None: ...

    def average(
        self, parts: Sequence[Block], scales: Sequence[float], targets: Sequence[Block]
    ) -> list[int] | None:
        """Sums the scaled parts in their order, and writes the sum to each target, which may be a part.

        Returns None if the sum is finite, and otherwise the indices of the parts that were not.
        """


class Pooling(NamedTuple):
    """What a worker brings to its job if it can be in a pool."""

    device: SharedDevice
    vacate: Callable[[], None]
    """It is called before this worker's block is freed, and must wait until the GPU is done with that."""
