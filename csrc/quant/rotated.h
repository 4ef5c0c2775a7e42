// The formats that are made at load: w8a8, and the 4 to 6 bits of int4. Weights and activations are
// rotated, and each has one scale for a span of 128, so a sum stays an integer for that long.
//
// Below 8 bits, a block's multiplier and offset turn its levels into bytes (quantiser.h), as in
// QServe (Lin et al. 2024). Where sums are wide, that is done before the products. Where they are
// narrow it is done to each block's sum, which gives the same integer.

template <int kBits>
struct RotatedFormat : PackedLevels<kBits> {
    using Levels = PackedLevels<kBits>;
    using Levels::kSliceBytes;

    static constexpr const char* kName = kBits == 8 ? "w8a8" : kBits == 6 ? "w6a8" : kBits == 5 ? "w5a8" : "w4a8";
    static constexpr int kSpan = kRotatedSpan, kBlocks = kSpan / kBlock;
    static constexpr bool kLines = kBits < 8, kFromFloats = true;
    // A panel's span has f16 scales, and then 16 bits of multipliers and 32 of offsets for each output.
    static constexpr size_t kMultipliersAt = 2 * kPanel, kOffsetsAt = 4 * kPanel, kScaleBytes = (kLines ? 8 : 2) * kPanel;
    static constexpr size_t kStoredBytes = 0;
    static constexpr int kTallestTile = kFloatTileRows;
    static constexpr int kWideTileRows = kWidePanels > (kLines ? 0 : 1) ? kTileRows : 0, kLookaheads = kBlocks;
    static constexpr bool kSumsInMemory = true;

    // With this zero, 16 levels times inputs of kLongestHalf fit in 16 bits.
    static constexpr int kZero = kLines ? 32 : 128;
    using Activations = RotatedActivations<kZero>;
    using Input = typename Activations::Span;
    using SpanDot = typename Activations::SpanDot;
    using BlockDot = typename Activations::BlockDot;

    // A panel's scales for one span.
    struct Header {
        const uint8_t* data;

        INLINE Lanes scale() const { return load_f16(reinterpret_cast<const uint16_t*>(data)); }
        INLINE Bits multipliers(int part) const {
            return __builtin_convertvector(read<HalfBits>(data + kMultipliersAt + part * sizeof(HalfBits)), Bits);
        }
        INLINE Bits offsets(int part) const { return read<Bits>(data + kOffsetsAt + part * sizeof(Bits)); }

        // In both halves of each word.
        INLINE Quads multiplier(int b) const {
            Quads result = splat_quads(halves_of(1, 1));
            if constexpr (kLines) FOR_PARTS result.parts[part] = (multipliers(part) << 16 | multipliers(part)) >> 4 * b & 0x000f000f;
            return result;
        }
        // In each byte.
        INLINE Quads offset(int b) const {
            Quads result{};
            if constexpr (kLines) FOR_PARTS result.parts[part] = (offsets(part) >> 8 * b & 255) * 0x01010101;
            return result;
        }
        // What the level kZero stands for in blocks `b` and `b + 2`, as 16-bit numbers.
        INLINE Quads at_zero(int b) const {
            Quads result;
            FOR_PARTS {
                Bits pair = (multipliers(part) << 8 | multipliers(part)) >> 4 * b & 0x000f000f;
                result.parts[part] = Bits(Halves(pair * kZero + (offsets(part) >> 8 * b & 0x00ff00ff)) - 128);
            }
            return result;
        }
    };

    // No byte carries into the next.
    static INLINE Quads bytes_of(Quads levels, const Quads& multiplier, const Quads& offset) {
        if constexpr (kLines)
            FOR_PARTS levels.parts[part] = Bits(Halves(levels.parts[part]) * Halves(multiplier.parts[part]) + Halves(offset.parts[part]));
        return levels;
    }

    static INLINE Quads weights_of(const Quads& levels, const Quads& multiplier, const Quads& offset) {
        return kNarrowSums ? levels : bytes_of(levels, multiplier, offset);
    }

