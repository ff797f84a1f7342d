// Constants: the type T; CLASSES; whether a label IGNORES, and the one that is IGNORED. A warp has one row.

KERNEL softmax_cross_entropy(
    Long count, const T* logits, const Long* labels, Long count_ignored, const float* factor, T* gradient,
    float* scores) {
    ITEM(i, count);
    const Long row = i / WARP, label = labels[row];
    const int lane = i % WARP;
    const bool counted = !IGNORES || label != IGNORED, sound = label >= 0 && label < CLASSES;
    logits += row * CLASSES;
    float best = -INFINITE, total = sound ? 0 : NOT_A_NUMBER;
    for (int c = lane; c < CLASSES; c += WARP) best = fmaxf(best, widen(logits[c]));
    for (int distance = WARP / 2; distance; distance /= 2) best = fmaxf(best, __shfl_xor_sync(~0u, best, distance));
    for (int c = lane; c < CLASSES; c += WARP) total += expf(widen(logits[c]) - best);
    total = warp_sum(total);
    for (int c = lane; c < CLASSES && gradient; c += WARP) {
        const float slope = expf(widen(logits[c]) - best) / total - (c == label);
        narrow(counted ? slope * *factor : 0.0f, gradient[row * CLASSES + c]);
    }
    if (lane) return;
    scores[2 * row] = counted ? logf(total) - (widen(logits[sound ? label : 0]) - best) : 0;
    scores[2 * row + 1] = counted || count_ignored;
}

KERNEL accuracy(Long count, const T* logits, const Long* labels, Long top_k, float* scores) {
    ITEM(i, count);
    const Long row = i / WARP, label = labels[row];
    const bool counted = !IGNORES || label != IGNORED, sound = label >= 0 && label < CLASSES;
    const float own = widen(logits[row * CLASSES + (sound ? label : 0)]);
    int not_below = 0;
    for (int c = i % WARP; c < CLASSES; c += WARP) not_below += !(widen(logits[row * CLASSES + c]) < own);
    not_below = warp_sum(not_below);
    if (i % WARP) return;
    scores[2 * row] = counted && sound && not_below <= top_k;
    scores[2 * row + 1] = counted;
}
