// Turns stored weights into panels, one span at a time, and reads them back.

// Which block, or span of `inputs`, holds a panel's input k. The panels of a tile take turns, so that
// together they are one stream.
INLINE size_t index_of(const MatrixView& matrix, int panel, int k, int inputs = kBlock) {
    return size_t(panel - panel % kTilePanels) * (matrix.inputs / inputs) + k / inputs * kTilePanels + panel % kTilePanels;
}

template <class F>
INLINE uint8_t* slice_of(const MatrixView& matrix, size_t block, int plane) {
    return matrix.planes + plane * matrix.plane_bytes + block * F::kSliceBytes;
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
INLINE void transpose(const float (&rows)[kPanel][kBlock], float (*block)[kPanel]) {
    for (int o = 0; o < kPanel; o += kWidth)
        for (int k = 0; k < kBlock; k += kWidth) {
            Floats square[kWidth], zipped[kWidth];
            UNROLL for (int i = 0; i < kWidth; i++) square[i] = read<Floats>(&rows[o + i][k]);
            UNROLL for (int bit = 1; bit < kWidth; bit *= 2) {
                UNROLL for (int i = 0; i < kWidth / 2; i++)
                    zip(square[i], square[i + kWidth / 2], zipped[2 * i], zipped[2 * i + 1]);
                UNROLL for (int i = 0; i < kWidth; i++) square[i] = zipped[i];
            }
            UNROLL for (int i = 0; i < kWidth; i++) write(&block[k + i][o], square[i]);
        }
}

INLINE Lanes inverse_or_zero(Lanes scale) {
    return where_greater(abs(scale), splat(0), splat(1) / scale, splat(0));
}

// Stores the scales as f16, and returns what was stored. If any of `count` weights is not finite its
// scale is NaN, so that quantising does not hide the damage.
INLINE Lanes store_scales(uint16_t* to, Lanes scale, const float (*weights)[kPanel], int count) {
    for (int k = 0; k < count; k++) scale = fma(load(weights[k]), splat(0), scale);
    store_f16(to, scale);
    return load_f16(to);
}

template <class F>
void pack(const MatrixView& matrix, int panel, const void* source, Dtype dtype, int outputs, int width) {
    size_t item = dtype == Dtype::f32 ? 4 : 2;
    float rows[kPanel][kBlock] = {}, weights[F::kSpan][kPanel];
    for (int first = 0; first < matrix.inputs; first += F::kSpan) {
        __builtin_memset(weights, 0, width - first < F::kSpan ? sizeof weights : 0);
        for (int k = first; k < lesser(first + F::kSpan, width); k += kBlock) {
            for (int o = 0; o < outputs; o++)
                widen(static_cast<const uint8_t*>(source) + (size_t(o) * width + k) * item, dtype, lesser(kBlock, width - k),
                      rows[o]);
            transpose(rows, weights + (k - first));
        }
        F::pack_span(matrix, panel, first, weights);
    }
}

INLINE float lane_of(Lanes lanes, int lane) {
    float all[kPanel];
    store(all, lanes);
    return all[lane];
}

template <class F>
void unpack(const MatrixView& matrix, int output, float* out, int width) {
    for (int first = 0; first < width; first += F::kSpan) {
        float weights[F::kSpan];
        F::unpack_span(matrix, output / kPanel, output % kPanel, first, weights);
        __builtin_memcpy(out + first, weights, lesser(F::kSpan, width - first) * sizeof(float));
    }
}

// What the formats share whose blocks are kPlanes slices along the inputs, with at most one scale.
// F gives pack_slice, weight_at, which is before any scale, and if it has scales, scale.
template <class F>
struct SlicedFormat {
    static constexpr int kSpan = kBlock, kPlaneCount = kPlanes;
    static constexpr size_t kStoredBytes = 0;
    static constexpr bool kFromFloats = true;

    static INLINE uint16_t* scales_of(const MatrixView& matrix, size_t block) {
        return reinterpret_cast<uint16_t*>(matrix.scales + block * F::kScaleBytes);
    }

    static void pack_span(const MatrixView& matrix, int panel, int first, const float (*weights)[kPanel]) {
        size_t block = index_of(matrix, panel, first);
        Lanes inverse = splat(0);
        if constexpr (F::kScaleBytes > 0)
            inverse = inverse_or_zero(store_scales(scales_of(matrix, block), F::scale(weights), weights, kBlock));
        for (int plane = 0; plane < kPlanes; plane++)
            F::pack_slice(weights + plane * kSlice, inverse, panel % kTilePanels, slice_of<F>(matrix, block, plane));
    }

    static void unpack_span(const MatrixView& matrix, int panel, int lane, int first, float* out) {
        size_t block = index_of(matrix, panel, first);
        float scale = F::kScaleBytes > 0 ? lane_of(load_f16(scales_of(matrix, block)), lane) : 1;
        for (int k = 0; k < kBlock; k++)
            out[k] = scale * F::weight_at(slice_of<F>(matrix, block, k / kSlice), panel % kTilePanels, lane, k % kSlice);
    }
};
