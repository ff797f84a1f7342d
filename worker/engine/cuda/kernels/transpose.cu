// Constants: the type T; each matrix comes with ROWS and COLUMNS.

KERNEL transpose(Long count, const T* source, T* out) {
    ITEM(i, count);
    const Index matrix = i / (ROWS * COLUMNS), within = i % (ROWS * COLUMNS);
    out[i] = source[matrix * (ROWS * COLUMNS) + within % ROWS * COLUMNS + within / ROWS];
}
