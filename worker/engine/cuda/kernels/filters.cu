// Constants: the type T; a weight of DEPTH, KH, KW for each filter, packed in blocks of BH, BW into PH, PW,
// CHANNELS. See ../../packing.py.

KERNEL pack_filters(Long count, const float* weight, T* filters) {
    ITEM(i, count);
    const int q = i % CHANNELS, c = q % DEPTH, by = q / (DEPTH * BW), bx = q / DEPTH % BW;
    const int y = i / (CHANNELS * PW) % PH * BH + by, x = i / CHANNELS % PW * BW + bx;
    const Index filter = i / (CHANNELS * PW * PH);
    narrow(by < BH && y < KH && x < KW ? weight[((filter * DEPTH + c) * KH + y) * KW + x] : 0.0f, filters[i]);
}

KERNEL unpack_filters(Long count, const T* filters, float* weight) {
    ITEM(i, count);
    const int x = i % KW, y = i / KW % KH, c = i / (KW * KH) % DEPTH;
    const Index filter = i / (KW * KH * DEPTH);
    weight[i] = widen(filters[((filter * PH + y / BH) * PW + x / BW) * CHANNELS + (y % BH * BW + x % BW) * DEPTH + c]);
}
