// The tiles in C++, for NEON and the portable kernels. The generator in x86/ writes the same arithmetic for x86-64.
//
// The including file defines add_quad_products, which adds unsigned weights times signed inputs in fours,
// and from_biased. With kSignedWeights, 8-bit weights lose their 128 as they are loaded.

constexpr size_t kPrefetchDistance = 1280;  // bytes in each plane

template <class F, int R, bool Wide> struct TileCode {
    using Span = typename F::Activations::Span;
    static constexpr bool kIsSigned = kSignedWeights && F::kHasByteLevels;
    Tile& tile;
    const uint8_t* stored = static_cast<const uint8_t*>(tile.weights);
    const Quads *expanded = static_cast<const Quads*>(tile.weights), *scales = static_cast<const Quads*>(tile.scales);
    const Span* span = reinterpret_cast<const Span*>(tile.inputs);
    uintptr_t ahead = tile.ahead + (Wide ? 0 : kPrefetchDistance);

    // After the `done`th.
    INLINE void next_span(size_t done) {
        constexpr int kSpans = F::Activations::kStripe / Span::kInputs;
        if (done % kSpans) span++;
        else span = reinterpret_cast<const Span*>(reinterpret_cast<const uint8_t*>(span + 1 - kSpans) + tile.stripe_stride);
    }
    INLINE const Span& row(int r) const {
        return *reinterpret_cast<const Span*>(reinterpret_cast<const uint8_t*>(span) + r * kStripeBytes<typename F::Activations>);
    }
    INLINE Lanes scale(int line) const { return read<Lanes>(scales + line); }

    // Fetches `lines` of each plane.
    INLINE void fetch_ahead(int lines, int inputs) {
        UNROLL for (int line = 0; line < (Wide ? 1 : lines); line++) UNROLL for (int plane = 0; plane < F::kPlaneCount; plane++)
            fetch<Wide ? kL2 : kL1>(nullptr, ahead + plane * tile.plane_bytes + 64 * line);
        ahead += inputs / 8 * tile.ahead_step;
    }

    INLINE void add_floats() {
        Lanes sums[R];
        FOR_ROWS sums[r] = tile.sums[r];
        for (size_t b = 0; b < tile.spans; next_span(++b), stored += F::kSliceBytes)
            UNROLL_BY(1) for (int plane = 0; plane < kPlanes; plane++) {
                fetch_ahead(F::kSliceBytes / 64 / kPlanes, kSlice);
                UNROLL for (int k = 0; k < kSlice; k++) {
                    Lanes weights = F::load_weights(stored + plane * tile.plane_bytes, 0, k);
                    FOR_ROWS sums[r] = fma(weights, splat(row(r).values[plane * kSlice + k]), sums[r]);
                }
            }
        FOR_ROWS tile.sums[r] = sums[r];
    }

    INLINE void start(Quads (&dots)[R], int word) const {
        FOR_ROWS dots[r] = splat_quads(kIsSigned ? kBias : row(r).words[word]);
    }

    // `Count` quads from `First`, of the span's block `b`.
    template <int First, int Count> INLINE void add_quads(Quads (&dots)[R], int b) const {
        Quads block[Count];
        if constexpr (!Wide)
            for_counts(kUpTo<Count>, [&](auto quad) INLINE_LAMBDA {
                block[quad.value] = F::decode(F::template load_quads<First + quad.value>(stored, tile.plane_bytes), scales, b);
            });
        UNROLL for (int quad = 0; quad < Count; quad++) {
            Quads weights = Wide ? expanded[First + quad] : block[quad];
            if constexpr (kIsSigned) FOR_PARTS weights.parts[part] ^= 0x80808080;
            FOR_ROWS dots[r] =
                add_quad_products(dots[r], weights, splat_word(read<int32_t>(row(r).values + b * kBlock + 4 * (First + quad))));
        }
    }

    INLINE void next_block() {
        fetch_ahead(F::kSliceBytes / 64, kBlock);
        stored += F::kSliceBytes, expanded += Wide * kQuads;
    }

    // One dot lasts for the span, which is a block or a rotated span.
    INLINE void add_whole_span() {
        Quads dots[R];
        start(dots, 0);
        UNROLL_BY(1) for (int b = 0; b < Span::kInputs / kBlock; b++, next_block()) add_quads<0, kQuads>(dots, b);
        FOR_ROWS {
            Lanes sum = fma(from_biased(dots[r], row(r).step, row(r).bias), scale(F::kScaleAt), tile.sums[r]);
            if constexpr (Span::kInputs == kBlock && F::kSpanScales > 1)
                sum = fma(scale(1), splat(read<float>(&row(r).words[1])), sum);
            tile.sums[r] = sum;
        }
    }

    // Each half of a block has a float scale.
    INLINE void add_split_block() {
        Quads dots[R];
        for_counts(kUpTo<2>, [&](auto group) INLINE_LAMBDA {
            start(dots, group.value);
            add_quads<group.value * kQuads / 2, kQuads / 2>(dots, 0);
            FOR_ROWS tile.sums[r] = fma(from_biased(dots[r], row(r).step, row(r).bias), scale(group.value), tile.sums[r]);
        });
        next_block();
    }

    INLINE void add_groups() {
        constexpr int kTogether = kBlock / F::kGroup;
        Quads totals[R] = {}, dots[R];
        UNROLL_BY(1)
        for (int b = 0; b < Span::kInputs / kBlock; b++, next_block())
            for_counts(kUpTo<kTogether>, [&](auto index) INLINE_LAMBDA {
                int group = b * kTogether + index.value;
                if constexpr (F::kMinimums) FOR_ROWS dots[r] = {};
                else start(dots, group);
                add_quads<index.value * F::kGroup / 4, F::kGroup / 4>(dots, b);
                FOR_ROWS totals[r] = add_scaled(totals[r], dots[r], scales[group]);
            });
        UNROLL_BY(1) for (int r = 0; r < R; r++) {
            Lanes sum = to_floats(totals[r]) * scale(F::kScaleAt);
            if constexpr (F::kMinimums) {
                Quads minimum{};
                UNROLL for (int pair = 0; pair < F::kPairs; pair++) FOR_PARTS minimum.parts[part] +=
                    pair_products(scales[F::kScaleAt + 1 + pair].parts[part], splat_word(row(r).words[pair]));
                sum = fma(to_floats(minimum), scale(F::kSpanScales - 1), sum);
            }
            tile.sums[r] = fma(sum, splat(row(r).step), tile.sums[r]);
        }
    }

    INLINE void add_integers() {
        constexpr int kEach = F::kSpan / Span::kInputs;
        const uint8_t* header = static_cast<const uint8_t*>(tile.scales);
        Quads own_scales[kEach * F::kSpanScales];
        for (size_t done = 0; done < tile.spans; next_span(++done), scales += F::kSpanScales) {
            if (!Wide && done % kEach == 0) {
                UNROLL for (size_t line = 0; line < F::kScaleBytes; line += 64) fetch(header, 1024 + line);
                F::unpack_header(header, own_scales);
                header += F::kScaleBytes, scales = own_scales;
            }
            if constexpr (Span::kInputs == kLongestSpan) add_groups();
            else if constexpr (Span::kInputs > kBlock) add_whole_span();
            else if constexpr (F::kGroup < kBlock) add_split_block();
            else add_whole_span();
        }
    }

    static void run(Tile& tile) {
        if constexpr (F::kScaleBytes == 0) TileCode{tile}.add_floats();
        else TileCode{tile}.add_integers();
    }
};

// The heights of narrow tiles, and whether integers have wide ones.
template <int FloatRows, int IntegerRows, bool HasWide> struct Compiled {
    static_assert(kTilePanels == 1 && kWidePanels == 1);
    static constexpr bool kHalves = false;

    template <class F, int... Lower> static constexpr TileHeights narrow(std::integer_sequence<int, Lower...>) {
        return {sizeof...(Lower), {TileCode<F, Lower + 1, false>::run...}};
    }

    template <class F> static constexpr Tiles tiles() {
        Tiles tiles{narrow<F>(kUpTo < F::kScaleBytes ? IntegerRows : FloatRows >), {}};
        if constexpr (HasWide && F::kScaleBytes > 0) {
            tiles.wide.tallest = kTileRows;
            tiles.wide.by_rows[kTileRows - 1] = TileCode<F, kTileRows, true>::run;
            tiles.wide.by_rows[kTileRows - 2] = TileCode<F, kTileRows - 1, true>::run;
        }
        return tiles;
    }
};
