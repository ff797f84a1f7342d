// The norm and the maximum of many arrays. Each is summed in an order that depends only on its own length.

// measures.py has the same three numbers.
constexpr int MOST_ARRAYS = 240, PARTS = 128, THREADS = 256;

struct Arrays {
    struct {
        const float* values;
        long long count;
    } each[MOST_ARRAYS];
};

// A block takes one part of one array, and writes its sum of squares and its maximum.
extern "C" __global__ void measure(const Arrays arrays, float2* parts) {
    const float* values = arrays.each[blockIdx.x / PARTS].values;
    const long long count = arrays.each[blockIdx.x / PARTS].count;
    float squares = 0, most = -__int_as_float(0x7f800000);
#pragma unroll 8
    for (long long at = blockIdx.x % PARTS * THREADS + threadIdx.x; at < count; at += PARTS * THREADS) {
        const float value = values[at];
        squares = fmaf(value, value, squares);
        most = fmaxf(most, value);
    }
    for (int apart = 16; apart; apart /= 2) {
        squares += __shfl_down_sync(~0u, squares, apart);
        most = fmaxf(most, __shfl_down_sync(~0u, most, apart));
    }
    __shared__ float2 warps[THREADS / 32];
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = make_float2(squares, most);
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < THREADS / 32; ++warp) {
        squares += warps[warp].x;
        most = fmaxf(most, warps[warp].y);
    }
    parts[blockIdx.x] = make_float2(squares, most);
}

// A thread joins the parts of one array. All norms come first in `out`, and then all maxima.
extern "C" __global__ void join(const float2* parts, float* out, long long arrays) {
    const long long array = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (array >= arrays) return;
    double squares = 0;
    float most = parts[array * PARTS].y;
    for (int part = 0; part < PARTS; ++part) {
        const float2 own = parts[array * PARTS + part];
        squares += own.x;
        most = fmaxf(most, own.y);
    }
    out[array] = sqrt(squares);
    out[arrays + array] = most;
}
