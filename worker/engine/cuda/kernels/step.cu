// What begins and ends a step. Each of these runs as one block.

// Copies the next slot of a ring in the host's pinned memory.
KERNEL fetch_control(Long words, Long slots, const Bits* ring, Bits* fetched, Bits* control) {
    const Bits* slot = ring + *fetched % slots * words;
    __syncthreads();
    if (threadIdx.x == 0) ++*fetched;
    for (Long word = threadIdx.x; word < words; word += BLOCK) control[word] = __ldcv(slot + word);
}

KERNEL tally(Long rows, const float* scores, double* totals) {
    double values = 0, counts = 0;
    for (Long row = threadIdx.x; row < rows; row += BLOCK) {
        values += scores[2 * row];
        counts += scores[2 * row + 1];
    }
    values = block_sum(values);
    counts = block_sum(counts);
    if (threadIdx.x) return;
    totals[0] += values;
    totals[1] += counts;
}
