// Tests a convolution's plan; see ../convolution.py. Constants: the type T.

KERNEL fill_with_whole_numbers(Long count, Bits key, T* values) {
    ITEM(i, count);
    narrow((float)((int)(hash(key, i) % 7) - 3), values[i]);
}

KERNEL fill_with_halves(Long count, T* values) {
    ITEM(i, count);
    narrow(0.5f, values[i]);
}

// Notes whether there is a fraction, and a checksum. With `clamp`, that leaves out the large values, which
// bfloat16 rounds twice if the bias comes in a pass of its own.
KERNEL examine(Long count, Long clamp, const T* values, Bits* found) {
    const Index i = (Index)blockIdx.x * BLOCK + threadIdx.x;
    const float value = i < count ? widen(values[i]) : 0;
    if (value != rintf(value)) found[0] = 1;
    const double sum = block_sum(hash(i, (Long)(clamp ? fminf(fmaxf(value, -128), 128) : value)) >> 40);
    if (threadIdx.x == 0) atomicAdd(found + 1, (Bits)sum);
}
