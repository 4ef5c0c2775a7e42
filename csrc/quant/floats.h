// Weights that stay floats, and are widened to f32 as they are loaded. Widening is exact and all
// three sum in the same order, so weights that any two can hold give the same bits in both.

struct F32Activations {
    struct Span {
        static constexpr int kInputs = kBlock;
        float values[kBlock];
    };

    // A wide tile's expanded stripe then has 32 KB. On Ice Lake, half and twice that are a little slower.
    static constexpr int kBits = 32, kStripe = 128;
    static constexpr bool kHasRowScale = false;

    static void prepare(const float* row, int width, int padded, uint8_t* out, size_t stripe_stride) {
        for (int i = 0; i < padded; i += kPanel)
            store(out + i / kStripe * stripe_stride + i % kStripe * sizeof(float), load_first(row + i, width - i));
    }
};

// A block is kPlanes slices along the inputs. F gives kSliceBytes, pack_slice and load_weights.
template <class F> struct FloatFormat {
    using Storage = F;
    using Activations = F32Activations;

    static constexpr int kSpan = kBlock, kPlaneCount = kPlanes, kSpanScales = 0;
    static constexpr size_t kScaleBytes = 0, kStoredBytes = 0;
    static constexpr bool kFromFloats = true, kHasByteLevels = false;

    static void pack_span(const MatrixView& matrix, int panel, int first, const Lanes* weights) {
        UNROLL_BY(1)
        for (int plane = 0; plane < kPlanes; plane++)
            F::pack_slice(weights + plane * kSlice, panel % kTilePanels,
                          block_of<F>(matrix, panel, first) + plane * matrix.plane_bytes);
    }

    static void unpack_span(const MatrixView& matrix, int panel, int lane, int first, float* out) {
        UNROLL_BY(1) for (int k = 0; k < kBlock; k++) {
            const uint8_t* slice = block_of<F>(matrix, panel, first) + k / kSlice * matrix.plane_bytes;
            out[k] = lane_of(F::load_weights(slice, panel % kTilePanels, k % kSlice), lane);
        }
    }

    static void expand(const uint8_t* slices, size_t plane_bytes, int blocks, const Quads*, Quads* out) {
        for (; blocks > 0; blocks--, slices += kTilePanels * F::kSliceBytes) UNROLL_BY(1)
        for (int plane = 0; plane < kPlanes; plane++)
            UNROLL for (int k = 0; k < kSlice; k++, out += kWidePanels) UNROLL for (int p = 0; p < kTilePanels; p++)
                store(out + p, F::load_weights(slices + plane * plane_bytes + p * F::kSliceBytes, p, k));
    }
};

// A slice is [kSlice][kPanel].
struct F32 : FloatFormat<F32> {
    static constexpr const char* kName = "f32";
    static constexpr size_t kSliceBytes = kSlice * kPanel * sizeof(float);

    static void pack_slice(const Lanes* weights, int, uint8_t* out) { __builtin_memcpy(out, weights, kSliceBytes); }
    static INLINE Lanes load_weights(const uint8_t* slice, int, int k) {
        return load(reinterpret_cast<const float*>(slice) + k * kPanel);
    }
};

// The same.
struct F16 : FloatFormat<F16> {
    static constexpr const char* kName = "f16";
    static constexpr size_t kSliceBytes = kSlice * kPanel * sizeof(uint16_t);

    static void pack_slice(const Lanes* weights, int, uint8_t* out) {
        for (int k = 0; k < kSlice; k++) store_f16(reinterpret_cast<uint16_t*>(out) + k * kPanel, weights[k]);
    }
    static INLINE Lanes load_weights(const uint8_t* slice, int, int k) {
        return load_f16(reinterpret_cast<const uint16_t*>(slice) + k * kPanel);
    }
};

// The panels of a tile share their slices; see bf16_place in kernels/lanes.h.
struct Bf16 : FloatFormat<Bf16> {
    static constexpr const char* kName = "bf16";
    static constexpr size_t kSliceBytes = kSlice * kPanel * sizeof(uint16_t);

    static void pack_slice(const Lanes* weights, int p, uint8_t* out) {
        for (int k = 0; k < kSlice; k++) store_bf16(reinterpret_cast<uint16_t*>(out), p, k, weights[k]);
    }
    static INLINE Lanes load_weights(const uint8_t* slice, int p, int k) {
        return load_bf16(reinterpret_cast<const uint16_t*>(slice), p, k);
    }
};
