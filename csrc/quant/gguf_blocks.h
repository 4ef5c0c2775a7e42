// GGUF's types with a scale for each 32 weights. The first half of a block is in the low nibbles of
// 16 bytes, and the second half in their high nibbles.

// `count` bytes to twice as many levels.
INLINE void split_nibbles(const uint8_t* __restrict bytes, int count, uint8_t* __restrict levels) {
    for (int i = 0; i < count; i++) levels[i] = bytes[i] & 15;
    for (int i = 0; i < count; i++) levels[count + i] = bytes[i] >> 4;
}

// The scale, any minimum, a fifth bit for each level if it has one, and then the nibbles.
template <int LevelBits, bool Minimums> struct NibbleBlock : BlockTraits {
    static constexpr int kBits = LevelBits, kZero = Minimums && kBits == 4 ? 0 : 1 << (kBits - 1);
    static constexpr bool kMinimums = Minimums;
    static constexpr size_t kStoredBytes = 2 + 2 * Minimums + 4 * kBits;

    static INLINE void parse(const uint8_t* stored, ParsedSpan& span) {
        span.scale = read<uint16_t>(stored);
        span.minimum = Minimums ? read<uint16_t>(stored + 2) : 0;
        split_nibbles(stored + kStoredBytes - 16, 16, span.levels);
        if constexpr (kBits == 5) {
            uint32_t fifth_bits = read<uint32_t>(stored + kStoredBytes - 20);
            // The product moves each of four bits to a byte of its own.
            for (int k = 0; k < kBlock; k += 4)
                write(span.levels + k, read<uint32_t>(span.levels + k) | ((fifth_bits >> k & 15) * 0x00204081u & 0x01010101u)
                                                                             << 4);
        }
    }
};

struct Q4_0 : NibbleBlock<4, false> {
    static constexpr const char* kName = "Q4_0";
};

struct Q4_1 : NibbleBlock<4, true> {
    static constexpr const char* kName = "Q4_1";
};

struct Q5_0 : NibbleBlock<5, false> {
    static constexpr const char* kName = "Q5_0";
};

struct Q5_1 : NibbleBlock<5, true> {
    static constexpr const char* kName = "Q5_1";
};

struct Q8_0 : BlockTraits {
    static constexpr const char* kName = "Q8_0";
    static constexpr int kBits = 8, kZero = 128;
    static constexpr size_t kStoredBytes = 34;
    static constexpr bool kFromFloats = true;

    static INLINE Lanes fit_scale(const Lanes* weights) { return largest_of(weights, kBlock) / splat(127); }

    static INLINE void parse(const uint8_t* __restrict stored, ParsedSpan& span) {
        span.scale = read<uint16_t>(stored);
        for (int k = 0; k < kBlock; k++) span.levels[k] = stored[2 + k] ^ 128;
    }
};

// -127 to 113, closer together near zero, plus 128.
constexpr uint8_t kNonLinearLevels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

struct NonLinear : NibbleBlock<4, false> {
    static constexpr int kZero = 128;
    static constexpr const uint8_t* kTable = kNonLinearLevels;
};

struct Iq4Nl : NonLinear {
    static constexpr const char* kName = "IQ4_NL";
};

// Twice the value of each E2M1 float, plus 16.
constexpr uint8_t kFp4Levels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

struct Mxfp4 : BlockTraits {
    static constexpr const char* kName = "MXFP4";
    static constexpr int kBits = 4, kZero = 16;
    static constexpr const uint8_t* kTable = kFp4Levels;
    static constexpr size_t kStoredBytes = 17, kBytesOfScale = 1;

    static INLINE void parse(const uint8_t* stored, ParsedSpan& span) {
        span.scale = stored[0];
        split_nibbles(stored + 1, 16, span.levels);
    }

    // 2^(byte - 128), which is subnormal for the bytes 0 and 1.
    static INLINE Lanes load_scale(const uint8_t* from) {
        int32_t bits[kPanel];
        for (int lane = 0; lane < kPanel; lane++) bits[lane] = greater((from[lane] - 1) * (1 << 23), (from[lane] + 1) << 21);
        return read<Lanes>(bits);
    }
};
