// A matrix product so small that cuBLAS spends longer starting. Constants: the types T and To; the LANES
// that share one sum, 1 or WARP. Strides are counted in values.

KERNEL product(
    Long count, Long columns, Long depth, const T* a, Long a_down, Long a_across, const T* b, Long b_down,
    Long b_across, To* out, Long out_down) {
    ITEM(i, count);
    const Index row = i / LANES / (Index)columns, column = i / LANES % (Index)columns;
    float sum = 0;
#pragma unroll 8
    for (int k = i % LANES; k < depth; k += LANES)
        sum += widen(a[row * a_down + k * a_across]) * widen(b[k * b_down + column * b_across]);
    if (LANES > 1) sum = warp_sum(sum);
    if (i % LANES == 0) narrow(sum, out[row * out_down + column]);
}
