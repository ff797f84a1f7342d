// Tests a convolution's plan; see ../convolution.py. Constants: the type T.

KERNEL fill_with_whole_numbers(Long count, Bits key, T* values) {
    ITEM(i, count);
    narrow((float)((int)(hash(key, i) % 7) - 3), values[i]);
}

KERNEL find_fraction(Long count, const T* values, int* found) {
    ITEM(i, count);
    if (widen(values[i]) != rintf(widen(values[i]))) *found = 1;
}