    // `for_block(b)` gives a function from a quad and a panel to its weights.
    template <int R, int P, class Source>
    static INLINE void add_products(Rows<R> rows, const Header (&headers)[P], Source for_block, Lanes (*sums)[P]) {
        auto input = [&](int r) __attribute__((always_inline)) { return &rows.template at<Input>(r); };
        SpanDot dots[R][P];
        FOR_ROWS FOR_PANELS dots[r][p].start(kNarrowSums ? SpanDot::start_of(0, 0) : input(r)->starts[0]);
        Rows<R> block = rows;
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++, block.advance(kBlock)) {
            auto add_block = [&, weights_at = for_block(b)](auto& to) __attribute__((always_inline)) {
                UNROLL for (int quad = 0; quad < kQuads; quad++) {
                    block.hide();
                    typename SpanDot::Weights weights[P];
                    FOR_PANELS weights[p] = to[0][p].load(weights_at(quad, p));
                    FOR_ROWS FOR_PANELS to[r][p].add(weights[p], block.template at<int8_t[kBlock]>(r) + 4 * quad);
                }
            };
            if constexpr (kNarrowSums) {
                BlockDot halves[R][P];
                FOR_ROWS FOR_PANELS halves[r][p].start(input(r)->starts[b]);
                add_block(halves);
                FOR_PANELS {
                    Quads multiplier = headers[p].multiplier(b);
                    FOR_ROWS dots[r][p].add_pairs(halves[r][p].halves, multiplier);
                }
            } else {
                add_block(dots);
            }
        }
        FOR_PANELS {
            if constexpr (kNarrowSums && kLines)
                UNROLL for (int b = 0; b < 2; b++) {
                    Quads at_zero = headers[p].at_zero(b);
                    FOR_ROWS dots[r][p].add_pairs(at_zero, splat_quads(input(r)->starts[kBlocks + b]));
                }
        }
        rows.hide();
        Lanes scales[P];
        FOR_PANELS scales[p] = headers[p].scale();
        FOR_ROWS FOR_PANELS sums[r][p] = fma(dots[r][p].total(input(r)->step), scales[p], sums[r][p]);
    }

    static INLINE Header header_at(const Tile& tile, int b, int p) {
        return {tile.scales + (b / kBlocks * kTilePanels + p) * kScaleBytes};
    }

    template <int R, int P>
    static INLINE void add_span(Tile tile, int first, Rows<R> rows, Lanes (&sums)[R][P]) {
        fetch_scales<RotatedFormat, R, P>(tile);
        Header headers[P];
        FOR_PANELS headers[p] = header_at(tile, first, p);
        add_products(rows, headers, [&](int b) __attribute__((always_inline)) {
            Tile here = tile;
            here.ahead += b * tile.ahead_step;
            Quads multipliers[P], offsets[P];
            FOR_PANELS multipliers[p] = headers[p].multiplier(b), offsets[p] = headers[p].offset(b);
            return [=](int quad, int p) __attribute__((always_inline)) {
                return weights_of(Levels::template stream_levels<RotatedFormat, R, P>(here, first + b, p, quad), multipliers[p], offsets[p]);
            };
        }, sums);
    }

    struct Expanded {
        Quads weights[kBlocks][kQuads][kWidePanels];
        Header headers[kWidePanels];
    };

    static INLINE void expand(const Tile& tile, int first, int p, Expanded& out, int place) {
        Header header = out.headers[place] = header_at(tile, first, p);
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++) {
            const uint8_t* slice = slice_at<RotatedFormat, kTilePanels>(tile, 0, first + b, p);
            Quads multiplier = header.multiplier(b), offset = header.offset(b), levels[kQuads];
            UNROLL for (int quad = 0; quad < kQuads; quad++) levels[quad] = Levels::load_levels(slice, tile.plane_bytes, quad);
            UNROLL for (int quad = 0; quad < kQuads; quad++) out.weights[b][quad][place] = weights_of(levels[quad], multiplier, offset);
        }
    }

    template <int R, int P>
    static INLINE void add_expanded(const Expanded& span, Rows<R> rows, Lanes (*sums)[P], Lookahead<RotatedFormat>& lookahead) {
        add_products(rows, span.headers, [&](int b) __attribute__((always_inline)) {
            lookahead();
            return [&span, b](int quad, int p) __attribute__((always_inline)) { return span.weights[b][quad][p]; };
        }, sums);
    }

    static INLINE uint8_t* header_of(const MatrixView& matrix, int panel, int first) {
        return matrix.scales + index_of(matrix, panel, first, kSpan) * kScaleBytes;
    }

    static void pack_span(const MatrixView& matrix, int panel, int first, const float (*stored)[kPanel]) {
        SpanWeights weights;
        rotate_panel(stored, weights);
        constexpr int kHighest = (1 << kBits) - 1;
        SpanFit fit = kLines ? fit_levels(weights, kHighest) : fit_bytes(weights);
        auto whole = [](const Lanes& value, int part) { return Bits(__builtin_convertvector(value.parts[part], Ints)); };
        Lanes inverse = inverse_or_zero(fit.scale);
        Quads multipliers{}, offsets{};
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++) {
            const BlockLine& line = fit.lines[b];
            Lanes per_level = splat(1) / line.multiplier;
            Bits quads[kParts][kQuads] = {};
            for (int k = 0; k < kBlock; k++) {
                Lanes level = line.level_of(fma(weights[b * kBlock + k], inverse, splat(128)), per_level, kHighest);
                FOR_PARTS quads[part][k / 4] |= whole(level, part) << k % 4 * 8;
            }
            uint8_t* slice = slice_of<RotatedFormat>(matrix, index_of(matrix, panel, first + b * kBlock), 0);
            FOR_PARTS {
                Levels::store_levels(slice + part * sizeof(Bits), matrix.plane_bytes, quads[part]);
                multipliers.parts[part] |= whole(line.multiplier, part) << 4 * b;
                offsets.parts[part] |= whole(line.offset, part) << 8 * b;
            }
        }
        uint8_t* header = header_of(matrix, panel, first);
        store_f16(reinterpret_cast<uint16_t*>(header), fit.scale);
        if constexpr (kLines) {
            FOR_PARTS write(header + kMultipliersAt + part * sizeof(HalfBits), __builtin_convertvector(multipliers.parts[part], HalfBits));
            write(header + kOffsetsAt, offsets);
        }
    }

    static void unpack_span(const MatrixView& matrix, int panel, int lane, int first, float (&out)[kSpan]) {
        Header header{header_of(matrix, panel, first)};
        float scale = lane_of(header.scale(), lane);
        UNROLL_BY(1) for (int b = 0; b < kBlocks; b++) {
            const uint8_t* slice = slice_of<RotatedFormat>(matrix, index_of(matrix, panel, first + b * kBlock), 0);
            UNROLL for (int quad = 0; quad < kQuads; quad++) {
                uint8_t bytes[kPanel][4];
                write(bytes, bytes_of(Levels::load_levels(slice, matrix.plane_bytes, quad), header.multiplier(b), header.offset(b)));
                for (int i = 0; i < 4; i++) out[b * kBlock + 4 * quad + i] = scale * float(bytes[lane][i] - 128);
            }
        }
        unrotate_span(out);
    }
};
