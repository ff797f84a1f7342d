// Constants: the type T; C channels; a window from BEFORE channels below to AFTER above; V channels a thread.

constexpr int SPAN = BEFORE + AFTER, UNROLL = SPAN <= 16 ? 64 : 1;

// A thread's channels with REACH more on either side, in whole packs. Beyond the ends they are zeros.
template <int REACH>
struct Neighbours {
    static constexpr int PACKS = (REACH + V - 1) / V;
    float values[(2 * PACKS + 1) * V];

    INLINE Neighbours(const T* __restrict__ array, Index i) : values() {
        const int own = i % (C / V);
#pragma unroll UNROLL
        for (int pack = -PACKS; pack <= PACKS; ++pack)
            if (own + pack >= 0 && own + pack < C / V) load<V>(array + (i + pack) * V, values + (PACKS + pack) * V);
    }

    INLINE float operator[](int channel) const { return values[PACKS * V + channel]; }

    INLINE float log_base(int channel, float gain, float k) const {
        float sum = 0;
#pragma unroll UNROLL
        for (int other = channel - BEFORE; other <= channel + AFTER; ++other) sum += (*this)[other] * (*this)[other];
        return __log2f(k + gain * sum);
    }
};

KERNEL lrn(Long count, float gain, float beta, float k, const T* input, T* output) {
    ITEM(i, count);
    const Neighbours<BEFORE> x(input, i);
    float y[V];
#pragma unroll
    for (int c = 0; c < V; ++c) y[c] = x[c] * exp2f(-beta * x.log_base(c, gain, k));
    store<V>(y, output + i * V);
}

// A channel is felt by those whose window holds it, which mirrors an uneven window.
KERNEL lrn_gradient(Long count, float gain, float beta, float k, const T* input, const T* given, T* out) {
    ITEM(i, count);
    const Neighbours<SPAN> x(input, i);
    const Neighbours<BEFORE> dy(given, i);
    float terms[V + SPAN], dx[V];
#pragma unroll UNROLL
    for (int c = -AFTER; c < V + BEFORE; ++c) {
        const float log_base = x.log_base(c, gain, k);
        terms[c + AFTER] = dy[c] * x[c] * exp2f((-beta - 1) * log_base);
        if (c >= 0 && c < V) dx[c < 0 || c >= V ? 0 : c] = dy[c] * exp2f(-beta * log_base);
    }
#pragma unroll
    for (int c = 0; c < V; ++c) {
        float sum = 0;
#pragma unroll UNROLL
        for (int other = 0; other <= SPAN; ++other) sum += terms[c + other];
        dx[c] -= 2 * gain * beta * x[c] * sum;
    }
    store<V>(dx, out + i * V);
}
