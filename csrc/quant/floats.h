// Weights that stay floats, and are widened to f32 as they are loaded. Widening is exact and all
// three sum in the same order, so weights that any two can hold give the same bits in both.

template <class F>
struct FloatFormat : SlicedFormat<F> {
    static constexpr size_t kScaleBytes = 0;
    static constexpr int kTallestTile = kFloatTileRows;
    using Activations = F32Activations;

    static INLINE float weight_at(const uint8_t* slice, int p, int lane, int k) {
        return lane_of(F::load_weights(slice, p, k), lane);
    }

    template <int R, int P>
    static INLINE void add_span(const Tile& tile, int b, Lanes (&sums)[R][P]) {
        constexpr int kLineSteps = 64 * kSlice / F::kSliceBytes, kLines = kSlice * P / kLineSteps;
        UNROLL_BY(kFloatPlanesUnrolled) for (int plane = 0; plane < kPlanes; plane++) {
            UNROLL for (int i = 0; i < kSlice; i++) {
                int k = plane * kSlice + i;
                Lanes weights[P];
                FOR_PANELS {
                    if ((i * P + p) % kLineSteps == 0)
                        fetch_line<F, R, P>(tile, b, size_t(plane) * kLines + (i * P + p) / kLineSteps);
                    weights[p] = F::load_weights(slice_at<F, P>(tile, plane, b, p), p, i);
                }
                FOR_ROWS {
                    auto* row = reinterpret_cast<const float*>(tile.rows + r * tile.row_stride) + b * kBlock;
                    FOR_PANELS sums[r][p] = fma(weights[p], splat(row[k]), sums[r][p]);
                }
            }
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
