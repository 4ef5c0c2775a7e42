// The gated delta rule (Yang et al. 2024), for one head:
//
//   state = decay * state;   state += key x beta * (value - key . state);   out = query . state
//
// A panel of the state's columns depends on no other, so it takes several steps while it is in L1.

// Sums over the keys are split this many ways, which hides an FMA's latency.
constexpr int kDeltaSums = 4;

// The sum over k of weights[k] * row(k).
template <class Row> INLINE Lanes weighted_rows(const float* weights, int count, Row row) {
    Lanes sums[kDeltaSums];
    UNROLL for (int i = 0; i < kDeltaSums; i++) sums[i] = splat(0);
    int k = 0;
    for (; k + kDeltaSums <= count; k += kDeltaSums)
        UNROLL for (int i = 0; i < kDeltaSums; i++) sums[i] = fma(row(k + i), splat(weights[k + i]), sums[i]);
    for (; k < count; k++) sums[0] = fma(row(k), splat(weights[k]), sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <bool Fetches> INLINE void delta_step(const DeltaStep& step, int column) {
    Lanes decay = splat(step.decay);
    const float *key = step.key, *from = step.from + column * step.key_dim;
    float* to = step.to + column * step.key_dim;
    size_t panel_bytes = step.key_dim * kPanel * sizeof(float);
    int left = step.value_dim - column;
    Lanes recalled = weighted_rows(key, step.key_dim, [&](int k) { return load(from + k * kPanel); });
    Lanes delta = (load_first(step.value + column, left) - recalled * decay) * splat(step.beta);
    store_first(step.out + column, left, weighted_rows(step.query, step.key_dim, [&](int k) {
                    if (Fetches) fetch(from + k * kPanel, panel_bytes);
                    Lanes row = fma(delta, splat(key[k]), load(from + k * kPanel) * decay);
                    store(to + k * kPanel, row);
                    return row;
                }));
}

void delta_rule(const DeltaStep* steps, int count) {
    for (int column = 0; column < steps->value_dim; column += kPanel) {
        delta_step<true>(steps[0], column);
        for (int index = 1; index < count; index++) delta_step<false>(steps[index], column);
    }
}
