// Constants: the types From and To; a stored sample of C, H, W, cropped to OH, OW at TOP, LEFT or at RANDOM;
// MIRROR; MEANS and GAINS, the numbers of values in those arrays. A thread makes one pixel.

INLINE float pick(const float* values, Long count, int channel, Long offset) {
    return values[count == 1 ? 0 : count == C ? channel : offset];
}

INLINE void prepare(Long stored, const float*, const float*, int, Long, Long& out) { out = stored; }

template <typename Stored, typename Out>
INLINE void prepare(Stored stored, const float* mean, const float* gain, int channel, Long offset, Out& out) {
    float value = widen(stored);
    if (MEANS) value -= pick(mean, MEANS, channel, offset);
    if (GAINS) value *= pick(gain, GAINS, channel, offset);
    narrow(value, out);
}

KERNEL load_input(
    Long count, const From* table, const Long* rows, const Bits* key, const float* mean, const float* gain,
    To* out) {
    ITEM(i, count);
    const Index sample = i / (OH * OW), pixel = i % (OH * OW);
    int y = pixel / OW, x = pixel % OW, top = TOP, left = LEFT;
    const Bits own = RANDOM || MIRROR ? sample_key(key, sample) : 0;
    if (RANDOM) {
        top = (unsigned)(hash(own, 0) >> 32) % (H - OH + 1);
        left = (unsigned)(hash(own, 1) >> 32) % (W - OW + 1);
    }
    if (MIRROR && (hash(own, 2) >> 32) % 2) x = OW - 1 - x;
    const From* stored = table + rows[sample] * C * H * W;
    for (int c = 0; c < C; ++c) {
        const Long offset = ((Long)c * H + top + y) * W + left + x;
        prepare(stored[offset], mean, gain, c, offset, out[i * C + c]);
    }
}
