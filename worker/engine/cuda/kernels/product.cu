// A matrix product so small that cuBLAS spends longer starting. Constants: the types T and To; the LANES
// that share one sum, 1 or WARP. Strides are counted in values.

constexpr int AT_ONCE = 8;  // Loads in flight: waiting for them is all of the time that it takes.

KERNEL product(
    Long count, Long columns, Long depth, const T* a, Long a_down, Long a_across, const T* b, Long b_down,
    Long b_across, To* out, Long out_down) {
    ITEM(i, count);
    const Index row = i / LANES / (Index)columns, column = i / LANES % (Index)columns;
    float sum = 0;
    a += row * a_down;
    b += column * b_across;
    for (int first = i % LANES; first < depth; first += AT_ONCE * LANES) {
        float left[AT_ONCE], right[AT_ONCE];
#pragma unroll
        for (int term = 0; term < AT_ONCE; ++term) {
            const int k = min(first + term * LANES, (int)depth - 1);
            left[term] = widen(a[k * a_across]);
            right[term] = widen(b[k * b_down]);
        }
#pragma unroll
        for (int term = 0; term < AT_ONCE; ++term) sum += first + term * LANES < depth ? left[term] * right[term] : 0;
    }
    if (LANES > 1) sum = warp_sum(sum);
    if (i % LANES == 0) narrow(sum, out[row * out_down + column]);
}
