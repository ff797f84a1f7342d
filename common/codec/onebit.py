"""The `onebit` codec: each value travels as its sign, and stands for the mean of the values with that sign.

A packed run is the mean of the values >= 0, the mean of the others, and a bit for each value: 1 if >= 0.
"""

from typing import Any

import numpy as np

from pscluster.common.codec import lanes as v
from pscluster.common.codec.format import adder, packer
from pscluster.common.model.plan import LINE

SMALLEST = 4096
"""Smaller tensors go exactly: they would save little, and a bias suffers most."""


def words(count: int) -> int:
    return 2 + -(-count // 32)


@v.inlined
def _mean(sums: Any, count: int) -> Any:
    mean = v.total(sums) / np.float32(max(count, 1))
    return np.float32(0) if abs(mean) < v.NEGLIGIBLE else mean


@packer
def pack(values: Any, count: int, packed: Any) -> None:
    zero = above = below = v.spread(0)
    negative = 0
    packed[1 + (v.groups(count) + 1) // 2] = 0  # The signs may fill only half of the last word.
    for group in range(v.groups(count)):
        some = v.load(values, 0, group)
        signs = v.not_negative(some)
        v.store_mask(signs, packed, 2, group)
        above = v.plus(above, v.choose(signs, some, zero))
        below = v.plus(below, v.choose(signs, zero, some))
        negative += v.clear_bits(signs)
    packed[0], packed[1] = _mean(above, count - negative), _mean(below, negative)


@adder
def add(packed: Any, count: int, scale: float, base: Any, out: Any) -> None:
    high, low = v.spread(scale * packed[0]), v.spread(scale * packed[1])
    for group in range(v.groups(count)):
        values = v.choose(v.load_mask(packed, 2, group), high, low)
        v.store(v.plus(v.load(base, 0, group), values), out, 0, group)
    for index in range(count, v.groups(count) * LINE):
        out[index] = 0


CUDA = r"""
__device__ float mean(float part, int count) {
    const float value = warp_total(part) / (count ? count : 1);
    return fabsf(value) < NEGLIGIBLE ? 0.0f : value;
}

__device__ void pack(const float (&x)[EACH], int count, int lane, float* packed, float (&sent)[EACH]) {
    float above = 0, below = 0;
    int negative = 0;
    unsigned own = 0;
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        const unsigned signs = __ballot_sync(ALL, x[j] >= 0);
        if (lane == j) own = signs;
        negative += __popc(~signs);
        if (x[j] >= 0) above += x[j]; else below += x[j];
    }
    const float high = mean(above, count - negative), low = mean(below, negative);
    if (lane < 2) packed[lane] = lane ? low : high;
    if (lane * WARP < count) ((unsigned*)packed)[2 + lane] = own;
#pragma unroll
    for (int j = 0; j < EACH; j++) sent[j] = x[j] >= 0 ? high : low;
}

__device__ float unpack(const float* packed, int count, int i) {
    return packed[!(((const unsigned*)packed)[2 + i / WARP] >> i % WARP & 1)];
}
"""
