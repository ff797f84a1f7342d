"""The `bf16` codec: each value travels as the upper half of its float32, rounded to the nearest even."""

from typing import Any

from pscluster.common.codec import lanes as v
from pscluster.common.codec.format import adder, packer
from pscluster.common.model.plan import LINE

SMALLEST = 0


def words(count: int) -> int:
    return -(-count // LINE) * LINE // 2


@packer
def pack(values: Any, count: int, packed: Any) -> None:
    for group in range(v.groups(count)):
        v.store_halves(v.load(values, 0, group), packed, 0, group)


@adder
def add(packed: Any, count: int, scale: float, base: Any, out: Any) -> None:
    factor = v.spread(scale)
    for group in range(v.groups(count)):
        values = v.times(v.load_halves(packed, 0, group), factor)
        v.store(v.plus(v.load(base, 0, group), values), out, 0, group)


CUDA = r"""
__device__ void pack(const float (&x)[EACH], int count, int lane, float* packed, float (&sent)[EACH]) {
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        const unsigned bits = __float_as_uint(x[j]);
        const unsigned short half = x[j] != x[j] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        if (j * WARP + lane < padded(count)) ((unsigned short*)packed)[j * WARP + lane] = half;
        sent[j] = __uint_as_float((unsigned)half << 16);
    }
}

__device__ float unpack(const float* packed, int count, int i) {
    return __uint_as_float((unsigned)((const unsigned short*)packed)[i] << 16);
}
"""
