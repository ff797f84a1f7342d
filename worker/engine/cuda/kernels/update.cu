// An update rule on the GPU. `apply_rule` does the arithmetic, for two callers: `update_run`, which the host
// launches for each tensor, and `update`, which follows `judge` in a CUDA graph and needs no help from the host.
// Constants: the rule's STATES and COEFFICIENTS; its formula, as APPLY_RULE; its coefficients as a list of
// parameters, C_PARAMETERS, and of their names, C_NAMES; and SUMS, the number of a step's figures.

// Updates the four values from `i` on, perhaps in place. The state's rows lie `stride` values apart.
INLINE void apply_rule(
    Long i, const float* c, float factor, const float* weights, const float* gradient, const float* state,
    float* new_weights, float* new_state, Long stride) {
    float ws[4], gs[4], ss[STATES + 1][4];
    load<4>(gradient + i, gs);
    load<4>(weights + i, ws);
    for (int row = 0; row < STATES; ++row) load<4>(state + row * stride + i, ss[row]);
    for (int k = 0; k < 4; ++k) {
        const float w = ws[k], g = gs[k] * factor;
        APPLY_RULE
    }
    store<4>(ws, new_weights + i);
    for (int row = 0; row < STATES; ++row) store<4>(ss[row], new_state + row * stride + i);
}

// A thread has four values. There are `count` such groups, from `start` on.
KERNEL update_run(
    Long count, Long start, const float* weights, const float* gradient, const float* state, float* new_weights,
    float* new_state, Long stride, C_PARAMETERS) {
    ITEM(group, count);
    const float c[] = {C_NAMES};
    apply_rule(start + 4 * (Long)group, c, 1.0f, weights, gradient, state, new_weights, new_state, stride);
}

// In `judge` and `update`, a block has one tile, which is part of one tensor.
struct Tile {
    Long start, stop, kind;  // The kind picks the coefficients. It is -1 for a buffer.
};

struct Progress {
    Long applied, halted;  // Once a gradient is not finite, no step changes anything until the host has looked.
    double factor;         // What clipping multiplies by.
    unsigned blocks;
};

KERNEL judge(
    const Tile* tiles, const float* gradient, double clip_norm, double* partial, Progress* progress, double* totals,
    double* history) {
    const Tile tile = tiles[blockIdx.x];
    double squares = 0;
    for (Long i = tile.start + threadIdx.x * 4; i < tile.stop; i += BLOCK * 4) {
        float values[4];
        load<4>(gradient + i, values);
        for (int k = 0; k < 4; ++k) squares += (double)values[k] * values[k];
    }
    squares = block_sum(squares);
    // Times 0, a buffer adds nothing to the norm, but still shows that it is not finite.
    if (threadIdx.x == 0) partial[blockIdx.x] = squares * (tile.kind >= 0);
    if (!comes_last(&progress->blocks, gridDim.x)) return;
    squares = 0;
    for (int block = threadIdx.x; block < gridDim.x; block += BLOCK) squares += __ldcg(partial + block);
    squares = block_sum(squares);
    if (threadIdx.x) return;
    if (squares - squares != 0) progress->halted = 1;
    progress->factor = clip_norm ? fmin(1.0, clip_norm / (sqrt(squares) + 1e-6)) : 1.0;
    for (int k = 0; k < SUMS; ++k) {
        history[progress->applied * SUMS + k] = totals[k];
        totals[k] = 0;
    }
    progress->applied += !progress->halted;
}

KERNEL update(
    const Tile* tiles, const Progress* progress, const float* coefficients, const float* gradient, float* weights,
    float* state, Long stride) {
    if (progress->halted) return;
    const Tile tile = tiles[blockIdx.x];
    const float factor = progress->factor;
    float c[COEFFICIENTS];
    for (int k = 0; k < COEFFICIENTS; ++k) c[k] = coefficients[max(tile.kind, 0LL) * COEFFICIENTS + k];
    for (Long i = tile.start + threadIdx.x * 4; i < tile.stop; i += BLOCK * 4) {
        if (tile.kind >= 0) {
            apply_rule(i, c, factor, weights, gradient, state, weights, state, stride);
        } else {  // A buffer's new values come in the place of a gradient.
            float values[4];
            load<4>(gradient + i, values);
            store<4>(values, weights + i);
        }
    }
}
