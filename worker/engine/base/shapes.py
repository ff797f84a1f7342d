"""Shapes of samples and of sliding windows.

A sample is a vector (features,), a sequence (steps, features), an image (C, H, W), or has more axes.
Users and exported tensors see only that order. In device memory a batch of images is [n, H, W, C].
"""

from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Array = Any
"""A NumPy or CuPy array, whichever the device uses."""

BF16 = np.uint16
"""Stands for bfloat16, which only a GPU's own operations read."""


def stored_shape(n: int, sample: Shape) -> Shape:
    """Returns the shape in device memory of `n` samples."""
    return (n, *sample[1:], sample[0]) if len(sample) == 3 else (n, *sample)


def logical(batch: Array) -> Array:
    """Returns a view of a stored batch in the users' order of axes."""
    return batch.transpose(0, 3, 1, 2) if batch.ndim == 4 else batch


def is_reordered(sample: Shape) -> bool:
    """Tells whether a stored sample's values lie in another order than the users'."""
    return len(sample) == 3 and sample[0] > 1 and sample[1] * sample[2] > 1


def copy_in_order(source: Array, target: Array, sample: Shape) -> None:
    """Copies a batch's values, in the users' order, into `target`, whose samples have the shape `sample`.

    Whichever side lies in that order is reshaped without a copy.
    """
    if is_reordered(sample):
        logical(target)[...] = logical(source).reshape(logical(target).shape)
    else:
        target.reshape(logical(source).shape)[...] = logical(source)


def describe(shape: Shape) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


class Window2d(NamedTuple):
    """How a convolution's or a pool's window moves over an image."""

    height: int
    width: int
    stride_y: int = 1
    stride_x: int = 1
    pad_y: int = 0
    pad_x: int = 0
    dilation_y: int = 1
    dilation_x: int = 1

    @property
    def reach(self) -> tuple[int, int]:
        return (self.height - 1) * self.dilation_y + 1, (self.width - 1) * self.dilation_x + 1

    def positions(self, height: int, width: int, *, ceil: bool = False) -> tuple[int, int]:
        """Returns the output's height and width by PyTorch's rule: below 1 where the window does not fit."""
        return (
            _positions(height, self.reach[0], self.stride_y, self.pad_y, ceil),
            _positions(width, self.reach[1], self.stride_x, self.pad_x, ceil),
        )


def _positions(size: int, kernel: int, stride: int, pad: int, ceil: bool) -> int:
    span = size + 2 * pad - kernel
    if not ceil:
        return span // stride + 1
    count = -(-span // stride) + 1
    starts_past_the_image = (count - 1) * stride >= size + pad
    return count - starts_past_the_image


class Normalization(NamedTuple):
    """y = x (k + gain S)^-beta, where S sums x^2 from `before` channels below to `after` above."""

    before: int
    after: int
    gain: float
    beta: float
    k: float
