// How GGUF's types lie in a matrix. All are unsigned levels of 2 to 8 bits, and differ only in the
// constants of BlockTraits and in how a file lays out their bytes.
//
// A span of 32 or 256 inputs has an f16 scale for each output. In a span of 256, each group of 16 or
// 32 inputs multiplies that by a small integer of its own. Minimums, if any, are stored likewise:
//
//   weight = scale * (level - zero)      or, with minimums,      scale * level + minimum

// One output's span, taken apart.
struct ParsedSpan {
    uint8_t levels[kLongestSpan];
    int8_t group_scales[kLongestSpan / 16], group_minimums[kLongestSpan / 16];
    uint16_t scale, minimum;  // f16
};

// The defaults, which a type overrides. It must give kName, kBits, kZero, kStoredBytes, and
// parse(stored, span), which reads one of a GGUF file's blocks.
struct BlockTraits {
    static constexpr int kSpan = kBlock, kGroup = kBlock;
    static constexpr int kGroupBits = 0;  // of a group's scale, which is signed unless there are minimums
    static constexpr bool kMinimums = false;
    // If set, kBits index these 16 levels.
    static constexpr const uint8_t* kTable = nullptr;
    // If set, the type can be made from floats too, and gives fit_scale.
    static constexpr bool kFromFloats = false;

    static constexpr size_t kBytesOfScale = sizeof(uint16_t);
    static INLINE Lanes load_scale(const uint8_t* from) { return load_f16(reinterpret_cast<const uint16_t*>(from)); }
};

// A block of a panel's spans. With `InRuns`, the levels take the order of place_in_runs.
template <bool InRuns> NOINLINE void gather_block(const ParsedSpan (&spans)[kPanel], int block, Quads (&out)[kQuads]) {
    uint32_t words[kQuads][kPanel];
    for (int lane = 0; lane < kPanel; lane++) UNROLL for (int quad = 0; quad < kQuads; quad++) {
            const uint8_t* levels = spans[lane].levels + (InRuns ? 2 : 4) * (block * kQuads + quad);
            words[quad][lane] = InRuns ? read<uint16_t>(levels) | uint32_t(read<uint16_t>(levels + kLongestSpan / 2)) << 16
                                       : read<uint32_t>(levels);
        }
    write(out, words);
}

