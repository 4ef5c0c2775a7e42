// w8a8: 8-bit weights times 8-bit activations. Both are bounded by kLongestHalf, which makes it
// quicker than Q8_0 without VNNI and costs a little accuracy. A Hadamard rotation of each block does
// not win that back.

struct W8a8 : BlockTraits {
    static constexpr const char* kName = "w8a8";
    static constexpr int kBits = 8, kZero = 128;
    static constexpr Bound kBound = Bound::length;
    static constexpr bool kFromFloats = true;

    static Lanes scale(const float (*weights)[kPanel]) {
        Lanes largest = splat(0), squares[2] = {splat(0), splat(0)};
        UNROLL for (int k = 0; k < kBlock; k++) {
            Lanes weight = load(weights[k]);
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

    static void quantise(const float (*weights)[kPanel], Span (&spans)[kPanel]) {
        uint16_t scales[kPanel];
        Lanes inverse = inverse_or_zero(store_scales(scales, scale(weights), weights, kBlock));
        for (int k = 0; k < kBlock; k++)
            set_levels(spans, k, round(min(max(load(weights[k]) * inverse, splat(-127)), splat(127))) + splat(kZero));
        for (int lane = 0; lane < kPanel; lane++) spans[lane].scale = scales[lane];
    }
};
