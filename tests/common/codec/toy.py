"""A codec for CPUs that the product does not have: a run is one scale, and a byte for each value."""

import numpy as np
from numba import carray

from pscluster.common.codec.format import adder, packer

SMALLEST = 0


def words(count):
    return 1 + -(-count // 4)


@packer
def pack(values, count, packed):
    levels, packed[0] = carray(packed, 1 + (count + 3) // 4)[1:].view(np.int8), 0
    for index in range(count):
        packed[0] = np.maximum(packed[0], abs(values[index]) / 127)
    for index in range(len(levels)):
        levels[index] = round(values[index] / packed[0]) if packed[0] > 0 else 0


@adder
def add(packed, count, scale, base, out):
    levels = carray(packed, 1 + (count + 3) // 4)[1:].view(np.int8)
    for index in range((count + 15) // 16 * 16):
        out[index] = base[index] + scale * packed[0] * levels[index] if index < count else 0
