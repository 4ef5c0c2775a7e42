// Block formats: unsigned levels of 2 to 8 bits, times 8-bit activations. GGUF's types are all of
// this kind, and differ only in the constants of BlockTraits and in how a file lays out their bytes.
//
// A span of 32 or 256 inputs has an f16 scale for each output. In a span of 256, each group of 16 or
// 32 inputs multiplies that by a small integer of its own. Minimums, if any, are stored likewise:
//
//   weight = scale * (level - zero)      or, with minimums,      scale * level + minimum

// One output's span, taken apart.
struct Span {
    uint8_t levels[kLongestSpan];
    int8_t group_scales[kLongestSpan / 16], group_minimums[kLongestSpan / 16];
    uint16_t scale, minimum;   // f16
};

// Sets input k of each output. The levels are whole numbers.
INLINE void set_levels(Span (&spans)[kPanel], int k, Lanes levels) {
    int32_t whole[kPanel];
    FOR_PARTS write(whole + part * kWidth, __builtin_convertvector(levels.parts[part], Ints));
    for (int lane = 0; lane < kPanel; lane++) spans[lane].levels[k] = uint8_t(whole[lane]);
}

constexpr int kShortTileRows = 4;

// The defaults, which a format overrides. It must give kName, kBits and kZero.
struct BlockTraits {
    static constexpr int kSpan = kBlock, kGroup = kBlock;
    static constexpr int kGroupBits = 0;   // of a group's scale, which is signed unless there are minimums
    static constexpr bool kMinimums = false;
    static constexpr Bound kBound = Bound::none;
    // If set, kBits index these 16 levels.
    static constexpr const uint8_t* kTable = nullptr;
    // The rarer types have fewer heights of tile, which keeps the build short.
    static constexpr int kTallestTile = kIntegerTileRows;

    // If not 0, parse(stored, span) reads one of a GGUF file's blocks.
    static constexpr size_t kStoredBytes = 0;
    // If set, quantise(weights, spans) makes a panel's spans from floats.
    static constexpr bool kFromFloats = false;

    static constexpr size_t kBytesOfScale = sizeof(uint16_t);
    static INLINE Lanes load_scales(const uint8_t* from) { return load_f16(reinterpret_cast<const uint16_t*>(from)); }
};

// A panel's block is kBits cache lines. Each has a 32-bit word for each output, and each byte of a
// word is for one of four neighbouring inputs, a quad. A level is cut into fields of 8, 4, 2 and 1
// bits, and the lines for one width hold that field of each of the block's quads in turn.
struct Field {
    int line, bit;   // where it is stored
    int place;       // its lowest bit in the level
};

constexpr Field field_of(int bits, int width, int quad) {
    int place = bits & ~(2 * width - 1);
    return {place + quad * width / 8, quad * width % 8, place};
}

constexpr uint32_t in_each_byte(int width) { return ((1u << width) - 1) * 0x01010101u; }

template <class T>
struct BlockFormat : T {
    using T::kBits, T::kGroup, T::kGroupBits, T::kMinimums, T::kSpan;

    static constexpr int kQuads = kBlock / 4, kGroups = kSpan / kGroup, kBlockGroups = kBlock / kGroup;
    static constexpr int kPlaneCount = kBits == 8 ? kPlanes : kBits, kSliceLines = kBits / kPlaneCount;
    static constexpr size_t kSliceBytes = 64 * kSliceLines;
    // A panel's span has its scales, any minimums, and then lines of words that hold the groups' integers.
    static constexpr size_t kGroupsAt = (1 + kMinimums) * kPanel * T::kBytesOfScale;
    static constexpr int kGroupLines = ((1 + kMinimums) * kGroups * kGroupBits + 31) / 32;
    static constexpr size_t kScaleBytes = kGroupsAt + 64 * kGroupLines;

    using Activations = Int8Activations<T::kZero, kGroup, T::kBound>;
    using Dot = ByteDot<T::kZero, T::kBound == Bound::pairs>;

    struct Scales {
        Lanes scales[kGroups], minimums[kGroups];
    };

    static INLINE size_t line_offset(size_t plane_bytes, int line) {
        return line / kSliceLines * plane_bytes + line % kSliceLines * 64;
    }

