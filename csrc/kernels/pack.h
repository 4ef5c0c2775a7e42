// Turns stored weights into panels, one block at a time, and reads them back.

using Block = float[kBlock][kPanel];

// The panels of a tile take turns block by block, so that together they are one stream.
INLINE size_t first_block_of(const MatrixView& matrix, int panel) {
    return size_t(panel - panel % kTilePanels) * (matrix.inputs / kBlock) + panel % kTilePanels;
}

INLINE uint8_t* slice_of(const MatrixView& matrix, size_t block, int plane) {
    return matrix.planes + plane * matrix.plane_bytes + block * kSliceBytes[int(matrix.format)];
}

// Widens `count` stored values, at most kBlock, and pads them with zeros.
INLINE void widen(const uint8_t* source, Format format, int count, float* out) {
    if (format == Format::f32) {
        for (int i = 0; i < kBlock; i++) out[i] = i < count ? read<float>(source + 4 * i) : 0;
        return;
    }
    uint16_t halves[kBlock] = {};
    if (count == kBlock) __builtin_memcpy(halves, source, sizeof halves);
    else __builtin_memcpy(halves, source, 2 * size_t(count));
    if (format == Format::f16) {
        for (int i = 0; i < kBlock; i += kPanel) store(out + i, load_f16(halves + i));
    } else {
        for (int i = 0; i < kBlock; i++) write(out + i, uint32_t(halves[i]) << 16);
    }
}

