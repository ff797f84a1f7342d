// What all codecs share on the GPU, in the format of runs.py. A warp takes one run, and keeps it in registers.
//
// The CUDA text of each codec defines two device functions:
//
//   void pack(const float (&x)[EACH], int count, int lane, float* packed, float (&sent)[EACH])
//       All lanes of a warp call it together. x[j] is value number j * WARP + lane of the run, or 0 behind its
//       end. It writes the packed run, and sets sent[j] to the value that a receiver gets for x[j].
//   float unpack(const float* packed, int i)
//       Returns value number i of a packed run, with the same bits as on the CPU.

enum { EXACT, BYTES, LOSSY };  // A lossy run's kind is LOSSY plus its codec's place in FORMATS.
constexpr int WARP = 32, EACH = 512 / WARP;
constexpr unsigned ALL = 0xffffffffu;

// Here start and word count from the beginning of the model.
struct Run { long long start, count, word, kind, tensor; };

__device__ int padded(int count) { return (count + 15) / 16 * 16; }

__device__ float warp_total(float value) {
    for (int half = WARP / 2; half; half /= 2) value += __shfl_xor_sync(ALL, value, half);
    return value;
}

// gpu.py replaces the next line by each codec's functions, in a namespace, and by the macro FOR_EACH_CODEC.
#error CODECS

extern "C" __global__ void encode(
        const Run* __restrict__ runs, long long first, long long stop, const float* __restrict__ absent,
        const float* __restrict__ gradient, float* __restrict__ residual, float* __restrict__ packed) {
    const long long row = first + ((long long)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (row >= stop) return;
    const Run run = runs[row];
    const int lane = threadIdx.x % WARP, count = run.count;
    const bool lossy = run.kind >= LOSSY;
    const int present = lossy && absent[run.tensor] ? 0 : count;
    gradient += run.start, residual += run.start, packed += run.word;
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
        for (int j = 0; j < EACH; j++)
            if (j * WARP + lane < present) residual[j * WARP + lane] = x[j] - sent[j];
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
#define ADD(number, codec) if (run.kind == LOSSY + number) weights[i] += codec::unpack(packed, i); else
        FOR_EACH_CODEC(ADD)
        weights[i] = run.kind == BYTES ? ((const unsigned char*)packed)[i] : packed[i];
    }
}
