"""The `int8` codec: each value travels as a multiple of its run's scale, from -127 to 127.

A packed run is the scale as a float32, and a byte for each value.
"""

from typing import Any

import numpy as np

from pscluster.common.codec import lanes as v
from pscluster.common.codec.format import adder, packer
from pscluster.common.model.plan import LINE

SMALLEST = 1024
"""Smaller tensors go exactly, since they would save little."""
LEVELS = 127


def words(count: int) -> int:
    return 1 + -(-count // LINE) * LINE // 4


@packer
def pack(values: Any, count: int, packed: Any) -> None:
    packed[0] = scale = v.largest(values, 0, v.groups(count)) / np.float32(LEVELS)
    inverse = v.inverse(scale)
    for group in range(v.groups(count)):
        v.store_int8(v.times(v.load(values, 0, group), inverse), packed, 1, group)


@adder
def add(packed: Any, count: int, scale: float, base: Any, out: Any) -> None:
    factor = v.spread(scale * packed[0])
    for group in range(v.groups(count)):
        values = v.times(v.load_int8(packed, 1, group), factor)
        v.store(v.plus(v.load(base, 0, group), values), out, 0, group)


CUDA = r"""
__device__ void pack(const float (&x)[EACH], int count, int lane, float* packed, float (&sent)[EACH]) {
    const float scale = __fdiv_rn(largest(x, 0, EACH), 127.0f), factor = inverse(scale);
    if (lane == 0) packed[0] = scale;
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        const int code = __float2int_rn(__fmul_rn(x[j], factor));
        if (j * WARP + lane < padded(count)) ((signed char*)(packed + 1))[j * WARP + lane] = code;
        sent[j] = __fmul_rn(code, scale);
    }
}

__device__ float unpack(const float* packed, int count, int i) {
    return __fmul_rn(((const signed char*)(packed + 1))[i], packed[0]);
}
"""
