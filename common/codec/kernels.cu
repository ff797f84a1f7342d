// What all codecs share on the GPU, in the format of runs.py. A warp takes one run, and keeps it in registers.
//
// The CUDA text of each codec defines two device functions:
//
//   void pack(const float (&x)[EACH], int count, int lane, float* packed, float (&sent)[EACH])
//       All lanes of a warp call it together. x[j] is value number j * WARP + lane of the run, or 0 behind its
//       end. It writes the packed run, and sets sent[j] to the value that a receiver gets for x[j].
//   float unpack(const float* packed, int count, int i)
//       Returns value number i of a packed run, with the same bits as on the CPU.

enum { EXACT, BYTES, LOSSY };  // A lossy run's kind is LOSSY plus its codec's place in FORMATS.
constexpr int WARP = 32, EACH = 512 / WARP;
constexpr unsigned ALL = 0xffffffffu;
constexpr float NEGLIGIBLE = 1e-30f;

// Here start and word count from the beginning of the model.
struct Run { long long start, count, word, kind, tensor; };

__device__ int padded(int count) { return (count + 15) / 16 * 16; }

__device__ float warp_total(float value) {
    for (int half = WARP / 2; half; half /= 2) value += __shfl_xor_sync(ALL, value, half);
    return value;
}

// This and `inverse` give the same bits as those of lanes.py. Here the values are x[first..stop) of all lanes.
__device__ __forceinline__ float largest(const float (&x)[EACH], int first, int stop) {
    int bits = 0;
#pragma unroll
    for (int j = 0; j < EACH; j++)
        if (first <= j && j < stop) bits = max(bits, __float_as_int(x[j]) & 0x7fffffff);
    for (int half = WARP / 2; half; half /= 2) bits = max(bits, __shfl_xor_sync(ALL, bits, half));
    const float found = __int_as_float(min(bits, 0x7f800000));
    return found < NEGLIGIBLE ? 0.0f : found;
}

__device__ float inverse(float scale) { return scale ? __fdiv_rn(1.0f, scale) : 0.0f; }

// gpu.py replaces the next line by each codec's functions, in a namespace, and by the macro FOR_EACH_CODEC.
#error CODECS

// `left` gets the new residual, and may be `residual`.
extern "C" __global__ void encode(
        const Run* __restrict__ runs, long long first, long long stop, const float* __restrict__ absent,
        const float* __restrict__ gradient, const float* residual, float* left, float* __restrict__ packed) {
    const long long row = first + ((long long)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (row >= stop) return;
    const Run run = runs[row];
    const int lane = threadIdx.x % WARP, count = run.count;
    const bool lossy = run.kind >= LOSSY;
    const int present = lossy && absent[run.tensor] ? 0 : count;
    gradient += run.start, residual += run.start, left += run.start, packed += run.word;
    float x[EACH];
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        const int i = j * WARP + lane;
        x[j] = i < present ? gradient[i] + (lossy ? residual[i] : 0.0f) : 0.0f;
    }
    if (lossy) {
        float sent[EACH] = {};
#define PACK(number, codec) if (run.kind == LOSSY + number) codec::pack(x, count, lane, packed, sent);
        FOR_EACH_CODEC(PACK)
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            const int i = j * WARP + lane;
            if (i < count) left[i] = present ? x[j] - sent[j] : residual[i];
        }
        return;
    }
#pragma unroll
    for (int j = 0; j < EACH; j++) {
        const int i = j * WARP + lane;
        if (i >= padded(count)) continue;
        if (run.kind == EXACT) packed[i] = x[j];
        else ((unsigned char*)packed)[i] = x[j];
    }
}

// Gives the same bits as the CPU's `advance`.
extern "C" __global__ void advance(
        const Run* __restrict__ runs, long long first, long long stop, const float* __restrict__ packed,
        float* __restrict__ weights) {
    const long long row = first + ((long long)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (row >= stop) return;
    const Run run = runs[row];
    packed += run.word, weights += run.start;
    for (int i = threadIdx.x % WARP; i < run.count; i += WARP) {
#define ADD(number, codec) if (run.kind == LOSSY + number) weights[i] += codec::unpack(packed, run.count, i); else
        FOR_EACH_CODEC(ADD)
        weights[i] = run.kind == BYTES ? ((const unsigned char*)packed)[i] : packed[i];
    }
}
