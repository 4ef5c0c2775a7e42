// Weights that stay floats, and are widened to f32 as they are loaded. Widening is exact and all
// three sum in the same order, so weights that any two can hold give the same bits in both.

template <class F>
struct FloatFormat : SlicedFormat<F> {
    static constexpr size_t kScaleBytes = 0;
    static constexpr int kTallestTile = kFloatTileRows;
    // Narrow tiles already reach the FMA peak, with the widening on other ports.
    static constexpr int kWideTileRows = kWidePanels > 1 ? kTileRows : 0, kLookaheads = kPlanes;
    static constexpr bool kSumsInMemory = false;
    using Activations = F32Activations;

    static INLINE float weight_at(const uint8_t* slice, int p, int lane, int k) {
        return lane_of(F::load_weights(slice, p, k), lane);
    }

    template <int R, int P>
    static INLINE void add_products(const Lanes (&weights)[P], Rows<R>& rows, int k, Lanes (*sums)[P]) {
        FOR_ROWS FOR_PANELS sums[r][p] = accumulate(weights[p], splat(rows.template at<float[kSlice]>(r)[k]), sums[r][p]);
        rows.hide();
    }

    template <int R, int P>
    static INLINE void add_span(const Tile& tile, int b, Rows<R> rows, Lanes (&sums)[R][P]) {
        constexpr int kLineSteps = 64 * kSlice / F::kSliceBytes, kLines = kSlice * P / kLineSteps;
        static_assert(kLines % kPlanes == 0);
        UNROLL_BY(kFloatPlanesUnrolled) for (int plane = 0; plane < kPlanes; plane++) {
            UNROLL for (int i = 0; i < kSlice; i++) {
                Lanes weights[P];
                FOR_PANELS {
                    if ((i * P + p) % kLineSteps == 0) fetch_line<F, R, P>(tile, b, (i * P + p) / kLineSteps, plane * kLines / kPlanes * 64);
                    weights[p] = F::load_weights(slice_at<F, P>(tile, plane, b, p), p, i);
                }
                add_products(weights, rows, i, sums);
            }
            rows.advance(kSlice * sizeof(float));
        }
    }

    struct Expanded {
        Lanes weights[kBlock][kWidePanels];
    };

    static INLINE void expand(const Tile& tile, int b, int p, Expanded& out, int place) {
        for (int plane = 0; plane < kPlanes; plane++)
            UNROLL for (int i = 0; i < kSlice; i++)
                out.weights[plane * kSlice + i][place] = F::load_weights(slice_at<F, kTilePanels>(tile, plane, b, p), p, i);
    }

    template <int R, int P>
    static INLINE void add_expanded(const Expanded& block, Rows<R> rows, Lanes (*sums)[P], Lookahead<F>& lookahead) {
        UNROLL_BY(1) for (int first = 0; first < kBlock; first += kSlice) {
            lookahead();
            UNROLL for (int i = 0; i < kSlice; i++) add_products(block.weights[first + i], rows, i, sums);
            rows.advance(kSlice * sizeof(float));
        }
    }
};

// A slice is [kSlice][kPanel].
struct F32 : FloatFormat<F32> {
    static constexpr const char* kName = "f32";
    static constexpr size_t kSliceBytes = kSlice * kPanel * sizeof(float);

    static void pack_slice(const float (*weights)[kPanel], Lanes, int, uint8_t* out) {
        __builtin_memcpy(out, weights, kSliceBytes);
    }
    static INLINE Lanes load_weights(const uint8_t* slice, int, int k) {
        return load(reinterpret_cast<const float*>(slice) + k * kPanel);
    }
};

// The same.
struct F16 : FloatFormat<F16> {
    static constexpr const char* kName = "f16";
    static constexpr size_t kSliceBytes = kSlice * kPanel * sizeof(uint16_t);

    static void pack_slice(const float (*weights)[kPanel], Lanes, int, uint8_t* out) {
        for (int k = 0; k < kSlice; k++) store_f16(reinterpret_cast<uint16_t*>(out) + k * kPanel, load(weights[k]));
    }
    static INLINE Lanes load_weights(const uint8_t* slice, int, int k) {
        return load_f16(reinterpret_cast<const uint16_t*>(slice) + k * kPanel);
    }
};

// The panels of a tile share their slices; see bf16_place in kernels/lanes.h.
struct Bf16 : FloatFormat<Bf16> {
    static constexpr const char* kName = "bf16";
    static constexpr size_t kSliceBytes = kSlice * kPanel * sizeof(uint16_t);

    static void pack_slice(const float (*weights)[kPanel], Lanes, int p, uint8_t* out) {
        for (int k = 0; k < kSlice; k++) store_bf16(reinterpret_cast<uint16_t*>(out), p, k, load(weights[k]));
    }
    static INLINE Lanes load_weights(const uint8_t* slice, int p, int k) {
        return load_bf16(reinterpret_cast<const uint16_t*>(slice), p, k);
    }
};
