// int4: 4-bit weights times 8-bit activations.

struct Int4 : ByteFormat<Int4, 4> {
    // Four neighbouring inputs for each output, as weight + 8. Outputs 0-7 are the low nibbles, and
    // 8-15 the high.
    using Slice = uint8_t[kSlice / 4][kPanel / 2][4];

    static constexpr const char* kName = "int4";

    // The largest weight of a block goes on level -8. Searching for the scale with the least error in
    // the weights gave no better perplexity.
    static Lanes scale(const WeightBlock& block) {
        Lanes extreme = splat(0);
        for (int k = 0; k < kBlock; k++) {
            Lanes weight = load(block[k]);
            extreme = where_greater(abs(weight), abs(extreme), weight, extreme);
        }
        return extreme / splat(-8);
    }

    static void pack_slice(const float (*weights)[kPanel], Lanes inverse, int, uint8_t* out) {
        int32_t levels[kSlice][kPanel];
        for (int k = 0; k < kSlice; k++) store_rounded(levels[k], load(weights[k]) * inverse, -8, 7);
        for (int k = 0; k < kSlice; k += 4, out += 2 * kPanel) {
            uint32_t words[kPanel / 2] = {};
            for (int j = 0; j < 4; j++)
                for (int o = 0; o < kPanel / 2; o++)
                    words[o] |= uint32_t((levels[k + j][o] + 8) | (levels[k + j][o + kPanel / 2] + 8) << 4) << 8 * j;
            write(out, words);
        }
    }

    static INLINE float weight_at(const uint8_t* slice, int, int lane, int k) {
        int both = (*reinterpret_cast<const Slice*>(slice))[k / 4][lane % 8][k % 4];
        return float((both >> (lane / 8 * 4) & 15) - 8);
    }
};
