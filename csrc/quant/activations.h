// The 8-bit activation formats. Each turns a row of floats into what a weight format multiplies.
//
// Products are summed in words of 32 bits or, with `Halves`, in the two 16-bit halves of each word. One
// half then has the first two of every four inputs, and the other the last two. Where a half could
// overflow, a format takes a coarser step. It does so with words too, so that both give the same result.

// A word's sum starts from the bits of kRounder. While it stays within 2^22 it is also that float plus the
// sum. One FMA then does the work of a conversion and a multiply, and rounds as they do, if the step
// has at most 22 significant bits.
constexpr int32_t kBias = 0x4b400000;

// Where a sum starts, so that the level `zero` counts as nothing. It takes the sum of each half's inputs.
// A half ends in range once this is counted, however it wraps on the way.
INLINE int32_t start_of(bool halves, int zero, int first, int second) {
    return halves ? halves_of(-zero * first, -zero * second) : kBias - zero * (first + second);
}

template <int Inputs, int Words> struct InputSpan {
    static constexpr int kInputs = Inputs;
    int8_t values[Inputs];
    float step, bias;      // which takes kRounder steps off a word's sum
    int32_t words[Words];  // starts, and then sums of values for the weights' minimums

    INLINE void set_step(float size) { step = size, bias = -kRounder * size; }

    static INLINE InputSpan& at(uint8_t* row, size_t stripe_stride, int first) {
        return reinterpret_cast<InputSpan*>(row + first / kLongestSpan * stripe_stride)[first % kLongestSpan / Inputs];
    }
};

struct Int8Activations {
    static constexpr int kBits = 8, kStripe = kLongestSpan;
    static constexpr bool kHasRowScale = false;
};

// `count` values of a row. If it has fewer, they are copied to `space` and followed by zeros.
INLINE const float* padded_to(int count, const float* row, int left, float* space) {
    if (left >= count) return row;
    __builtin_memset(space, 0, count * sizeof(float));
    return static_cast<const float*>(__builtin_memcpy(space, row, left * sizeof(float)));
}

// The next float that has 16 significant bits.
INLINE float short_step(float least) {
    uint32_t bits = (read<uint32_t>(&least) | 255) + 1;
    return read<float>(&bits);
}

// From integers of up to 127 in size, to which kRounder was added.
INLINE void store_low_bytes(int32_t* levels, Lanes rounded) {
    FOR_PARTS write(levels + part * kWidth, Ints(Bits(rounded.parts[part]) << 24) >> 24);
}

struct HalfSums {
    int first, second;
};

INLINE HalfSums half_sums(const int32_t* levels, int count = kBlock) {
    int32_t sums[4] = {};
    for (int j = 0; j < count; j += 4)
        for (int k = 0; k < 4; k++) sums[k] += levels[j + k];
    return {sums[0] + sums[1], sums[2] + sums[3]};
}

// Values with a whole step for each block, and then the row's scale: an input is value * step * scale.
// Levels of up to 5 bits always fit halves, whose step is two 16-bit numbers. Levels of 8 bits are summed
// in words, and 255 times the sum of a pair of their inputs fits 16 bits.
// The words are the start and the sum of the inputs or, if the block `is_split`, a start for each 16 inputs.
using InputBlock = InputSpan<kBlock, 2>;

NOINLINE void prepare_blocks(const float* row, int width, int padded, uint8_t* out, size_t stripe_stride, int zero, bool halves,
                             bool is_split) {
    constexpr int kLargestStep = 32767;
    // A row's largest input, in units of its scale. A pair of such inputs then needs a step of
    // 2 * 44 / 127 of the largest, and nothing needs more.
    constexpr float kLargestInput = 44.0f * kLargestStep;
    float space[kBlock];
    Lanes largest = splat(1e-30f), poison = splat(0);  // so that the scale has an inverse
    for (int first = 0; first < padded; first += kBlock) {
        const float* values = padded_to(kBlock, row + first, width - first, space);
        Lanes low = load(values), high = load(values + kPanel);
        largest = max(max(abs(low), abs(high)), largest);
        poison = poison + fma(low, splat(0), high * splat(0));
    }
    float scale = max_of(largest) / kLargestInput;
    Lanes per_scale = splat(1 / scale);
    for (int first = 0; first < padded; first += kBlock) {
        const float* values = padded_to(kBlock, row + first, width - first, space);
        Lanes low = load(values) * per_scale, high = load(values + kPanel) * per_scale, sizes = max(abs(low), abs(high));
        if (zero == 128) sizes = max(sizes, max(abs(low + swap_neighbours(low)), abs(high + swap_neighbours(high))));
        float least = max_of(sizes) / 127;
        int step = least < kLargestStep ? int(least) + 1 : kLargestStep;  // `least` may be NaN
        Lanes inverse = splat(1 / float(step));
        int32_t levels[kBlock];
        store_rounded(levels, low * inverse, -127, 127);
        store_rounded(levels + kPanel, high * inverse, -127, 127);
        InputBlock& block = InputBlock::at(out, stripe_stride, first);
        for (int j = 0; j < kBlock; j++) block.values[j] = int8_t(levels[j]);
        HalfSums sums = half_sums(levels);
        if (halves) write(&block.step, halves_of(step, step));
        else block.set_step(float(step));
        block.words[0] = start_of(halves, zero, sums.first, sums.second);
        write(&block.words[1], float((sums.first + sums.second) * step));
        for (int group = 0; is_split && group < 2; group++) {
            sums = half_sums(levels + group * kBlock / 2, kBlock / 2);
            block.words[group] = start_of(halves, zero, sums.first, sums.second);
        }
    }
    // NaN if the row is not finite, which rounding would hide.
    write(out + (padded + kLongestSpan - 1) / kLongestSpan * stripe_stride, scale + sum_of(poison));
}

