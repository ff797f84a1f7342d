// What every kernel file starts with. A file is compiled once for each set of the constants that its first
// lines name; ../compiler.py defines them. ../../operations.py says what each operation does.
// Floats are never added atomically and every sum has a fixed order, so results do not vary from run to run.

typedef long long Long;
typedef unsigned long long Bits;
typedef unsigned char Byte;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define WARP 32
#define BLOCK 256

// Names the thread's item `i`, among `count`. Index is 32 bits wide wherever that is enough.
#define ITEM(i, count)                                      \
    const Index i = (Index)blockIdx.x * BLOCK + threadIdx.x; \
    if (i >= (Index)(count)) return

struct Bf16 {
    unsigned short bits;
};

INLINE float widen(float value) { return value; }
INLINE float widen(Byte value) { return value; }
INLINE float widen(Long value) { return value; }
INLINE float widen(Bf16 value) { return __uint_as_float((unsigned)value.bits << 16); }

INLINE void narrow(float value, float& out) { out = value; }
INLINE void narrow(float value, Long& out) { out = value; }
INLINE void narrow(float value, Bf16& out) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(value));
#else
    const unsigned bits = __float_as_uint(value);
    out.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// N neighbours that move in one access.
template <typename Item, int N>
struct alignas(sizeof(Item) * N < 16 ? sizeof(Item) * N : 16) Pack {
    Item at[N];
};

template <int N, typename Item>
INLINE void load(const Item* source, float* values) {
    const Pack<Item, N> pack = *(const Pack<Item, N>*)source;
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = widen(pack.at[k]);
}

template <int N, typename Item>
INLINE void store(const float* values, Item* target) {
    Pack<Item, N> pack;
#pragma unroll
    for (int k = 0; k < N; ++k) narrow(values[k], pack.at[k]);
    *(Pack<Item, N>*)target = pack;
}

template <typename Number>
INLINE Number warp_sum(Number value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// Every thread of a block of BLOCK gets the sum.
INLINE double block_sum(double value) {
    __shared__ double parts[BLOCK / WARP];
    value = warp_sum(value);
    __syncthreads();
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = value;
    __syncthreads();
    value = 0;
    for (int part = 0; part < BLOCK / WARP; ++part) value += parts[part];
    return value;
}

// Whether this is the last of `blocks` to get here, and so sees what all have written. It resets the counter.
INLINE bool comes_last(unsigned* counter, unsigned blocks) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) last = atomicInc(counter, blocks - 1) == blocks - 1;
    __syncthreads();
    __threadfence();
    return last;
}

// The same hash as in common/splitmix.py.
INLINE Bits hash(Bits key, Bits counter) {
    Bits bits = key + counter * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

// `key` is a call's: the step's key, and the first sample's place.
INLINE Bits sample_key(const Bits* key, Bits sample) { return hash(key[0], key[1] + sample); }
