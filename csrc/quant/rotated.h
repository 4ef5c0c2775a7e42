// The formats that are made at load: w8a8, and the 4 to 6 bits of int4. Weights and activations are
// rotated, and each has one scale for a span of 128, so a sum stays an integer for that long.
//
// Below 8 bits, a block's multiplier and offset turn its levels into bytes (quantiser.h), as in
// QServe (Lin et al. 2024). With halves that is done to each block's sum, as in the K-quants.
// With words it is done before the products, which gives the same integer.

template <int LevelBits, bool InRuns> struct RotatedStorage : PackedLevels<LevelBits> {
    using Levels = PackedLevels<LevelBits>;

    static constexpr int kBits = LevelBits, kSpan = kRotatedSpan, kBlocks = kSpan / kBlock;
    static constexpr const char* kName = kBits == 8 ? "w8a8" : kBits == 6 ? "w6a8" : kBits == 5 ? "w5a8" : "w4a8";
    static constexpr bool kLines = kBits < 8, kFromFloats = true;
    // A panel's span has f16 scales, and then 16 bits of multipliers and 32 of offsets for each output.
    static constexpr size_t kMultipliersAt = 2 * kPanel, kOffsetsAt = 4 * kPanel, kScaleBytes = (kLines ? 8 : 2) * kPanel;
    static constexpr size_t kStoredBytes = 0;

    static constexpr int place_of(int k) { return InRuns ? place_in_runs(k, kSpan) : k; }

    static void pack_span(const MatrixView& matrix, int panel, int first, const Lanes* stored) {
        SpanWeights weights;
        rotate_panel(stored, weights);
        SpanFit fit = kLines ? fit_levels(weights, Levels::kHighest) : fit_bytes(weights);
        auto whole = [](const Lanes& value, int part) { return Bits(__builtin_convertvector(value.parts[part], Ints)); };
        Lanes inverse = inverse_or_zero(fit.scale);
        Quads multipliers{}, offsets{}, quads[kSpan / 4] = {};
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++) {
            const BlockLine& line = fit.lines[b];
            Lanes per_level = splat(1) / line.multiplier;
            UNROLL_BY(1)
            for (int k = b * kBlock; k < (b + 1) * kBlock; k++)
                put_level(quads, place_of(k), line.level_of(fma(weights[k], inverse, splat(128)), per_level, Levels::kHighest));
            FOR_PARTS {
                multipliers.parts[part] |= whole(line.multiplier, part) << 4 * b;
                offsets.parts[part] |= whole(line.offset, part) << 8 * b;
            }
        }
        for (int k = 0; k < kSpan; k += kBlock)
            Levels::store_block(block_of<Levels>(matrix, panel, first + k), matrix.plane_bytes, quads + k / 4);
        uint8_t* header = header_of<RotatedStorage>(matrix, panel, first);
        store_f16(reinterpret_cast<uint16_t*>(header), fit.scale);
        if constexpr (kLines) {
            FOR_PARTS write(header + kMultipliersAt + part * sizeof(HalfBits),
                            __builtin_convertvector(multipliers.parts[part], HalfBits));
            write(header + kOffsetsAt, offsets);
        }
    }

    static void unpack_span(const MatrixView& matrix, int panel, int lane, int first, float (&out)[kSpan]) {
        const uint8_t* header = header_of<RotatedStorage>(matrix, panel, first);
        float scale = lane_of(load_f16(reinterpret_cast<const uint16_t*>(header)), lane);
        Quads quads[kSpan / 4];
        Levels::load_blocks(block_of<Levels>(matrix, panel, first), matrix.plane_bytes, kBlocks, quads, 1);
        UNROLL_BY(1) for (int k = 0; k < kSpan; k++) {
            int byte = level_at(quads, place_of(k), lane), b = k / kBlock;
            if constexpr (kLines)
                byte =
                    byte * (read<uint16_t>(header + kMultipliersAt + 2 * lane) >> 4 * b & 15) + header[kOffsetsAt + 4 * lane + b];
            out[k] = scale * float(byte - 128);
        }
        unrotate_span(out);
    }
};

template <int LevelBits, bool Halves, bool Lines = (LevelBits < 8)> struct RotatedFormat
    : RotatedStorage<LevelBits, Halves && Lines> {
    using Storage = RotatedStorage<LevelBits, Halves && Lines>;
    using Storage::kBlocks;
    using Activations = RotatedActivations<Lines, Halves>;

    static constexpr bool kHasByteLevels = !Halves || !Lines, kDecodes = Lines && !Halves;
    // With halves: each run's multipliers, the scale, and what the level kZero stands for in each run.
    // With words: each block's multiplier and offset, and the scale.
    static constexpr int kScaleAt = Halves ? (Lines ? 2 : kBlocks) : Lines * 2 * kBlocks,
                         kSpanScales = kScaleAt + 1 + 2 * (Halves && Lines);
    // 4-bit levels fit a half as they are, which saves them the start.
    static constexpr int kZero = LevelBits == 4 ? 0 : Activations::kZero;

    static INLINE void unpack_header(const uint8_t* header, Quads* out) {
        store(out + kScaleAt, load_f16(reinterpret_cast<const uint16_t*>(header)));
        FOR_PARTS {
            if constexpr (Lines) {
                Bits multipliers =
                    __builtin_convertvector(read<HalfBits>(header + Storage::kMultipliersAt + part * sizeof(HalfBits)), Bits);
                Bits offsets = read<Bits>(header + Storage::kOffsetsAt + part * sizeof(Bits));
                UNROLL for (int b = 0; b < (Halves ? 2 : kBlocks); b++) {
                    Bits pair = (multipliers << (Halves ? 8 : 16) | multipliers) >> 4 * b & 0x000f000f;
                    out[Halves ? b : 2 * b].parts[part] = pair;
                    if constexpr (Halves)
                        out[3 + b].parts[part] = Bits(Shorts(pair * kZero + (offsets >> 8 * b & 0x00ff00ff)) - 128);
                    else out[2 * b + 1].parts[part] = in_each_byte(1) * (offsets >> 8 * b & 255);
                }
            } else {
                UNROLL for (int run = 0; run < kScaleAt; run++) out[run].parts[part] = splat_word(halves_of(1, 1));
            }
        }
    }

    // No byte carries into the next.
    static INLINE Quads decode(Quads levels, const Quads* scales, int b) {
        if constexpr (kDecodes)
            FOR_PARTS levels.parts[part] =
                Bits(Shorts(levels.parts[part]) * Shorts(scales[2 * b].parts[part]) + Shorts(scales[2 * b + 1].parts[part]));
        return levels;
    }

    static void expand(const uint8_t* slices, size_t plane_bytes, int blocks, const Quads* scales, Quads* out) {
        expand_levels<RotatedFormat>(slices, plane_bytes, blocks, scales, out, kSpanScales);
    }
};
