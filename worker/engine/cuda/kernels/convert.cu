// Constants: the types From and To; V values a thread.

KERNEL convert(Long count, const From* source, To* out) {
    ITEM(i, count);
    float values[V];
    load<V>(source + i * V, values);
    store<V>(values, out + i * V);
}

KERNEL add(Long count, const From* source, To* total) {
    ITEM(i, count);
    float terms[V], sums[V];
    load<V>(source + i * V, terms);
    load<V>(total + i * V, sums);
    for (int k = 0; k < V; ++k) sums[k] += terms[k];
    store<V>(sums, total + i * V);
}
