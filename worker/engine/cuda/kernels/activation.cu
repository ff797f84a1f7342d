// Constants: the type T; a matrix of COLUMNS; V values a thread; blocks of LANES by DEPTH threads for sums.

constexpr int PACKS = COLUMNS / V;

KERNEL bias_relu(Long count, const T* x, const float* bias, Long relu, T* y) {
    ITEM(i, count);
    float values[V];
    load<V>(x + i * V, values);
    for (int k = 0; k < V; ++k) {
        if (bias) values[k] += bias[i % PACKS * V + k];
        if (relu && values[k] < 0) values[k] = 0;
    }
    store<V>(values, y + i * V);
}

KERNEL relu_gradient(Long count, const T* dy, const T* y, T* dx) {
    ITEM(i, count);
    float values[V], outputs[V];
    load<V>(dy + i * V, values);
    load<V>(y + i * V, outputs);
    for (int k = 0; k < V; ++k) values[k] *= outputs[k] > 0;
    store<V>(values, dx + i * V);
}

// The first row of the block's threads gets the sums of all its rows.
INLINE void sum_down(float* sums) {
    __shared__ float parts[DEPTH][LANES * V];
    __syncthreads();
    for (int k = 0; k < V; ++k) parts[threadIdx.y][threadIdx.x * V + k] = sums[k];
    for (int rows = DEPTH; rows > 1; rows = (rows + 1) / 2) {
        const int partner = threadIdx.y + (rows + 1) / 2;
        __syncthreads();
        for (int k = 0; k < V && partner < rows; ++k)
            parts[threadIdx.y][threadIdx.x * V + k] += parts[partner][threadIdx.x * V + k];
    }
    for (int k = 0; k < V; ++k) sums[k] = parts[threadIdx.y][threadIdx.x * V + k];
}

// With `y`, the matrix is first zeroed where that is not positive, and written to `masked`. Each band of the
// grid leaves its sums in `partial`, and the last band to finish adds those up.
KERNEL column_sums(
    Long rows, const T* matrix, const T* y, T* masked, float* partial, unsigned* counters, float* out) {
    const int column = (blockIdx.x * LANES + threadIdx.x) * V;
    const bool writes = threadIdx.y == 0 && column < COLUMNS;
    float sums[V] = {};
    for (Long row = blockIdx.y * DEPTH + threadIdx.y; row < rows && column < COLUMNS; row += gridDim.y * DEPTH) {
        float values[V], outputs[V];
        load<V>(matrix + row * COLUMNS + column, values);
        if (y) {
            load<V>(y + row * COLUMNS + column, outputs);
            for (int k = 0; k < V; ++k) values[k] *= outputs[k] > 0;
            store<V>(values, masked + row * COLUMNS + column);
        }
        for (int k = 0; k < V; ++k) sums[k] += values[k];
    }
    if (!out) return;
    sum_down(sums);
    if (gridDim.y > 1) {
        for (int k = 0; k < V && writes; ++k) partial[blockIdx.y * COLUMNS + column + k] = sums[k];
        if (!comes_last(counters + blockIdx.x, gridDim.y)) return;
        for (int k = 0; k < V; ++k) sums[k] = 0;
#pragma unroll 4
        for (int band = threadIdx.y; band < gridDim.y && column < COLUMNS; band += DEPTH)
            for (int k = 0; k < V; ++k) sums[k] += __ldcg(partial + band * COLUMNS + column + k);
        sum_down(sums);
    }
    for (int k = 0; k < V && writes; ++k) out[column + k] = sums[k];
}
