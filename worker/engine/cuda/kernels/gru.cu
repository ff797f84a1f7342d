// One step of a GRU, for which cuBLAS has left the state's products in `work`. Constants: STEPS and UNITS.
// A thread has one unit of one sample.

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

KERNEL gru_cell(
    Long count, Long step, const float* input_bias, const float* state_bias, const float* work, float* gates,
    float* before, float* recurrent, float* states) {
    ITEM(i, count);
    const Index unit = i % UNITS, row = i / UNITS * STEPS + step, at = row * UNITS + unit;
    float own[3], hidden[3];
    for (int gate = 0; gate < 3; ++gate) {
        const int column = gate * UNITS + unit;
        own[gate] = gates[row * 3 * UNITS + column] + (input_bias ? input_bias[column] : 0);
        hidden[gate] = (step ? work[i / UNITS * 3 * UNITS + column] : 0) + (state_bias ? state_bias[column] : 0);
    }
    const float old = step ? before[at] : 0;
    const float reset = own[0] = sigmoid(own[0] + hidden[0]), update = own[1] = sigmoid(own[1] + hidden[1]);
    const float candidate = own[2] = tanhf(own[2] + reset * hidden[2]);
    for (int gate = 0; gate < 3; ++gate) gates[(row * 3 + gate) * UNITS + unit] = own[gate];
    recurrent[at] = hidden[2];
    const float state = states[at] = candidate + update * (old - candidate);
    if (!step) before[at] = 0;
    if (step + 1 < STEPS) before[at + UNITS] = state;
}

// `carried` is what the next state passes back directly, and `through` what it passes through the weight.
KERNEL gru_cell_gradient(
    Long count, Long step, const float* dstates, const float* before, const float* recurrent, float* gates,
    float* carried, const float* through, float* dhidden) {
    ITEM(i, count);
    const Index unit = i % UNITS, row = i / UNITS * STEPS + step, at = row * UNITS + unit;
    const Index r = row * 3 * UNITS + unit, z = r + UNITS, c = z + UNITS;
    const float reset = gates[r], update = gates[z], candidate = gates[c];
    const float dstate = dstates[at] + (step + 1 < STEPS ? carried[i] + through[i] : 0);
    const float dcandidate = dstate * (1 - update) * (1 - candidate * candidate);
    gates[r] = dhidden[r] = dcandidate * recurrent[at] * reset * (1 - reset);
    gates[z] = dhidden[z] = dstate * (before[at] - candidate) * update * (1 - update);
    gates[c] = dcandidate;
    dhidden[c] = dcandidate * reset;
    carried[i] = dstate * update;
}