    static INLINE Quads load_quads(const uint8_t* slice, size_t plane_bytes, int quad) {
        Quads quads{};
        UNROLL for (int width = 8; width > 0; width /= 2) {
            if (!(kBits & width)) continue;
            Field field = field_of(kBits, width, quad);
            FOR_PARTS {
                Bits words = read<Bits>(slice + line_offset(plane_bytes, field.line) + part * sizeof(Bits));
                words = field.bit >= field.place ? words >> (field.bit - field.place) : words << (field.place - field.bit);
                quads.parts[part] |= words & (in_each_byte(width) << field.place);
            }
        }
        if constexpr (T::kTable != nullptr) FOR_PARTS quads.parts[part] = Bits(look_up(T::kTable, Ints(quads.parts[part])));
        return quads;
    }

    // The `index`th of the groups' scales and then their minimums. It may lie across two words.
    static INLINE Lanes group_integers(const uint8_t* lines, int index) {
        int line = index * kGroupBits / 32, over = index * kGroupBits % 32 + kGroupBits - 32;
        Lanes result;
        FOR_PARTS {
            const uint8_t* words = lines + 64 * line + part * sizeof(Bits);
            Bits top = over <= 0 ? read<Bits>(words) << -over : read<Bits>(words) >> over | read<Bits>(words + 64) << (32 - over);
            Ints value = kMinimums ? Ints(top >> (32 - kGroupBits)) : Ints(top) >> (32 - kGroupBits);
            result.parts[part] = __builtin_convertvector(value, Floats);
        }
        return result;
    }

    static INLINE void load_span(const uint8_t* from, Scales& out) {
        Lanes scale = T::load_scales(from), minimum = kMinimums ? T::load_scales(from + kGroupsAt / 2) : splat(0);
        UNROLL for (int group = 0; group < kGroups; group++) {
            if constexpr (kGroupBits == 0) {
                out.scales[group] = scale;
                out.minimums[group] = minimum;
            } else {
                out.scales[group] = scale * group_integers(from + kGroupsAt, group);
                if constexpr (kMinimums) out.minimums[group] = minimum * group_integers(from + kGroupsAt, kGroups + group);
            }
        }
    }

