"""How a data set holds one of the net's inputs, and what turns a stored sample into what the net sees."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

DATA, LABEL = "data", "label"
TRAIN, TEST = "train", "test"


class Input(NamedTuple):
    """One of the net's inputs, as its layers see it."""

    shape: tuple[int, ...]
    integer: bool = False


@dataclass(frozen=True, eq=False)
class Form:
    """The net gets `mirror(crop((stored - mean) * gain))`, worked out on its own device.

    So uint8 pixels cross the bus as they are. An int64 input is passed on unchanged.
    """

    stored: tuple[int, ...]
    """One sample's shape. An image is (channels, height, width)."""
    dtype: type = np.float32
    """This is uint8, float32 or int64."""
    mean: NDArray[np.float32] | None = None
    gain: NDArray[np.float32] | None = None
    """Each has one value, or one for each channel of an image, or one for each stored value."""
    crop: tuple[int, int] | None = None
    corner: Literal["random", "centre", "top_left"] = "centre"
    mirror: bool = False
    """Whether half of the samples are mirrored, at random."""

    @property
    def input(self) -> Input:
        return Input((self.stored[0], *self.crop) if self.crop else self.stored, self.dtype is np.int64)

    @property
    def random(self) -> bool:
        return self.mirror or (self.crop is not None and self.corner == "random")

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored) * np.dtype(self.dtype).itemsize

    @property
    def slack(self) -> tuple[int, int]:
        """Returns the rows and the columns that the crop leaves out."""
        return (self.stored[1] - self.crop[0], self.stored[2] - self.crop[1]) if self.crop else (0, 0)

    @property
    def fixed_corner(self) -> tuple[int, int]:
        rows, columns = self.slack
        return (0, 0) if self.corner == "top_left" else (rows // 2, columns // 2)

    def spread(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns `mean` or `gain` as a view in the stored shape."""
        whole = values.size == math.prod(self.stored)
        shape = self.stored if whole else (-1, *[1] * (len(self.stored) - 1))
        return np.broadcast_to(values.reshape(shape), self.stored)

    def apply(self, stored: NDArray[Any], draws: NDArray[np.int64] | None = None) -> NDArray[Any]:
        """Returns the inputs as a new array. `draws` has each sample's top, left, and 1 if it is mirrored.

        Without it, a random crop is taken from the centre and nothing is mirrored.
        """
        x: NDArray[Any] = stored.astype(np.int64 if self.dtype is np.int64 else np.float32)
        if self.mean is not None:
            x -= self.spread(self.mean)
        if self.gain is not None:
            x *= self.gain if self.gain.size == 1 else self.spread(self.gain)
        if not (self.crop or self.mirror):
            return x
        _, height, width = self.input.shape
        out = np.empty((len(x), *self.input.shape), x.dtype)
        for i, (top, left, mirrored) in enumerate(
            [(*self.fixed_corner, 0)] * len(x) if draws is None else draws
        ):
            out[i] = x[i, :, top : top + height, left : left + width][..., :: -1 if mirrored else 1]
        return out
