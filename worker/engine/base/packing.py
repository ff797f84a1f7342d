"""Convolutions over few channels, recast so that tensor cores can run them.

Blocks of pixels are unfolded into the channels of one pixel, and the filters are packed to match.
"""

from typing import NamedTuple

from pscluster.worker.engine.base.shapes import Shape, Window2d

ALIGNMENT = 8
"""Tensor cores read channels in whole 16-byte words."""
FEW_CHANNELS = 4
MAX_UNFOLDED = 128
SMALL_SAMPLE = 1 << 16
"""If a sample has at most this many values, it is unfolded where cuDNN would pad the channels by itself."""


class ConvPacking(NamedTuple):
    """How one convolution's pixels are unfolded and its filters packed."""

    window: Window2d
    """The layer's own window."""
    depth: int
    """The channels that one filter reads."""
    block: tuple[int, int] = (1, 1)

    @property
    def unfolds(self) -> bool:
        return self.block != (1, 1)

    @property
    def channels(self) -> int:
        """Counts a packed filter's channels: a block's rows, columns and channels in order, then zeros."""
        values = self.block[0] * self.block[1] * self.depth
        return -(-values // ALIGNMENT) * ALIGNMENT if self.unfolds else values

    @property
    def packed_window(self) -> Window2d:
        """Returns how the packed filters move over the unfolded image."""
        if not self.unfolds:
            return self.window
        return Window2d(-(-self.window.height // self.block[0]), -(-self.window.width // self.block[1]))

    def filters_shape(self, filters: int) -> Shape:
        return (filters, *self.packed_window[:2], self.channels)

    def unfolded_shape(self, n: int, positions: Shape) -> Shape:
        height, width = self.packed_window[:2]
        return (n, positions[0] + height - 1, positions[1] + width - 1, self.channels)


def choose_packing(window: Window2d, channels: int, groups: int, positions: int) -> ConvPacking:
    """Chooses for a GPU. A block is one stride, or the whole kernel, which leaves a matrix product."""
    plain = ConvPacking(window, channels // groups)
    height, width, stride_y, stride_x = window[:4]
    if groups > 1 or window.reach != window[:2]:
        return plain
    if channels > FEW_CHANNELS:
        small = channels % ALIGNMENT and positions * height * width * channels <= SMALL_SAMPLE
        return plain._replace(block=(height, width)) if small else plain
    blocks = [(height, width), (min(stride_y, height), width), (min(stride_y, height), min(stride_x, width))]
    fitting = (block for block in blocks if block[0] * block[1] * channels <= MAX_UNFOLDED)
    return plain._replace(block=next(fitting, (1, 1)))
