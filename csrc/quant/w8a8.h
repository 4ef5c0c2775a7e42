// w8a8: 8-bit weights times 8-bit activations, on int4's tile. Both are bounded by kLongestHalf, which
// costs a little accuracy. A Hadamard rotation of each block does not win that back.

struct W8a8 : ByteFormat<W8a8, 8> {
    // Four neighbouring inputs for each output, as weight + 128.
    using Slice = uint8_t[kSlice / 4][kPanel][4];

    static constexpr const char* kName = "w8a8";

    static Lanes scale(const WeightBlock& block) {
        Lanes largest = splat(0), squares[2] = {splat(0), splat(0)};
        UNROLL for (int k = 0; k < kBlock; k++) {
            Lanes weight = load(block[k]);
            largest = max(largest, abs(weight));
            squares[k / 2 % 2] = fma(weight, weight, squares[k / 2 % 2]);
        }
        float lengths[kPanel];
        store(lengths, max(squares[0], squares[1]));
        for (float& length : lengths) length = __builtin_sqrtf(length);
        Lanes least = max(largest / splat(127), load(lengths) / splat(kLongestHalf));
        // Rounding to f16 takes off up to 2^-11 of a normal number, and 2^-25 from a subnormal one.
        return fma(least, splat(1 + 0x1p-10f), splat(0x1p-25f));
    }

    static void pack_slice(const float (*weights)[kPanel], Lanes inverse, int, uint8_t* out) {
        int32_t levels[kSlice][kPanel];
        for (int k = 0; k < kSlice; k++) store_rounded(levels[k], load(weights[k]) * inverse, -127, 127);
        for (int k = 0; k < kSlice; k += 4, out += 4 * kPanel) {
            uint32_t words[kPanel] = {};
            for (int j = 0; j < 4; j++)
                for (int o = 0; o < kPanel; o++) words[o] |= uint32_t(levels[k + j][o] + 128) << 8 * j;
            write(out, words);
        }
    }

    static INLINE float weight_at(const uint8_t* slice, int, int lane, int k) {
        return (*reinterpret_cast<const Slice*>(slice))[k / 4][lane][k % 4] - 128;
    }
};
