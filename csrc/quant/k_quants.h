// GGUF's types with spans of 256 weights. A file subtracts their minimums, so the sign is turned here.

constexpr uint16_t kF16Sign = 0x8000;

// Adds `Width` bits from each of 32 bytes, from `bit` up, to a block's levels at `place`.
template <int Width> INLINE void add_bits(const uint8_t* __restrict bytes, int bit, int place, uint8_t* __restrict levels) {
    for (int k = 0; k < kBlock; k += 4)
        write(levels + k, read<uint32_t>(levels + k) | (read<uint32_t>(bytes + k) >> bit & in_each_byte((1 << Width) - 1))
                                                           << place);
}

// Each run of 32 bytes holds two bits of four blocks.
INLINE void add_bit_pairs(const uint8_t* bytes, int place, ParsedSpan& span) {
    for (int b = 0; b < 8; b++) add_bits<2>(bytes + b / 4 * kBlock, b % 4 * 2, place, span.levels + b * kBlock);
}

// One run holds a bit of all eight.
INLINE void add_single_bits(const uint8_t* bytes, int place, ParsedSpan& span) {
    for (int b = 0; b < 8; b++) add_bits<1>(bytes, b, place, span.levels + b * kBlock);
}

template <int LevelBits, int Group, int GroupBits, bool Minimums, size_t StoredBytes> struct KQuant : BlockTraits {
    static constexpr int kBits = LevelBits, kZero = Minimums ? 0 : 1 << (kBits - 1);
    static constexpr int kSpan = kLongestSpan, kGroup = Group, kGroupBits = GroupBits;
    static constexpr bool kMinimums = Minimums;
    static constexpr size_t kStoredBytes = StoredBytes;
};

struct Q2K : KQuant<2, 16, 4, true, 84> {
    static constexpr const char* kName = "Q2_K";

    static INLINE void parse(const uint8_t* stored, ParsedSpan& span) {
        span = {{}, {}, {}, read<uint16_t>(stored + 80), uint16_t(read<uint16_t>(stored + 82) ^ kF16Sign)};
        for (int group = 0; group < 16; group++) {
            span.group_scales[group] = stored[group] & 15;
            span.group_minimums[group] = stored[group] >> 4;
        }
        add_bit_pairs(stored + 16, 0, span);
    }
};

struct Q3K : KQuant<3, 16, 6, false, 110> {
    static constexpr const char* kName = "Q3_K";

    static INLINE void parse(const uint8_t* stored, ParsedSpan& span) {
        span = {{}, {}, {}, read<uint16_t>(stored + 108), 0};
        for (int group = 0; group < 16; group++) {
            int low = stored[96 + group % 8] >> group / 8 * 4 & 15, high = stored[104 + group % 4] >> group / 4 * 2 & 3;
            span.group_scales[group] = int8_t((low | high << 4) - 32);
        }
        add_bit_pairs(stored + 32, 0, span);
        add_single_bits(stored, 2, span);
    }
};

template <int LevelBits> struct NibbleKQuant : KQuant<LevelBits, 32, 6, true, 16 + 32 * LevelBits> {
    static INLINE void parse(const uint8_t* stored, ParsedSpan& span) {
        span.scale = read<uint16_t>(stored);
        span.minimum = read<uint16_t>(stored + 2) ^ kF16Sign;
        // The last four groups have their top two bits above the first four's.
        for (int group = 0; group < 4; group++) {
            int scale = stored[4 + group], minimum = stored[8 + group], rest = stored[12 + group];
            span.group_scales[group] = scale & 63;
            span.group_minimums[group] = minimum & 63;
            span.group_scales[4 + group] = int8_t((rest & 15) | scale >> 6 << 4);
            span.group_minimums[4 + group] = int8_t(rest >> 4 | minimum >> 6 << 4);
        }
        for (int run = 0; run < 4; run++) split_nibbles(stored + 32 * LevelBits - 112 + 32 * run, 32, span.levels + 64 * run);
        if constexpr (LevelBits == 5) add_single_bits(stored + 16, 4, span);
    }
};

struct Q4K : NibbleKQuant<4> {
    static constexpr const char* kName = "Q4_K";
};

struct Q5K : NibbleKQuant<5> {
    static constexpr const char* kName = "Q5_K";
};

struct Q6K : KQuant<6, 16, 8, false, 210> {
    static constexpr const char* kName = "Q6_K";

    static INLINE void parse(const uint8_t* stored, ParsedSpan& span) {
        span.scale = read<uint16_t>(stored + 208);
        __builtin_memcpy(span.group_scales, stored + 192, 16);
        for (int run = 0; run < 2; run++) split_nibbles(stored + 64 * run, 64, span.levels + 128 * run);
        add_bit_pairs(stored + 128, 4, span);
    }
};

struct Iq4Xs : NonLinear {
    static constexpr const char* kName = "IQ4_XS";
    static constexpr int kSpan = kLongestSpan, kGroupBits = 6;
    static constexpr size_t kStoredBytes = 136;

    static INLINE void parse(const uint8_t* stored, ParsedSpan& span) {
        span.scale = read<uint16_t>(stored);
        for (int b = 0; b < 8; b++) {
            int low = read<uint32_t>(stored + 4) >> 4 * b & 15, high = read<uint16_t>(stored + 2) >> 2 * b & 3;
            span.group_scales[b] = int8_t((low | high << 4) - 32);
            split_nibbles(stored + 8 + 16 * b, 16, span.levels + b * kBlock);
        }
    }
};