template <int Zero, bool Halves, bool IsSplit = false> struct BlockActivations : Int8Activations {
    using Span = InputBlock;
    static constexpr bool kHasRowScale = true;

    static void prepare(const float* row, int width, int padded, uint8_t* out, size_t stripe_stride) {
        prepare_blocks(row, width, padded, out, stripe_stride, Zero, Halves, IsSplit);
    }
};

// With halves, a run is two groups, one in each half: group g, and the one that is half a span later. One
// multiply then scales both. This is where input k lies. With words, a run is a group.
constexpr int place_in_runs(int k, int span) { return k % (span / 2) / 2 * 4 + k / (span / 2) * 2 + k % 2; }

// A span with one step, for weights that have an integer scale for each group. A group's sum fits 16 bits.
template <int Inputs, int Group> struct RoundedSpan {
    static constexpr int kGroups = Inputs / Group, kPairs = kGroups / 2;
    int sums[kGroups];
    float step;  // NaN if any value is not finite

    // For weights from -`zero` to `highest`. Real activations seldom need more than the first step.
    NOINLINE void round(const float* values, int zero, int highest, bool halves, int8_t* __restrict out) {
        Lanes largest = splat(1e-28f), poison = splat(0);
        UNROLL_BY(1) for (int i = 0; i < Inputs; i += kBlock) {
            Lanes low = load(values + i), high = load(values + i + kPanel);
            largest = max(largest, max(abs(low), abs(high)));
            poison = poison + fma(low, splat(0), high * splat(0));
        }
        int32_t levels[Inputs];
        for (int top = 127;;) {  // the level of the largest value
            step = short_step(max_of(largest) / float(top)) + sum_of(poison);
            Lanes inverse = splat(1 / step);
            UNROLL_BY(2)
            for (int i = 0; i < Inputs; i += kPanel) store_low_bytes(levels + i, load(values + i) * inverse + splat(kRounder));
            int worst = 0;
            UNROLL_BY(1) for (int group = 0; group < kGroups; group++) {
                Ints both{};  // the sum of sizes lies above the sum
                UNROLL for (int j = 0; j < Group; j += kWidth) {
                    Ints own = read<Ints>(levels + group * Group + j);
                    both += own + (own < 0 ? -own : own) * 65536;
                }
                int total = sum_of(both), sum = sums[group] = int16_t(total), sizes = (total - sum) >> 16;
                worst = greater(worst, ((highest + zero) * sizes + __builtin_abs((highest - zero) * sum)) / 2);
            }
            if (worst <= 32767 || step != step) break;
            top = top * 32767 / worst;
        }
        int8_t bytes[Inputs];
        for (int i = 0; i < Inputs; i++) (halves ? bytes : out)[i] = int8_t(levels[i]);
        if (halves)
            for (int i = 0; i < Inputs / 2; i += 2)
                write(out + 2 * i, read<uint16_t>(bytes + i) | uint32_t(read<uint16_t>(bytes + Inputs / 2 + i)) << 16);
    }

    INLINE int32_t start(bool halves, int zero, int run) const {
        return start_of(halves, zero, sums[run], halves ? sums[run + kPairs] : 0);
    }
    INLINE int32_t sum_pair(int pair) const { return halves_of(sums[pair], sums[pair + kPairs]); }
};

// For the K-quants, whose levels have either minimums or a `Zero`.
template <int Group, int Zero, int Highest, bool Halves> struct SpanActivations : Int8Activations {
    static constexpr int kWords = kLongestSpan / Group / (Halves || Zero == 0 ? 2 : 1);
    using Span = InputSpan<kLongestSpan, kWords>;

    static void prepare(const float* row, int, int padded, uint8_t* out, size_t stripe_stride) {
        for (int first = 0; first < padded; first += kLongestSpan) {
            Span& span = Span::at(out, stripe_stride, first);
            RoundedSpan<kLongestSpan, Group> rounded;
            rounded.round(row + first, Zero, Highest - Zero, Halves, span.values);
            span.step = rounded.step;
            for (int word = 0; word < kWords; word++)
                span.words[word] = Zero ? rounded.start(Halves, Zero, word) : rounded.sum_pair(word);
        }
    }
};
