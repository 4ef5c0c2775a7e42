// The activation formats. Each turns a row of floats into what a weight format multiplies.

// Zero, or NaN if the row is not finite. Added to a scale, it keeps rounding from hiding that.
float nan_unless_finite(const float* row, int width) {
    Lanes poison = splat(0);
    for (int i = 0; i < width; i += kPanel) poison = poison + load_first(row + i, width - i) * splat(0);
    return sum_of(poison);
}

struct F32Activations {
    static constexpr int kBits = 32;
    static constexpr size_t kBlockBytes = kBlock * sizeof(float);

    static void prepare(const float* row, int width, int padded, uint8_t* out) {
        for (int i = 0; i < padded; i += kPanel) store(reinterpret_cast<float*>(out) + i, load_first(row + i, width - i));
    }
};

// int16 values with one scale for the row, stored after them.
struct Int16Activations {
    static constexpr int kBits = 16;
    static constexpr size_t kBlockBytes = kBlock * sizeof(int16_t);

    static void prepare(const float* row, int width, int padded, uint8_t* out) {
        Lanes largest = splat(0);
        for (int i = 0; i < width; i += kPanel) largest = max(largest, abs(load_first(row + i, width - i)));
        float scale = max_of(largest) / 32767;
        Lanes inverse = splat(scale > 0 ? 1 / scale : 0);
        auto* values = reinterpret_cast<int16_t*>(out);
        for (int i = 0; i < padded; i += kPanel) {
            int32_t levels[kPanel];
            store_rounded(levels, load_first(row + i, width - i) * inverse, -32767, 32767);
            for (int j = 0; j < kPanel; j++) values[i + j] = int16_t(levels[j]);
        }
        write(values + padded, scale + nan_unless_finite(row, width));
    }
};

// Without VNNI, a group's products are summed in 16 bits, in two halves: one has the first two of
// every four inputs, and the other the last two. Levels of up to 6 bits always fit. For 8 bits the
// inputs are bounded, on every instruction set so that all give the same result.
enum class Bound {
    none,
    pairs,    // 255 times the sum of a pair fits, and products are then summed in 32 bits
    length,   // that too, and a half fits
};

// For Bound::length, weights and inputs are both scaled so that a half's Euclidean length is at most
// this. Rounding 16 values adds at most 2, and by Cauchy-Schwarz the sum is then within 181^2 = 32761.
constexpr float kLongestHalf = 179;

constexpr int kLargestStep = 32767;
// A row's largest input, in units of its scale. A half of 16 such inputs then needs a step of
// 4 * 44 / kLongestHalf of the largest, and nothing needs more.
constexpr float kLargestInput = 44.0f * kLargestStep;

template <Bound kBound>
INLINE float least_step(Lanes low, Lanes high) {
    if constexpr (kBound == Bound::none) return max_of(max(abs(low), abs(high))) / 127;
    float values[kBlock], pairs[kPanel], squares[kPanel];
    store(values, low);
    store(values + kPanel, high);
    for (int i = 0; i < kPanel; i++) {
        float first = values[2 * i], second = values[2 * i + 1];
        pairs[i] = first + second;
        squares[i] = first * first + second * second;
    }
    UNROLL for (int half = kPanel / 2; half > 1; half /= 2)
        UNROLL for (int i = 0; i < half; i++) squares[i] += squares[i + half];
    float for_length = __builtin_sqrtf(squares[0] > squares[1] ? squares[0] : squares[1]) / kLongestHalf;
    float for_size = max_of(max(abs(load(pairs)), max(abs(low), abs(high)))) / 127;
    return kBound == Bound::length && for_length > for_size ? for_length : for_size;
}

// int8 values with a step for each block, and then the row's scale: an input is value * step * scale.
// They are for unsigned weights on which the level `Zero` counts as nothing, in groups of `Group`.
template <int Zero, int Group, Bound kBound>
struct Int8Activations {
    struct Block {
        int8_t values[kBlock];
        InputStep step;
        InputGroup groups[kBlock / Group];
    };

    static constexpr int kBits = 8;
    static constexpr size_t kBlockBytes = sizeof(Block);

    static INLINE void round_block(Lanes low, Lanes high, Block& block) {
        float least = least_step<kBound>(low, high);
        int step = least < kLargestStep ? int(least) + 1 : kLargestStep;   // `least` may be NaN
        Lanes inverse = splat(1 / float(step));
        int32_t levels[kBlock];
        store_rounded(levels, low * inverse, -127, 127);
        store_rounded(levels + kPanel, high * inverse, -127, 127);
        for (int j = 0; j < kBlock; j++) block.values[j] = int8_t(levels[j]);
        block.step = {float(step), {int16_t(step), int16_t(step)}};
        for (int group = 0; group < kBlock / Group; group++) {
            int32_t sums[4] = {};
            for (int j = 0; j < Group; j += 4)
                for (int k = 0; k < 4; k++) sums[k] += levels[group * Group + j + k];
            int first = sums[0] + sums[1], second = sums[2] + sums[3];
            block.groups[group] = {-Zero * (first + second), {int16_t(-Zero * first), int16_t(-Zero * second)},
                                   float((first + second) * step)};
        }
    }

    static void prepare(const float* row, int width, int padded, uint8_t* out) {
        Lanes largest = splat(1e-30f);   // so that the scale has an inverse
        for (int i = 0; i < width; i += kPanel) largest = max(abs(load_first(row + i, width - i)), largest);
        float scale = max_of(largest) / kLargestInput;
        Lanes inverse = splat(1 / scale);
        auto* block = reinterpret_cast<Block*>(out);
        for (int i = 0; i < padded; i += kBlock)
            round_block(load_first(row + i, width - i) * inverse,
                        load_first(row + i + kPanel, width - i - kPanel) * inverse, *block++);
        write(block, scale + nan_unless_finite(row, width));
    }
};
