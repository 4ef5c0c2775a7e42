// Turns stored weights into panels, one block at a time, and reads them back.

using WeightBlock = float[kBlock][kPanel];

// The panels of a tile take turns block by block, so that together they are one stream.
INLINE size_t first_block_of(const MatrixView& matrix, int panel) {
    return size_t(panel - panel % kTilePanels) * (matrix.inputs / kBlock) + panel % kTilePanels;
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
INLINE void transpose(const float (&rows)[kPanel][kBlock], WeightBlock& block) {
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

// Stores the scales and returns the inverses of what was stored. A block that holds a weight that
// is not finite gets a NaN scale, so that quantising does not hide the damage.
INLINE Lanes store_scales(uint16_t* to, Lanes scale, const WeightBlock& block) {
    for (int k = 0; k < kBlock; k++) scale = fma(load(block[k]), splat(0), scale);
    store_f16(to, scale);
    return inverse_or_zero(load_f16(to));
}

template <class F>
void pack_block(const MatrixView& matrix, size_t index, const WeightBlock& block) {
    Lanes inverse = splat(0);
    if constexpr (F::kScaled) inverse = store_scales(matrix.scales + index * kPanel, F::scale(block), block);
    for (int plane = 0; plane < kPlanes; plane++)
        F::pack_slice(block + plane * kSlice, inverse, index % kTilePanels, slice_of<F>(matrix, index, plane));
}

template <class F>
void pack(const MatrixView& matrix, int panel, const void* source, Dtype dtype, int outputs, int width) {
    size_t item = dtype == Dtype::f32 ? 4 : 2;
    size_t index = first_block_of(matrix, panel);
    float rows[kPanel][kBlock] = {};
    for (int first = 0; first < matrix.inputs; first += kBlock, index += kTilePanels) {
        for (int o = 0; o < outputs; o++)
            widen(static_cast<const uint8_t*>(source) + (size_t(o) * width + first) * item, dtype,
                  lesser(kBlock, width - first), rows[o]);
        WeightBlock block;
        transpose(rows, block);
        pack_block<F>(matrix, index, block);
    }
}

INLINE float lane_of(Lanes lanes, int lane) {
    float all[kPanel];
    store(all, lanes);
    return all[lane];
}

template <class F>
void unpack(const MatrixView& matrix, int output, float* out, int width) {
    int p = output / kPanel % kTilePanels, lane = output % kPanel;
    size_t block = first_block_of(matrix, output / kPanel);
    for (int first = 0; first < width; first += kBlock, block += kTilePanels) {
        float scale = F::kScaled ? lane_of(load_f16(matrix.scales + block * kPanel), lane) : 1;
        for (int k = 0; k < lesser(kBlock, width - first); k++)
            out[first + k] = scale * F::weight_at(slice_of<F>(matrix, block, k / kSlice), p, lane, k % kSlice);
    }
}
