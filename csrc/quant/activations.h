// The activation formats. Each turns a row of floats into what a weight format multiplies.

// Zero, or NaN if the row is not finite. Added to a scale, it keeps rounding from hiding that.
float nan_unless_finite(const float* row, int width) {
    Lanes poison = splat(0);
    for (int i = 0; i < width; i += kPanel) poison = poison + load_first(row + i, width - i) * splat(0);
    return sum_of(poison);
}

// What a format with a scale for the row does to each result. The scale follows the row's blocks.
template <size_t BlockBytes>
INLINE Lanes scaled_by_row(Lanes sums, const uint8_t* row, int padded) {
    return sums * splat(read<float>(row + padded / kBlock * BlockBytes));
}

struct F32Activations {
    static constexpr int kBits = 32;
    static constexpr size_t kBlockBytes = kBlock * sizeof(float);

    static void prepare(const float* row, int width, int padded, uint8_t* out) {
        for (int i = 0; i < padded; i += kPanel) store(reinterpret_cast<float*>(out) + i, load_first(row + i, width - i));
    }

    static INLINE Lanes finish(Lanes sums, const uint8_t*, int) { return sums; }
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

    static INLINE Lanes finish(Lanes sums, const uint8_t* row, int padded) { return scaled_by_row<kBlockBytes>(sums, row, padded); }
};

// Without VNNI, a group's products are summed in 16 bits, in two halves: one has the first two of
// every four inputs, and the other the last two. Levels of up to 6 bits always fit a group. For 8 bits the
// inputs are bounded, on every instruction set so that all give the same result.
enum class Bound {
    none,
    pairs,    // 255 times the sum of a pair fits, and products are then summed in 32 bits
};

struct HalfSums {
    int first, second;
};

template <int Count>
INLINE HalfSums half_sums(const int32_t* levels) {
    int32_t sums[4] = {};
    for (int j = 0; j < Count; j += 4)
        for (int k = 0; k < 4; k++) sums[k] += levels[j + k];
    return {sums[0] + sums[1], sums[2] + sums[3]};
}

constexpr int kLargestStep = 32767;
// A row's largest input, in units of its scale. A pair of such inputs then needs a step of
// 2 * 44 / 127 of the largest, and nothing needs more.
constexpr float kLargestInput = 44.0f * kLargestStep;

template <Bound kBound>
INLINE float least_step(Lanes low, Lanes high) {
    if constexpr (kBound == Bound::none) return max_of(max(abs(low), abs(high))) / 127;
    float values[kBlock], pairs[kPanel];
    store(values, low);
    store(values + kPanel, high);
    for (int i = 0; i < kPanel; i++) pairs[i] = values[2 * i] + values[2 * i + 1];
    return max_of(max(abs(load(pairs)), max(abs(low), abs(high)))) / 127;
}

// int8 values with a step for each block, and then the row's scale: an input is value * step * scale.
// They are for unsigned weights on which the level `Zero` counts as nothing, in groups of `Group`.
template <int Zero, int Group, Bound kBound>
struct Int8Activations {
    using Dot = ByteDot<Zero, kBound == Bound::pairs>;

    struct Block {
        int8_t values[kBlock];
        typename Dot::Step step;
        struct {
            int32_t start;   // it cancels the weights' zero level
            float sum;       // of the values, times the step
        } groups[kBlock / Group];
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
        block.step = Dot::step_of(float(step));
        for (int group = 0; group < kBlock / Group; group++) {
            auto [first, second] = half_sums<Group>(levels + group * Group);
            block.groups[group] = {Dot::start_of(first, second), float((first + second) * step)};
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

    static INLINE Lanes finish(Lanes sums, const uint8_t* row, int padded) { return scaled_by_row<kBlockBytes>(sums, row, padded); }
};
