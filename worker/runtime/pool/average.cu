// A weighted sum of arrays that may lie on other GPUs. Each thread takes four values.

constexpr int MOST_PARTS = 64;

// `_Order` in cuda.py has the same fields.
struct Order {
    const float4* parts[MOST_PARTS];
    float4* targets[MOST_PARTS];
    float scales[MOST_PARTS];
    // One flag for each part that is not finite, and a last one for the sum.
    int* flags;
    long long quads;
    int part_count, target_count;
};

__device__ bool is_finite(float4 value) {
    return isfinite(value.x) && isfinite(value.y) && isfinite(value.z) && isfinite(value.w);
}

extern "C" __global__ void average(const Order order) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= order.quads) return;
    float4 sum = {0, 0, 0, 0};
    for (int part = 0; part < order.part_count; ++part) {
        const float4 value = order.parts[part][at];
        const float scale = order.scales[part];
        if (!is_finite(value)) order.flags[part] = 1;
        sum.x += scale * value.x;
        sum.y += scale * value.y;
        sum.z += scale * value.z;
        sum.w += scale * value.w;
    }
    if (!is_finite(sum)) order.flags[MOST_PARTS] = 1;
    for (int target = 0; target < order.target_count; ++target) order.targets[target][at] = sum;
}
