"""The `int4` codec: each value travels as a multiple of its block's scale, from -7 to 7.

A block has only 64 values, since one large value rounds its small neighbours to 0. A packed run is the scale
of each block as a bfloat16, and then two words for each group of 16 values. Byte k of those has value k in
its lower half and value k + 8 in its upper half, each with 8 added.
"""

from typing import Any

import numpy as np

from pscluster.common.codec import lanes as v
from pscluster.common.codec.format import adder, packer
from pscluster.common.model.plan import LINE

SMALLEST = 1024
"""Smaller tensors go exactly: they would save little, and a bias suffers most."""
LEVELS, GROUPS_IN_A_BLOCK = 7, 4


def words(count: int) -> int:
    return -(-count // 128) + -(-count // LINE) * 2


@packer
def pack(values: Any, count: int, packed: Any) -> None:
    groups, blocks, codes = v.groups(count), (count + 63) // 64, (count + 127) // 128
    packed[codes - 1] = 0  # The scales may fill only half of their last word.
    # The scales come first, so that the processor works on several blocks while it waits for a division.
    for block in range(blocks):
        first = block * GROUPS_IN_A_BLOCK
        largest = v.largest(values, first, min(first + GROUPS_IN_A_BLOCK, groups))
        v.store_scale(largest / np.float32(LEVELS), packed, block)
    for block in range(blocks):
        first, inverse = block * GROUPS_IN_A_BLOCK, v.inverse(v.load_scale(packed, block))
        for group in range(first, min(first + GROUPS_IN_A_BLOCK, groups)):
            v.store_int4(v.times(v.load(values, 0, group), inverse), packed, codes, group)


@adder
def add(packed: Any, count: int, scale: float, base: Any, out: Any) -> None:
    codes = (count + 127) // 128
    for group in range(v.groups(count)):
        factor = v.spread(scale * v.load_scale(packed, group // GROUPS_IN_A_BLOCK))
        values = v.times(v.load_int4(packed, codes, group), factor)
        v.store(v.plus(v.load(base, 0, group), values), out, 0, group)


CUDA = r"""
__device__ void pack(const float (&x)[EACH], int count, int lane, float* packed, float (&sent)[EACH]) {
    const int scale_words = (count + 127) / 128;
    unsigned char* codes = (unsigned char*)(packed + scale_words);
#pragma unroll
    for (int block = 0; block < EACH / 2; block++) {
        const float exact = __fdiv_rn(largest(x, 2 * block, 2 * block + 2), 7.0f);
        const unsigned half = (__float_as_uint(exact) + 0xffff) >> 16;
        const float scale = __uint_as_float(half << 16), factor = inverse(scale);
        if (lane == 0 && block < 2 * scale_words) ((unsigned short*)packed)[block] = half;
#pragma unroll
        for (int j = 2 * block; j < 2 * block + 2; j++) {
            const int i = j * WARP + lane, code = __float2int_rn(__fmul_rn(x[j], factor));
            const int upper = __shfl_down_sync(ALL, code, 8);
            if (i % 16 < 8 && i < padded(count)) codes[i / 16 * 8 + i % 8] = (code + 8) | (upper + 8) << 4;
            sent[j] = __fmul_rn(code, scale);
        }
    }
}

__device__ float unpack(const float* packed, int count, int i) {
    const unsigned char* codes = (const unsigned char*)(packed + (count + 127) / 128);
    const int code = (codes[i / 16 * 8 + i % 8] >> i % 16 / 8 * 4 & 15) - 8;
    return __fmul_rn(code, __uint_as_float((unsigned)((const unsigned short*)packed)[i / 64] << 16));
}
"""
