"""Loops over [n, H, W, C] images. Each is compiled, or read from the cache, when it is first called.

Inner loops index flat arrays with unsigned numbers: a signed index may be negative, and Numba's
check for that keeps a loop from being vectorised. Windows arrive as plain tuples of `Window2d`'s fields.
"""

from typing import Literal

import numpy as np
import numpy.typing as npt
from numba import uint64

from pscluster.common.jit import jit
from pscluster.common.model.tensors import Floats
from pscluster.common.splitmix import GOLDEN, mix

Geometry = tuple[int, ...]
Indices = npt.NDArray[np.int32]

kernel = jit(error_model="numpy")
_mix = kernel(mix)


@kernel
def _taps(start: int, kernel: int, dilation: int, size: int) -> tuple[int, int]:
    """Returns the range of a window's taps that lie within the image."""
    return max(0, -(start // dilation)), min(kernel, -((start - size) // dilation))


@kernel
def move_patches(window: Geometry, image: Floats, patches: Floats, backward: Literal[True] | None) -> None:
    """Copies what each window position sees into `patches`; or, backward, adds them to where they came from.

    `patches` is [groups, n, out H, out W, kh * kw * depth]. Since None has a type of its own, Numba compiles
    each direction apart, without the other's branches.
    """
    kh, kw, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x = window
    _, height, width, channels = image.shape
    groups, n, out_height, out_width, _ = patches.shape
    depth = channels // groups
    pixels, cells = image.reshape(-1), patches.reshape(-1)
    if backward is None and (pad_y or pad_x):
        for j in range(cells.size):
            cells[uint64(j)] = 0
    patch = 0
    for group in range(groups):
        for i in range(n):
            for oy in range(out_height):
                top = oy * stride_y - pad_y
                first_row, last_row = _taps(top, kh, dilation_y, height)
                for ox in range(out_width):
                    left = ox * stride_x - pad_x
                    low, high = (0, kw) if not pad_x else _taps(left, kw, dilation_x, width)
                    # Without groups and dilation, a window's row is one run in memory.
                    runs, length = (
                        (1, (high - low) * depth) if groups * dilation_x == 1 else (high - low, depth)
                    )
                    for run in range(low, low + runs):
                        for ky in range(first_row, last_row):
                            pixel = (i * height + top + ky * dilation_y) * width + left + run * dilation_x
                            at, cell = pixel * channels + group * depth, patch + (ky * kw + run) * depth
                            for j in range(length):
                                if backward is None:
                                    cells[uint64(cell + j)] = pixels[uint64(at + j)]
                                else:
                                    pixels[uint64(at + j)] += cells[uint64(cell + j)]
                    patch += kh * kw * depth


@kernel
def gather_taps(window: Geometry, x: Floats, taps: Floats) -> None:
    """Writes the patches' transpose, [kh, kw, n, out H, out W]. It needs one channel, and stride_x 1."""
    kh, kw, stride_y, _, pad_y, pad_x, dilation_y, dilation_x = window
    n, height, width, _ = x.shape
    out_height, out_width = taps.shape[3:]
    source, target = x.reshape(-1), taps.reshape(-1)
    if pad_y or pad_x:
        for j in range(target.size):
            target[uint64(j)] = 0
    write = 0
    for ky in range(kh):
        for kx in range(kw):
            left = kx * dilation_x - pad_x
            low, high = max(0, -left), min(out_width, width - left)
            for i in range(n):
                for oy in range(out_height):
                    row = oy * stride_y + ky * dilation_y - pad_y
                    if 0 <= row < height:
                        read = (i * height + row) * width + left
                        for j in range(low, high):
                            target[uint64(write + j)] = source[uint64(read + j)]
                    write += out_width


@kernel
def finish_rows(y: Floats, bias: Floats, relu: bool) -> None:
    values = y.reshape(-1)
    for row in range(0, values.size, len(bias)):
        for c in range(len(bias)):
            value = values[uint64(row + c)] + bias[uint64(c)]
            values[uint64(row + c)] = np.float32(0) if relu & (value < 0) else value


@kernel
def max_pool(window: Geometry, x: Floats, y: Floats, winners: Indices) -> None:
    kh, kw, stride_y, stride_x, pad_y, pad_x = window
    n, height, width, channels = x.shape
    source, best, where = x.reshape(-1), y.reshape(-1), winners.reshape(-1)
    write = 0
    for i in range(n):
        for oy in range(y.shape[1]):
            top = oy * stride_y - pad_y
            for ox in range(y.shape[2]):
                left = ox * stride_x - pad_x
                for c in range(channels):
                    best[uint64(write + c)] = -np.inf
                    where[uint64(write + c)] = max(top, 0) * width + max(left, 0)
                for row in range(max(top, 0), min(top + kh, height)):
                    for column in range(max(left, 0), min(left + kw, width)):
                        pixel = np.int32(row * width + column)
                        read = (i * height * width + pixel) * channels
                        for c in range(channels):
                            at = uint64(write + c)
                            value, leader, place = source[uint64(read + c)], best[at], where[at]
                            # Pixels come in rising order, so max() can replace an unpredictable branch.
                            wins = (value > leader) | (value != value)
                            where[at] = max(place, np.int32(pixel * wins))
                            best[at] = value if wins else leader
                write += channels


@kernel
def max_pool_gradient(dy: Floats, winners: Indices, dx: Floats) -> None:
    """Adds each output's gradient to its winner's place in `dx`."""
    n, height, width, channels = dx.shape
    source, where, target = dy.reshape(-1), winners.reshape(-1), dx.reshape(-1)
    read = 0
    for i in range(n):
        image = i * height * width * channels
        for _ in range(dy.shape[1] * dy.shape[2]):
            for c in range(channels):
                at = uint64(read + c)
                target[uint64(image + where[at] * channels + c)] += source[at]
            read += channels


@kernel
def average_pool(
    window: Geometry, count_padding: bool, image: Floats, pooled: Floats, backward: bool
) -> None:
    """Adds each window's mean to `pooled`; or, backward, spreads `pooled` over the windows of `image`."""
    kh, kw, stride_y, stride_x, pad_y, pad_x = window
    n, height, width, channels = image.shape
    large, small = image.reshape(-1), pooled.reshape(-1)
    cell = 0
    for i in range(n):
        for oy in range(pooled.shape[1]):
            top = oy * stride_y - pad_y
            for ox in range(pooled.shape[2]):
                left = ox * stride_x - pad_x
                area = min(kh, height + pad_y - top) * min(kw, width + pad_x - left)
                if not count_padding:
                    area = (min(top + kh, height) - max(top, 0)) * (min(left + kw, width) - max(left, 0))
                share = np.float32(1 / area)
                for row in range(max(top, 0), min(top + kh, height)):
                    for column in range(max(left, 0), min(left + kw, width)):
                        pixel = ((i * height + row) * width + column) * channels
                        if backward:
                            for c in range(channels):
                                large[uint64(pixel + c)] += share * small[uint64(cell + c)]
                        else:
                            for c in range(channels):
                                small[uint64(cell + c)] += share * large[uint64(pixel + c)]
                cell += channels


@kernel
def _sum_neighbours(padded: Floats, span: int, sums: Floats) -> None:
    for c in range(len(sums)):
        sums[uint64(c)] = padded[uint64(c)]
    for offset in range(1, span):
        for c in range(len(sums)):
            sums[uint64(c)] += padded[uint64(c + offset)]


@kernel
def lrn_bases(before: int, after: int, gain: np.float32, k: np.float32, image: Floats, bases: Floats) -> None:
    channels = image.shape[-1]
    source, target = image.reshape(-1), bases.reshape(-1)
    padded, sums = np.zeros(before + channels + after, np.float32), np.zeros(channels, np.float32)
    for pixel in range(0, source.size, channels):
        for c in range(channels):
            padded[uint64(before + c)] = source[uint64(pixel + c)] * source[uint64(pixel + c)]
        _sum_neighbours(padded, before + after + 1, sums)
        for c in range(channels):
            target[uint64(pixel + c)] = k + gain * sums[uint64(c)]


@kernel
def lrn_gradient(
    before: int, after: int, factor: np.float32, image: Floats, given: Floats, bases: Floats, out: Floats
) -> None:
    """Finishes the gradient in `out`, which comes with the bases' powers.

    A channel affects those whose window holds it, so `before` and `after` change places.
    """
    channels = image.shape[-1]
    x, dy, base, dx = image.reshape(-1), given.reshape(-1), bases.reshape(-1), out.reshape(-1)
    padded, sums = np.zeros(after + channels + before, np.float32), np.zeros(channels, np.float32)
    for pixel in range(0, x.size, channels):
        for c in range(channels):
            at = uint64(pixel + c)
            dx[at] *= dy[at]
            padded[uint64(after + c)] = dx[at] * x[at] / base[at]
        _sum_neighbours(padded, before + after + 1, sums)
        for c in range(channels):
            dx[uint64(pixel + c)] += factor * x[uint64(pixel + c)] * sums[uint64(c)]


@kernel
def sum_rows(rows: Floats, indices: npt.NDArray[np.int64], table: Floats) -> None:
    for i in range(len(indices)):
        if 0 <= indices[i] < len(table):
            target, source = table[indices[i]], rows[i]
            for j in range(len(source)):
                target[uint64(j)] += source[uint64(j)]


@kernel
def dropout(x: Floats, y: Floats, key: np.uint64, first: int, threshold: np.uint64, gain: np.float32) -> None:
    n, pixels, channels = x.shape
    for i in range(n):
        sample_key = _mix(key + uint64(first + i) * GOLDEN)
        for pixel in range(pixels):
            for c in range(channels):
                kept = _mix(sample_key + uint64(c * pixels + pixel) * GOLDEN) >= threshold
                y[i, pixel, c] = x[i, pixel, c] * (gain * np.float32(kept))
