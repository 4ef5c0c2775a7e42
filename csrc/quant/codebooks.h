// Formats that hold GGUF's grid types and NVFP4 exactly. backends/native/recoding.py takes a file's blocks
// apart, so each comes as its scales and then a byte for each weight: an index into a table of levels.

// A K-quant whose levels lie on both sides of `Zero`.
template <const uint8_t* Table, int IndexBits, int Zero, int Group> struct Codebook : BlockTraits {
    static constexpr int kBits = IndexBits, kZero = Zero, kSpan = kLongestSpan, kGroup = Group, kGroupBits = 8;
    static constexpr const uint8_t* kTable = Table;
    static constexpr size_t kStoredBytes = 2 + kSpan / kGroup + kSpan;

    static INLINE void parse(const uint8_t* __restrict stored, ParsedSpan& span) {
        span.scale = read<uint16_t>(stored);
        __builtin_memcpy(span.group_scales, stored + 2, kSpan / kGroup);
        for (int k = 0; k < kSpan; k++) span.levels[k] = stored[kStoredBytes - kSpan + k] & ((1 << kBits) - 1);
    }
};

// An index's top bit is its sign, and the others count up through the magnitudes.
constexpr uint8_t kIq3SLevels[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};
constexpr uint8_t kIq3XxsLevels[16] = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0};
constexpr uint8_t kIq2Levels[16] = {51, 68, 86, 43, 35, 18, 0, 43};
constexpr uint8_t kIq1Levels[16] = {10, 16, 18, 9, 8, 2, 0, 9};

struct Iq3SCodes : Codebook<kIq3SLevels, 4, 15, 32> {
    static constexpr const char* kName = "iq3_s_codes";
};

struct Iq3XxsCodes : Codebook<kIq3XxsLevels, 4, 31, 32> {
    static constexpr const char* kName = "iq3_xxs_codes";
};

struct Iq2Codes : Codebook<kIq2Levels, 3, 43, 16> {
    static constexpr const char* kName = "iq2_codes";
};

struct Iq1Codes : Codebook<kIq1Levels, 3, 9, 16> {
    static constexpr const char* kName = "iq1_codes";
};

// MXFP4's levels, with an f16 scale for each half of a block. The second lies where a minimum would.
struct Nvfp4Codes : BlockTraits {
    static constexpr const char* kName = "nvfp4_codes";
    static constexpr int kBits = 4, kZero = Mxfp4::kZero, kGroup = kBlock / 2;
    static constexpr const uint8_t* kTable = kFp4Levels;
    static constexpr bool kMinimums = true;
    static constexpr size_t kStoredBytes = 4 + kBlock;

    static INLINE void parse(const uint8_t* __restrict stored, ParsedSpan& span) {
        span.scale = read<uint16_t>(stored);
        span.minimum = read<uint16_t>(stored + 2);
        for (int k = 0; k < kBlock; k++) span.levels[k] = stored[4 + k] & 15;
    }
};

template <class T, bool Halves> struct SplitBlockFormat : GgufStorage<T, false> {
    using Storage = SplitBlockFormat;
    using Activations = BlockActivations<T::kZero, Halves, true>;
    static constexpr int kScaleAt = 0, kSpanScales = 2;

    static INLINE void unpack_header(const uint8_t* header, Quads* out) {
        store(out, T::load_scale(header));
        store(out + 1, Storage::load_minimum(header));
    }

    static void unpack_span(const MatrixView& matrix, int panel, int lane, int first, float* out) {
        Quads quads[kQuads], scales[2];
        Storage::load_blocks(block_of<Storage>(matrix, panel, first), matrix.plane_bytes, 1, quads, 1);
        unpack_header(header_of<Storage>(matrix, panel, first), scales);
        UNROLL_BY(1)
        for (int k = 0; k < kBlock; k++)
            out[k] = lane_of(read<Lanes>(scales + k / T::kGroup), lane) * float(T::kTable[level_at(quads, k, lane)] - T::kZero);
    }
};
