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

constexpr int kShortTileRows = kIntegerTileRows < 4 ? kIntegerTileRows : 4;

// The defaults, which a format overrides. It must give kName, kBits, kZero, kStoredBytes, and
// parse(stored, span), which reads one of a GGUF file's blocks.
struct BlockTraits {
    static constexpr int kSpan = kBlock, kGroup = kBlock;
    static constexpr int kGroupBits = 0;   // of a group's scale, which is signed unless there are minimums
    static constexpr bool kMinimums = false;
    static constexpr Bound kBound = Bound::none;
    // If set, kBits index these 16 levels.
    static constexpr const uint8_t* kTable = nullptr;
    // The rarer types have fewer heights of tile, which keeps the build short.
    static constexpr int kTallestTile = kIntegerTileRows;

    static constexpr size_t kBytesOfScale = sizeof(uint16_t);
    static INLINE Lanes load_scales(const uint8_t* from) { return load_f16(reinterpret_cast<const uint16_t*>(from)); }
};

template <class T>
struct BlockFormat : T, PackedLevels<T::kBits> {
    using T::kBits, T::kGroup, T::kGroupBits, T::kMinimums, T::kSpan;
    using Levels = PackedLevels<kBits>;

    static constexpr int kBlocks = kSpan / kBlock, kGroups = kSpan / kGroup, kBlockGroups = kBlock / kGroup;
    static constexpr bool kFromFloats = false;
    // A wide tile's integer sums and its float ones take half of the registers each.
    static constexpr int kWideTileRows = kWidePanels > 1 ? 3 : kWidePanels && kBits < 8 ? kTileRows : 0;
    static constexpr int kLookaheads = (kBlocks + 1) / 2;
    static constexpr bool kSumsInMemory = kWidePanels == 1;
    // A panel's span has its scales, any minimums, and then lines of words that hold the groups' integers.
    static constexpr size_t kGroupsAt = (1 + kMinimums) * kPanel * T::kBytesOfScale;
    static constexpr int kGroupLines = ((1 + kMinimums) * kGroups * kGroupBits + 31) / 32;
    static constexpr size_t kScaleBytes = kGroupsAt + 64 * kGroupLines;

    using Activations = Int8Activations<T::kZero, kGroup, T::kBound>;
    using Dot = typename Activations::Dot;
    using Input = typename Activations::Block;

    struct Scales {
        Lanes scales[kGroups], minimums[kGroups];
    };

    static INLINE Quads looked_up(Quads quads) {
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

    // `group` counts within the block, and `index` within the span.
    template <int R, int P, class Source>
    static INLINE void add_group(Rows<R>& rows, int group, const Scales (&spans)[P], int index,
                                 Source levels_at, Lanes (*sums)[P]) {
        auto input = [&](int r) __attribute__((always_inline)) { return &rows.template at<Input>(r); };
        Dot dots[R][P];
        FOR_ROWS FOR_PANELS dots[r][p].start(input(r)->groups[group].start);
        UNROLL for (int quad = group * kGroup / 4; quad < (group + 1) * kGroup / 4; quad++) {
            rows.hide();
            typename Dot::Weights weights[P];
            FOR_PANELS weights[p] = Dot::load(levels_at(quad, p));
            FOR_ROWS FOR_PANELS dots[r][p].add(weights[p], input(r)->values + 4 * quad);
        }
        rows.hide();
        FOR_ROWS FOR_PANELS sums[r][p] = fma(dots[r][p].total(input(r)->step), spans[p].scales[index], sums[r][p]);
        if constexpr (kMinimums) FOR_PANELS {
            Lanes at_zero = spans[p].minimums[index];
            if constexpr (T::kZero != 0) at_zero = fma(spans[p].scales[index], splat(T::kZero), at_zero);
            FOR_ROWS sums[r][p] = fma(at_zero, splat(input(r)->groups[group].sum), sums[r][p]);
        }
    }

    template <int R, int P>
    static INLINE void add_span(Tile tile, int first, Rows<R> rows, Lanes (&sums)[R][P]) {
        fetch_scales<BlockFormat, R, P>(tile);
        Scales spans[P];
        FOR_PANELS load_span(tile.scales + (first / kBlocks * P + p) * kScaleBytes, spans[p]);
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++, tile.ahead += tile.ahead_step, rows.advance(sizeof(Input))) {
            UNROLL for (int group = 0; group < kBlockGroups; group++)
                add_group(rows, group, spans, b * kBlockGroups + group, [&](int quad, int p) __attribute__((always_inline)) {
                    return looked_up(Levels::template stream_levels<BlockFormat, R, P>(tile, first + b, p, quad));
                }, sums);
        }
    }

    struct Expanded {
        Quads weights[kBlocks][kQuads][kWidePanels];
        Scales spans[kWidePanels];
    };

    static INLINE void expand(const Tile& tile, int first, int p, Expanded& out, int place) {
        load_span(tile.scales + (first / kBlocks * kTilePanels + p) * kScaleBytes, out.spans[place]);
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++) {
            const uint8_t* slice = slice_at<BlockFormat, kTilePanels>(tile, 0, first + b, p);
            UNROLL for (int quad = 0; quad < kQuads; quad++)
                out.weights[b][quad][place] = looked_up(Levels::load_levels(slice, tile.plane_bytes, quad));
        }
    }

    template <int R, int P>
    static INLINE void add_expanded(const Expanded& span, Rows<R> rows, Lanes (*sums)[P], Lookahead<BlockFormat>& lookahead) {
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++, rows.advance(sizeof(Input))) {
            if (b % 2 == 0) lookahead();
            UNROLL for (int group = 0; group < kBlockGroups; group++)
                add_group(rows, group, span.spans, b * kBlockGroups + group,
                          [&](int quad, int p) __attribute__((always_inline)) { return span.weights[b][quad][p]; }, sums);
        }
    }

    static INLINE uint8_t* scales_of(const MatrixView& matrix, int panel, int first) {
        return matrix.scales + index_of(matrix, panel, first, kSpan) * kScaleBytes;
    }

    static INLINE void store_span(const MatrixView& matrix, int panel, int lane, int first, const Span& span) {
        for (int k = 0; k < kSpan; k += kBlock) {
            uint32_t quads[kQuads];
            __builtin_memcpy(quads, span.levels + k, kBlock);
            uint8_t* slice = slice_of<BlockFormat>(matrix, index_of(matrix, panel, first + k), 0);
            Levels::store_levels(slice + 4 * lane, matrix.plane_bytes, quads);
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
            write(levels, looked_up(Levels::load_levels(slice, matrix.plane_bytes, k % kBlock / 4)));
            float scale = lane_of(span.scales[k / kGroup], lane);
            for (int i = 0; i < 4; i++) {
                if constexpr (kMinimums) out[k + i] = scale * levels[lane][i] + lane_of(span.minimums[k / kGroup], lane);
                else out[k + i] = scale * float(levels[lane][i] - T::kZero);
            }
        }
    }
};