    template <int R, int P>
    static INLINE void add_span(Tile tile, int first, Lanes (&sums)[R][P]) {
        constexpr int kBlocks = kSpan / kBlock;
        UNROLL for (size_t at = 0; at < P * kScaleBytes; at += 64)
            fetch<first_level<BlockFormat>(R)>(tile.scales, tile.ahead * kScaleBytes / (kBlocks * kSliceBytes) + at);
        Scales spans[P];
        FOR_PANELS load_span(tile.scales + (first / kBlocks * P + p) * kScaleBytes, spans[p]);
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++, tile.ahead += tile.ahead_step)
            UNROLL for (int group = 0; group < kBlockGroups; group++)
                add_group(tile, first + b, group, spans, b * kBlockGroups + group, sums);
    }

    // `group` counts within block `b`, and `index` within the span.
    template <int R, int P>
    static INLINE void add_group(const Tile& tile, int b, int group, const Scales (&spans)[P], int index, Lanes (&sums)[R][P]) {
        const typename Activations::Block* inputs[R];
        FOR_ROWS inputs[r] = reinterpret_cast<const typename Activations::Block*>(tile.rows + r * tile.row_stride) + b;
        Dot dots[R][P];
        FOR_ROWS FOR_PANELS dots[r][p].start(inputs[r]->groups[group]);
        UNROLL for (int i = 0; i < kGroup / 4; i++) {
            int quad = group * kGroup / 4 + i, line = quad * kBits / kQuads;
            typename Dot::Weights weights[P];
            FOR_PANELS {
                if ((quad + 1) * kBits / kQuads > line) fetch_line<BlockFormat, R, P>(tile, b, line * P + p);
                weights[p] = Dot::load(load_quads(slice_at<BlockFormat, P>(tile, 0, b, p), tile.plane_bytes, quad));
            }
            FOR_ROWS FOR_PANELS dots[r][p].add(weights[p], inputs[r]->values + 4 * quad);
        }
        FOR_PANELS {
            Lanes scale = spans[p].scales[index];
            FOR_ROWS sums[r][p] = fma(dots[r][p].total(inputs[r]->step), scale, sums[r][p]);
            if constexpr (kMinimums) {
                Lanes at_zero = spans[p].minimums[index];
                if constexpr (T::kZero != 0) at_zero = fma(scale, splat(T::kZero), at_zero);
                FOR_ROWS sums[r][p] = fma(at_zero, splat(inputs[r]->groups[group].sum), sums[r][p]);
            }
        }
    }

    static INLINE uint8_t* scales_of(const MatrixView& matrix, int panel, int first) {
        return matrix.scales + index_of(matrix, panel, first, kSpan) * kScaleBytes;
    }

    static INLINE void store_span(const MatrixView& matrix, int panel, int lane, int first, const Span& span) {
        for (int k = 0; k < kSpan; k += kBlock) {
            uint32_t words[kBits] = {};
            UNROLL for (int quad = 0; quad < kQuads; quad++)
                UNROLL for (int width = 8; width > 0; width /= 2) {
                    if (!(kBits & width)) continue;
                    Field field = field_of(kBits, width, quad);
                    words[field.line] |= (read<uint32_t>(span.levels + k + 4 * quad) >> field.place & in_each_byte(width)) << field.bit;
                }
            uint8_t* slice = slice_of<BlockFormat>(matrix, index_of(matrix, panel, first + k), 0);
            UNROLL for (int line = 0; line < kBits; line++) write(slice + line_offset(matrix.plane_bytes, line) + 4 * lane, words[line]);
        }
        uint8_t* scales = scales_of(matrix, panel, first);
        __builtin_memcpy(scales + lane * T::kBytesOfScale, &span.scale, T::kBytesOfScale);
        if constexpr (kMinimums) write(scales + kGroupsAt / 2 + lane * sizeof span.minimum, span.minimum);
        if constexpr (kGroupBits > 0) {
            uint32_t words[kGroupLines + 1] = {};
            UNROLL for (int index = 0; index < (1 + kMinimums) * kGroups; index++) {
                int value = index < kGroups ? span.group_scales[index] : span.group_minimums[index - kGroups];
                uint64_t bits = uint64_t(value & ((1 << kGroupBits) - 1)) << index * kGroupBits % 32;
                words[index * kGroupBits / 32] |= uint32_t(bits);
                words[index * kGroupBits / 32 + 1] |= uint32_t(bits >> 32);
            }
            for (int line = 0; line < kGroupLines; line++) write(scales + kGroupsAt + 64 * line + 4 * lane, words[line]);
        }
    }

    static void pack_span(const MatrixView& matrix, int panel, int first, const float (*weights)[kPanel]) {
        Span spans[kPanel];
        T::quantise(weights, spans);
        for (int lane = 0; lane < kPanel; lane++) store_span(matrix, panel, lane, first, spans[lane]);
    }

    static void repack(const MatrixView& matrix, int panel, const uint8_t* stored, int outputs) {
        size_t row_bytes = matrix.inputs / kSpan * T::kStoredBytes;
        for (int first = 0; first < matrix.inputs; first += kSpan, stored += T::kStoredBytes)
            for (int lane = 0; lane < outputs; lane++) {
                Span span;
                T::parse(stored + lane * row_bytes, span);
                store_span(matrix, panel, lane, first, span);
            }
    }

    static void unpack_span(const MatrixView& matrix, int panel, int lane, int first, float* out) {
        Scales span;
        load_span(scales_of(matrix, panel, first), span);
        for (int k = 0; k < kSpan; k += 4) {
            const uint8_t* slice = slice_of<BlockFormat>(matrix, index_of(matrix, panel, first + k), 0);
            uint8_t levels[kPanel][4];
            write(levels, load_quads(slice, matrix.plane_bytes, k % kBlock / 4));
            float scale = lane_of(span.scales[k / kGroup], lane);
            for (int i = 0; i < 4; i++) {
                if constexpr (kMinimums) out[k + i] = scale * levels[lane][i] + lane_of(span.minimums[k / kGroup], lane);
                else out[k + i] = scale * float(levels[lane][i] - T::kZero);
            }
        }
    }
};
