// Turns stored weights into panels, one span at a time, and reads them back.

// Which block, or span of `inputs`, holds a panel's input k. The panels of a tile take turns, so that
// together they are one stream.
INLINE size_t index_of(const MatrixView& matrix, int panel, int k, int inputs = kBlock) {
    return size_t(panel - panel % kTilePanels) * (matrix.inputs / inputs) + k / inputs * kTilePanels + panel % kTilePanels;
}

// In the first plane.
template <class F> INLINE uint8_t* block_of(const MatrixView& matrix, int panel, int k) {
    return matrix.planes + index_of(matrix, panel, k) * F::kSliceBytes;
}

// The scales of a panel's span.
template <class F> INLINE uint8_t* header_of(const MatrixView& matrix, int panel, int k) {
    return matrix.scales + index_of(matrix, panel, k, F::kSpan) * F::kScaleBytes;
}

// Widens `count` stored values, at most kBlock, and pads them with zeros.
INLINE void widen(const uint8_t* source, Dtype dtype, int count, float* out) {
    if (dtype == Dtype::f32) {
        for (int i = 0; i < kBlock; i++) out[i] = i < count ? read<float>(source + 4 * i) : 0;
        return;
    }
    uint16_t halves[kBlock] = {};
    if (count == kBlock) __builtin_memcpy(halves, source, sizeof halves);
    else __builtin_memcpy(halves, source, 2 * size_t(count));
    if (dtype == Dtype::f16) {
        for (int i = 0; i < kBlock; i += kPanel) store(out + i, load_f16(halves + i));
    } else {
        for (int i = 0; i < kBlock; i++) write(out + i, uint32_t(halves[i]) << 16);
    }
}

// Zipping the two halves of a square, once for each bit of its width, transposes it.
INLINE void transpose(const float (&rows)[kPanel][kBlock], Lanes* block) {
    for (int o = 0; o < kPanel; o += kWidth)
        for (int k = 0; k < kBlock; k += kWidth) {
            Floats square[kWidth], zipped[kWidth];
            UNROLL for (int i = 0; i < kWidth; i++) square[i] = read<Floats>(&rows[o + i][k]);
            UNROLL for (int bit = 1; bit < kWidth; bit *= 2) {
                UNROLL for (int i = 0; i < kWidth / 2; i++)
                    zip(square[i], square[i + kWidth / 2], zipped[2 * i], zipped[2 * i + 1]);
                UNROLL for (int i = 0; i < kWidth; i++) square[i] = zipped[i];
            }
            UNROLL for (int i = 0; i < kWidth; i++) block[k + i].parts[o / kWidth] = square[i];
        }
}

INLINE Lanes inverse_or_zero(Lanes scale) { return where_greater(abs(scale), splat(0), splat(1) / scale, splat(0)); }

// As f16 holds it, or NaN if any of `count` weights is not finite, so that quantising does not hide the damage.
INLINE Lanes stored_scale(Lanes scale, const Lanes* weights, int count) {
    for (int k = 0; k < count; k++) scale = fma(weights[k], splat(0), scale);
    uint16_t halves[kPanel];
    store_f16(halves, scale);
    return load_f16(halves);
}

INLINE Lanes largest_of(const Lanes* weights, int count) {
    Lanes largest = splat(0);
    for (int k = 0; k < count; k++) largest = max(largest, abs(weights[k]));
    return largest;
}

// Inputs [first, first + count) of a panel's rows, transposed, with zeros past their ends.
NOINLINE void read_span(const void* source, Dtype dtype, int outputs, int width, int first, int count, Lanes* out) {
    size_t item = dtype == Dtype::f32 ? 4 : 2;
    float rows[kPanel][kBlock];
    if (outputs < kPanel) __builtin_memset(rows, 0, sizeof rows);
    for (int k = first; k < first + count; k += kBlock) {
        for (int o = 0; o < outputs; o++)
            widen(static_cast<const uint8_t*>(source) + (size_t(o) * width + lesser(k, width)) * item, dtype,
                  greater(lesser(kBlock, width - k), 0), rows[o]);
        transpose(rows, out + (k - first));
    }
}

template <class F> void pack(const MatrixView& matrix, int panel, const void* source, Dtype dtype, int outputs, int width) {
    for (int first = 0; first < matrix.inputs; first += F::kSpan) {
        Lanes weights[F::kSpan];
        read_span(source, dtype, outputs, width, first, F::kSpan, weights);
        F::pack_span(matrix, panel, first, weights);
    }
}

INLINE float lane_of(Lanes lanes, int lane) {
    float all[kPanel];
    store(all, lanes);
    return all[lane];
}

template <class F> void unpack(const MatrixView& matrix, int output, float* out, int width) {
    for (int first = 0; first < width; first += F::kSpan) {
        float weights[F::kSpan];
        F::unpack_span(matrix, output / kPanel, output % kPanel, first, weights);
        __builtin_memcpy(out + first, weights, lesser(F::kSpan, width - first) * sizeof(float));
    }
}
