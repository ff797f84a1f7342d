// Constants: the type T; a sample of PIXELS by C values.

KERNEL dropout(Long count, const Bits* key, Bits threshold, float gain, const T* input, T* output) {
    ITEM(i, count);
    const Index sample = i / (C * PIXELS), element = i % C * PIXELS + i / C % PIXELS;
    const bool kept = hash(sample_key(key, sample), element) >= threshold;
    narrow(widen(input[i]) * (kept ? gain : 0.0f), output[i]);
}

KERNEL uniform(Long count, const Bits* key, float* out) {
    ITEM(i, count);
    out[i] = ((hash(sample_key(key, i / (C * PIXELS)), i % (C * PIXELS)) >> 41) + 0.5f) / (1 << 23);
}
