// The sum of an array's squares, in double. Each block leaves its part, and the host adds those up.

KERNEL squares(const float* values, Long count, double* partial) {
    __shared__ double sums[BLOCK];
    double sum = 0;
    for (Long i = (Long)blockIdx.x * BLOCK + threadIdx.x; i < count; i += (Long)gridDim.x * BLOCK)
        sum += (double)values[i] * values[i];
    sums[threadIdx.x] = sum;
    for (int half = BLOCK / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) partial[blockIdx.x] = sums[0];
}
