// Constants: a table of ROWS by UNITS.

KERNEL take_rows(Long count, const float* table, const Long* indices, float* out) {
    ITEM(i, count);
    const Long row = indices[i / UNITS];
    out[i] = row >= 0 && row < ROWS ? table[row * UNITS + i % UNITS] : NOT_A_NUMBER;
}

// A warp for each index and each WARP units. That of a row's first index sums all of the row's, in order.
KERNEL sum_rows(Long count, Long length, const float* __restrict__ rows, const Long* indices, float* table) {
    ITEM(i, count);
    constexpr int SLICES = (UNITS + WARP - 1) / WARP;
    const Long own = i / WARP / SLICES, row = indices[own];
    const int lane = i % WARP, unit = i / WARP % SLICES * WARP + lane;
    if (row < 0 || row >= ROWS) return;
    float sum = 0;
    for (Long start = 0; start < length; start += WARP) {
        unsigned same = __ballot_sync(~0u, start + lane < length && indices[start + lane] == row);
        for (; same; same &= same - 1) {
            const Long other = start + __ffs(same) - 1;
            if (other < own) return;
            if (unit < UNITS) sum += rows[other * UNITS + unit];
        }
    }
    if (unit < UNITS) table[row * UNITS + unit] = sum;
}
