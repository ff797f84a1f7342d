// Constants: the type T; an image of H, W, C; blocks of BH, BW at strides SY, SX with padding PY, PX, which
// become the pixels of an image of UH, UW, CHANNELS; V values a thread. See ../../packing.py.

KERNEL unfold(Long count, const T* x, T* unfolded) {
    ITEM(i, count);
    const Index pixel = i / (CHANNELS / V), sample = pixel / (UH * UW);
    const int top = (int)(pixel / UW % UH) * SY - PY, left = (int)(pixel % UW) * SX - PX;
    Pack<T, V> pack = {};
#pragma unroll
    for (int k = 0; k < V; ++k) {
        const int q = i % (CHANNELS / V) * V + k, by = q / (C * BW);
        const int row = top + by, within = left * C + q % (C * BW);
        if (by < BH && row >= 0 && row < H && within >= 0 && within < W * C)
            pack.at[k] = x[(sample * H + row) * (W * C) + within];
    }
    *(Pack<T, V>*)(unfolded + i * V) = pack;
}

KERNEL fold(Long count, const T* unfolded, T* dx) {
    ITEM(i, count);
    const int c = i % C, column = i / C % W + PX, row = i / (C * W) % H + PY;
    const Index sample = i / (C * W * H);
    float sum = 0;
    for (int by = row % SY; by < BH && by <= row; by += SY)
        for (int bx = column % SX; bx < BW && bx <= column; bx += SX) {
            const int y = (row - by) / SY, x = (column - bx) / SX;
            if (y < UH && x < UW) sum += widen(unfolded[((sample * UH + y) * UW + x) * CHANNELS + (by * BW + bx) * C + c]);
        }
    narrow(sum, dx[i]);
}