// Zipping the two halves of a square, once for each bit of its width, transposes it.
INLINE void transpose(const float (&rows)[kPanel][kBlock], Block& block) {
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
INLINE Lanes store_scales(uint16_t* to, Lanes scale, const Block& block) {
    for (int k = 0; k < kBlock; k++) scale = fma(load(block[k]), splat(0), scale);
    store_f16(to, scale);
    return inverse_or_zero(load_f16(to));
}

Lanes int8_scale(const Block& block) {
    Lanes largest = splat(0);
    for (int k = 0; k < kBlock; k++) largest = max(largest, abs(load(block[k])));
    return largest / splat(127);
}

Lanes w8a8_scale(const Block& block) {
    Lanes largest = splat(0), squares[2] = {splat(0), splat(0)};
    UNROLL for (int k = 0; k < kBlock; k++) {
        Lanes weight = load(block[k]);
        largest = max(largest, abs(weight));
        squares[k / 2 % 2] = fma(weight, weight, squares[k / 2 % 2]);
    }
    float lengths[kPanel];
    store(lengths, max(squares[0], squares[1]));
    for (float& length : lengths) length = __builtin_sqrtf(length);
    Lanes least = max(largest / splat(127), load(lengths) / splat(kLongestHalf));
    // Rounding to f16 takes off up to 2^-11 of a normal number, and 2^-25 from a subnormal one.
    return fma(least, splat(1 + 0x1p-10f), splat(0x1p-25f));
}

// The largest weight of a block goes on level -8. Searching for the scale with the least error in
// the weights gave no better perplexity.
Lanes int4_scale(const Block& block) {
    Lanes extreme = splat(0);
    for (int k = 0; k < kBlock; k++) {
        Lanes weight = load(block[k]);
        extreme = where_greater(abs(weight), abs(extreme), weight, extreme);
    }
    return extreme / splat(-8);
}

// `inverse` is that of the block's scales, and `p` the panel's place in its tile.
void pack_slice(const float (*weights)[kPanel], Format format, Lanes inverse, int p, uint8_t* out) {
    int32_t whole[kSlice][kPanel];
    switch (format) {
        case Format::f32:
            __builtin_memcpy(out, weights, kSlice * sizeof *weights);
            return;
        case Format::f16:
            for (int k = 0; k < kSlice; k++)
                store_f16(reinterpret_cast<uint16_t*>(out) + k * kPanel, load(weights[k]));
            return;
        case Format::bf16:
            for (int k = 0; k < kSlice; k++)
                store_bf16(reinterpret_cast<uint16_t*>(out), p, k, load(weights[k]));
            return;
        case Format::int8:
            for (int k = 0; k < kSlice; k++) store_rounded(whole[k], load(weights[k]) * inverse, -127, 127);
            for (int k = 0; k < kSlice; k += 2, out += 2 * kPanel)
                for (int o = 0; o < kPanel; o++)
                    write(out + 2 * o, uint16_t((whole[k][o] & 255) | (whole[k + 1][o] & 255) << 8));
            return;
        case Format::w8a8:
            for (int k = 0; k < kSlice; k++) store_rounded(whole[k], load(weights[k]) * inverse, -127, 127);
            for (int k = 0; k < kSlice; k += 4, out += 4 * kPanel) {
                uint32_t words[kPanel] = {};
                for (int j = 0; j < 4; j++)
                    for (int o = 0; o < kPanel; o++) words[o] |= uint32_t(whole[k + j][o] + 128) << 8 * j;
                write(out, words);
            }
            return;
        case Format::int4:
            for (int k = 0; k < kSlice; k++) store_rounded(whole[k], load(weights[k]) * inverse, -8, 7);
            for (int k = 0; k < kSlice; k += 4, out += 2 * kPanel) {
                uint32_t words[kPanel / 2] = {};
                for (int j = 0; j < 4; j++)
                    for (int o = 0; o < kPanel / 2; o++)
                        words[o] |= uint32_t((whole[k + j][o] + 8) | (whole[k + j][o + kPanel / 2] + 8) << 4)
                                    << 8 * j;
                write(out, words);
            }
    }
}

void pack_block(const MatrixView& matrix, size_t index, const Block& block) {
    Lanes inverse = splat(0);
    if (matrix.format >= Format::int8) {
        Lanes scale = matrix.format == Format::int8   ? int8_scale(block)
                      : matrix.format == Format::int4 ? int4_scale(block)
                                                      : w8a8_scale(block);
        inverse = store_scales(matrix.scales + index * kPanel, scale, block);
    }
    for (int plane = 0; plane < kPlanes; plane++)
        pack_slice(block + plane * kSlice, matrix.format, inverse, index % kTilePanels, slice_of(matrix, index, plane));
}

void pack(const MatrixView& matrix, int panel, const void* source, Format source_format,
          int outputs, int width) {
    size_t item = source_format == Format::f32 ? 4 : 2;
    size_t index = first_block_of(matrix, panel);
    float rows[kPanel][kBlock] = {};
    for (int first = 0; first < matrix.inputs; first += kBlock, index += kTilePanels) {
        for (int o = 0; o < outputs; o++)
            widen(static_cast<const uint8_t*>(source) + (size_t(o) * width + first) * item,
                  source_format, lesser(kBlock, width - first), rows[o]);
        Block block;
        transpose(rows, block);
        pack_block(matrix, index, block);
    }
}

INLINE float lane_of(Lanes lanes, int lane) {
    float all[kPanel];
    store(all, lanes);
    return all[lane];
}

// Input k of a slice, before any scale.
INLINE float weight_at(Format format, const uint8_t* slice, int p, int lane, int k) {
    auto* halves = reinterpret_cast<const uint16_t*>(slice);
    switch (format) {
        case Format::f32: return reinterpret_cast<const float*>(slice)[k * kPanel + lane];
        case Format::f16: return lane_of(load_f16(halves + k * kPanel), lane);
        case Format::bf16: return lane_of(load_bf16(halves, p, k), lane);
        case Format::int8: return (*reinterpret_cast<const Int8Slice*>(slice))[k / 2][lane][k % 2];
        case Format::w8a8: return (*reinterpret_cast<const W8a8Slice*>(slice))[k / 4][lane][k % 4] - 128;
        case Format::int4:
            int both = (*reinterpret_cast<const Int4Slice*>(slice))[k / 4][lane % 8][k % 4];
            return float((both >> (lane / 8 * 4) & 15) - 8);
    }
    __builtin_unreachable();
}

void unpack(const MatrixView& matrix, int output, float* out, int width) {
    bool scaled = matrix.format >= Format::int8;
    int p = output / kPanel % kTilePanels, lane = output % kPanel;
    size_t block = first_block_of(matrix, output / kPanel);
    for (int first = 0; first < width; first += kBlock, block += kTilePanels) {
        float scale = scaled ? lane_of(load_f16(matrix.scales + block * kPanel), lane) : 1;
        for (int k = 0; k < lesser(kBlock, width - first); k++)
            out[first + k] =
                scale * weight_at(matrix.format, slice_of(matrix, block, k / kSlice), p, lane, k % kSlice);
    }
}
