"""Bilinear resizing in OpenCV's fixed-point arithmetic, so that a net sees the pixels that it saw in Caffe.

Pillow's unsmoothed form rounds down, which darkens an image by half a level.
"""

import functools

import numpy as np
from numpy.typing import NDArray

_ONE = 2048
Taps = tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.int32], NDArray[np.int32]]


def resize(pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resizes `pixels`, which are [H, W, C] like the result."""
    old_height, old_width, channels = pixels.shape
    left, right, of_left, of_right = _taps(old_width, width, channels)
    above, below, of_above, of_below = _taps(old_height, height, 1)
    lines = pixels.reshape(old_height, -1)

    def part(rows: NDArray[np.intp], share: NDArray[np.int32]) -> NDArray[np.int32]:
        own = lines[rows]
        mixed = own.take(left, axis=1) * of_left
        mixed += own.take(right, axis=1) * of_right
        mixed >>= 4
        mixed *= share[:, None]
        mixed >>= 16
        return mixed

    total = (part(above, of_above) + part(below, of_below) + 2) >> 2
    return total.astype(np.uint8).reshape(height, width, channels)


@functools.lru_cache(64)
def _taps(old: int, new: int, channels: int) -> Taps:
    """Returns, for each new value, its two neighbours among the old ones, and their shares of `_ONE`."""
    places = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    first = np.floor(places)
    sides = [np.clip(first.astype(np.intp) + step, 0, old - 1) for step in (0, 1)]
    before, after = ((side[:, None] * channels + np.arange(channels)).ravel() for side in sides)
    share = np.rint((places - first) * _ONE).astype(np.int32).repeat(channels)
    return before, after, _ONE - share, share
