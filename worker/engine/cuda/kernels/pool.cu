// Constants: the types T and Winner; images of H, W, C, pooled to OH, OW by a window of KH, KW at strides
// SY, SX with padding PY, PX; COUNT_PADDING; V channels a thread. A winner is a place within its window.

constexpr int UNROLL = KH * KW <= 25 ? 5 : 1;

struct Place {
    Index sample;
    int y, x, channel;
};

INLINE Place locate(Index i, int height, int width) {
    const Index pixel = i / (C / V), row = pixel / width;
    return {row / height, (int)(row % height), (int)(pixel % width), (int)(i % (C / V) * V)};
}

INLINE int extent(int start, int kernel, int size, int pad) {
    return COUNT_PADDING ? min(start + kernel, size + pad) - start : min(start + kernel, size) - max(start, 0);
}

INLINE float divisor(int y, int x) { return extent(y * SY - PY, KH, H, PY) * extent(x * SX - PX, KW, W, PX); }

// Calls visit(place, offset) for each pixel of a window, in rising order.
template <typename Visit>
INLINE void each_pixel(Place at, Visit visit) {
#pragma unroll UNROLL
    for (int ky = 0; ky < KH; ++ky)
#pragma unroll UNROLL
        for (int kx = 0; kx < KW; ++kx) {
            const int y = at.y * SY - PY + ky, x = at.x * SX - PX + kx;
            if (y >= 0 && y < H && x >= 0 && x < W) visit(ky * KW + kx, ((at.sample * H + y) * W + x) * C + at.channel);
        }
}

// Calls visit(y, x, place, offset) for each window that holds a pixel.
template <typename Visit>
INLINE void each_window(Place at, Visit visit) {
#pragma unroll UNROLL
    for (int up = 0; up < min((KH + SY - 1) / SY, OH); ++up)
#pragma unroll UNROLL
        for (int back = 0; back < min((KW + SX - 1) / SX, OW); ++back) {
            const int y = min((at.y + PY) / SY, OH - 1) - up, x = min((at.x + PX) / SX, OW - 1) - back;
            const int ky = at.y + PY - y * SY, kx = at.x + PX - x * SX;
            if (y >= 0 && x >= 0 && ky < KH && kx < KW)
                visit(y, x, ky * KW + kx, ((at.sample * OH + y) * OW + x) * C + at.channel);
        }
}

KERNEL max_pool(Long count, const T* __restrict__ input, T* output, Winner* winners) {
    ITEM(i, count);
    float best[V] = {};
    Pack<Winner, V> places = {};
    bool first = true;
    each_pixel(locate(i, OH, OW), [&](int place, Index offset) {
        float values[V];
        load<V>(input + offset, values);
        for (int k = 0; k < V; ++k)
            if (first || values[k] > best[k] || values[k] != values[k]) {
                best[k] = values[k];
                places.at[k] = place;
            }
        first = false;
    });
    store<V>(best, output + i * V);
    *(Pack<Winner, V>*)(winners + i * V) = places;
}

KERNEL max_pool_gradient(Long count, const T* __restrict__ dy, const Winner* __restrict__ winners, T* dx) {
    ITEM(i, count);
    float sums[V] = {};
    each_window(locate(i, H, W), [&](int, int, int place, Index offset) {
        const Pack<Winner, V> places = *(const Pack<Winner, V>*)(winners + offset);
        float values[V];
        load<V>(dy + offset, values);
        for (int k = 0; k < V; ++k) sums[k] += places.at[k] == place ? values[k] : 0.0f;
    });
    store<V>(sums, dx + i * V);
}

KERNEL average_pool(Long count, const T* __restrict__ input, T* output) {
    ITEM(i, count);
    const Place at = locate(i, OH, OW);
    float sums[V] = {};
    each_pixel(at, [&](int, Index offset) {
        float values[V];
        load<V>(input + offset, values);
        for (int k = 0; k < V; ++k) sums[k] += values[k];
    });
    const float share = 1 / divisor(at.y, at.x);
    for (int k = 0; k < V; ++k) sums[k] *= share;
    store<V>(sums, output + i * V);
}

KERNEL average_pool_gradient(Long count, const T* __restrict__ dy, T* dx) {
    ITEM(i, count);
    float sums[V] = {};
    each_window(locate(i, H, W), [&](int y, int x, int, Index offset) {
        float values[V];
        load<V>(dy + offset, values);
        const float share = 1 / divisor(y, x);
        for (int k = 0; k < V; ++k) sums[k] += values[k] * share;
    });
    store<V>(sums, dx + i * V);
}