template <class T, bool InRuns> struct GgufStorage : T, PackedLevels<T::kBits> {
    using T::kBits, T::kGroup, T::kGroupBits, T::kMinimums, T::kSpan;
    using Levels = PackedLevels<kBits>;

    static constexpr int kGroups = kSpan / kGroup, kPairs = kGroups / 2;
    static constexpr bool kHasByteLevels = T::kZero == 128, kDecodes = T::kTable != nullptr;
    // A panel's span has its scales, any minimums, and then lines of words that hold the groups' integers.
    // The first half of each word is for the first half of the span.
    static constexpr size_t kGroupsAt = (1 + kMinimums) * kPanel * T::kBytesOfScale;
    static constexpr int kGroupLines = ((1 + kMinimums) * kPairs * kGroupBits + 15) / 16;
    static constexpr size_t kScaleBytes = kGroupsAt + 64 * kGroupLines;

    static INLINE Quads decode(Quads levels, const Quads*, int) {
        if constexpr (kDecodes) FOR_PARTS levels.parts[part] = Bits(look_up(T::kTable, Ints(levels.parts[part])));
        return levels;
    }

    static void expand(const uint8_t* slices, size_t plane_bytes, int blocks, const Quads* scales, Quads* out) {
        expand_levels<GgufStorage>(slices, plane_bytes, blocks, scales, out, 0);
    }

    static INLINE Lanes load_minimum(const uint8_t* header) {
        return kMinimums ? T::load_scale(header + kGroupsAt / 2) : splat(0);
    }

    // The `index`th pair of the groups' scales and then of their minimums. It may lie across two lines.
    static INLINE Bits group_pair(const uint8_t* header, int index, int part) {
        const uint8_t* words = header + kGroupsAt + index * kGroupBits / 16 * 64 + part * sizeof(Bits);
        int bit = index * kGroupBits % 16, over = bit + kGroupBits - 16;
        Shorts own = read<Shorts>(words);
        if (kMinimums && bit == 0) return Bits(own & ((1 << kGroupBits) - 1));
        Shorts top = over <= 0 ? own << -over : own >> over | read<Shorts>(words + 64) << (16 - over);
        return kMinimums ? Bits(top >> (16 - kGroupBits)) : Bits(SignedShorts(top) >> (16 - kGroupBits));
    }

    static INLINE Lanes group_integer(const uint8_t* header, int group, bool of_minimum) {
        Quads integers;
        FOR_PARTS integers.parts[part] =
            signed_half(group_pair(header, of_minimum * kPairs + group % kPairs, part), group / kPairs);
        return to_floats(integers);
    }

    static INLINE void store_header(uint8_t* header, int lane, const ParsedSpan& span) {
        __builtin_memcpy(header + lane * T::kBytesOfScale, &span.scale, T::kBytesOfScale);
        if constexpr (kMinimums) write(header + kGroupsAt / 2 + lane * sizeof span.minimum, span.minimum);
        if constexpr (kGroupBits > 0) {
            static_assert(kGroupLines <= 4);
            UNROLL for (int half = 0; half < 2; half++) {
                uint64_t bits = 0;
                UNROLL for (int index = 0; index < (1 + kMinimums) * kPairs; index++) {
                    int value = (index < kPairs ? span.group_scales : span.group_minimums)[half * kPairs + index % kPairs];
                    bits |= uint64_t(value & ((1 << kGroupBits) - 1)) << index * kGroupBits;
                }
                UNROLL for (int line = 0; line < kGroupLines; line++)
                    write(header + kGroupsAt + 64 * line + 4 * lane + 2 * half, uint16_t(bits >> 16 * line));
            }
        }
    }

    static void repack(const MatrixView& matrix, int panel, const uint8_t* stored, int outputs) {
        size_t row_bytes = matrix.inputs / kSpan * T::kStoredBytes;
        ParsedSpan spans[kPanel] = {};
        for (int first = 0; first < matrix.inputs; first += kSpan, stored += T::kStoredBytes) {
            uint8_t* header = header_of<GgufStorage>(matrix, panel, first);
            UNROLL_BY(1) for (int lane = 0; lane < outputs; lane++) {
                T::parse(stored + lane * row_bytes, spans[lane]);
                store_header(header, lane, spans[lane]);
            }
            UNROLL_BY(1) for (int b = 0; b < kSpan / kBlock; b++) {
                Quads quads[kQuads];
                gather_block<InRuns>(spans, b, quads);
                Levels::store_block(block_of<Levels>(matrix, panel, first + b * kBlock), matrix.plane_bytes, quads);
            }
        }
    }

    static void pack_span(const MatrixView& matrix, int panel, int first, const Lanes* weights) {
        Lanes scale = stored_scale(T::fit_scale(weights), weights, kBlock), inverse = inverse_or_zero(scale);
        store_f16(reinterpret_cast<uint16_t*>(header_of<GgufStorage>(matrix, panel, first)), scale);
        Quads quads[kQuads] = {};
        UNROLL_BY(1)
        for (int k = 0; k < kBlock; k++)
            put_level(quads, k, round_within(weights[k] * inverse, -T::kZero, Levels::kHighest - T::kZero) + splat(T::kZero));
        Levels::store_block(block_of<Levels>(matrix, panel, first), matrix.plane_bytes, quads);
    }

    static void unpack_span(const MatrixView& matrix, int panel, int lane, int first, float* out) {
        const uint8_t* header = header_of<GgufStorage>(matrix, panel, first);
        Quads quads[kSpan / 4];
        Levels::load_blocks(block_of<Levels>(matrix, panel, first), matrix.plane_bytes, kSpan / kBlock, quads, 1);
        UNROLL_BY(1) for (int group = 0; group < kGroups; group++) {
            Lanes scales = T::load_scale(header), minimums = load_minimum(header);
            if constexpr (kGroupBits > 0) scales = scales * group_integer(header, group, false);
            if constexpr (kGroupBits > 0 && kMinimums) minimums = minimums * group_integer(header, group, true);
            float scale = lane_of(scales, lane), minimum = lane_of(minimums, lane);
            UNROLL_BY(1) for (int k = group * kGroup; k < (group + 1) * kGroup; k++) {
                int level = level_at(quads, InRuns ? place_in_runs(k, kSpan) : k, lane);
                if constexpr (kDecodes) level = T::kTable[level];
                out[k] = kMinimums ? scale * float(level) + minimum : scale * float(level - T::kZero);
            }
        }
    }
};
