// The rotation that the formats of rotated.h give to each span of weights and of activations: fixed
// random signs, and then a Hadamard transform (as in QuaRot, Ashkboos et al. 2024). It keeps dot
// products and spreads outliers, so that one scale serves 128 inputs as well as it would 32.

constexpr int kRotatedSpan = 128;

struct RotationSigns {
    float values[kRotatedSpan] = {};  // each over the root of kRotatedSpan

    constexpr RotationSigns() {
        uint32_t state = 1;
        for (float& value : values) value = (state = state * 1664525 + 1013904223) >> 31 ? 0.08838835f : -0.08838835f;
    }
};

constexpr RotationSigns kRotationSigns;

// Every stage pairs the two halves and interleaves the results, so any vector width rounds alike.
INLINE void hadamard(float (&values)[kRotatedSpan]) {
    constexpr int kHalf = kRotatedSpan / kWidth / 2;
    Floats vectors[2 * kHalf], next[2 * kHalf];
    __builtin_memcpy(vectors, values, sizeof values);
    UNROLL_BY(kParts == 1 ? 7 : 1) for (int size = 1; size < kRotatedSpan; size *= 2) {
        UNROLL for (int i = 0; i < kHalf; i++)
            zip(vectors[i] + vectors[i + kHalf], vectors[i] - vectors[i + kHalf], next[2 * i], next[2 * i + 1]);
        UNROLL for (int i = 0; i < 2 * kHalf; i++) vectors[i] = next[i];
    }
    __builtin_memcpy(values, vectors, sizeof values);
}

// The first `count` values of a row, with zeros after them.
NOINLINE void rotate_span(const float* row, int count, float (&out)[kRotatedSpan]) {
    float space[kRotatedSpan];
    row = padded_to(kRotatedSpan, row, count, space);
    UNROLL for (int i = 0; i < kRotatedSpan; i += kPanel) store(out + i, load(row + i) * load(kRotationSigns.values + i));
    hadamard(out);
}

NOINLINE void unrotate_span(float (&values)[kRotatedSpan]) {
    hadamard(values);
    for (int i = 0; i < kRotatedSpan; i++) values[i] *= kRotationSigns.values[i];
}

// The same rotation for a panel, where each lane is an output.
NOINLINE void rotate_panel(const Lanes* weights, Lanes (&out)[kRotatedSpan]) {
    for (int k = 0; k < kRotatedSpan; k++) out[k] = weights[k] * splat(kRotationSigns.values[k]);
    for (int half = kRotatedSpan / 2; half > 0; half /= 2)
        for (int first = 0; first < kRotatedSpan; first += 2 * half)
            for (int k = first; k < first + half; k++) {
                Lanes low = out[k], high = out[k + half];
                out[k] = low + high;
                out[k + half] = low - high;
            }
}

// For sums in halves, 8-bit weights and inputs are both scaled so that each half of a
// block has at most this Euclidean length. Rounding 16 values adds at most 2, and by Cauchy-Schwarz
// a half's sum is then within 181^2 = 32761.
constexpr float kLongestHalf = 179;

// The least step that keeps kLongestHalf, and keeps 255 times the sum of a pair within 16 bits. It is
// NaN if any value is not finite.
NOINLINE float step_for_bytes(const float (&values)[kRotatedSpan]) {
    Lanes largest = splat(0);
    using Quarter = Four<float>::Vector;
    Quarter longest{}, poison{};
    UNROLL for (int first = 0; first < kRotatedSpan; first += kBlock) {
        Lanes low = load(values + first), high = load(values + first + kPanel), squares = fma(low, low, high * high);
        largest =
            max(max(largest, max(abs(low), abs(high))), max(abs(low + swap_neighbours(low)), abs(high + swap_neighbours(high))));
        Quarter halves = fold<float>(squares + swap_neighbours(squares), kPlus);
        longest = kLarger(longest, halves);
        poison += halves * 0;
    }
    float for_length = __builtin_sqrtf(reduce<float>(longest, kLarger)) / kLongestHalf;
    float least = kLarger(kLarger(for_length, max_of(largest) / 127), 1e-18f);  // below which squares would vanish
    return short_step(least) + (poison[0] + poison[2]);
}

// Rotated int8 values, with a step for each span. They are for 8-bit levels, or with `Lines` for
// levels of up to 6 bits, as a RoundedSpan whose groups are blocks.
template <bool Lines, bool Halves> struct RotatedActivations : Int8Activations {
    static constexpr int kBlocks = kRotatedSpan / kBlock, kZero = Lines ? 32 : 128;
    // With halves, a start for each run, and with lines two pairs of sums. With words, one start for bytes.
    using Span = InputSpan<kRotatedSpan, Halves ? kBlocks : 1>;

    static void prepare(const float* row, int width, int padded, uint8_t* out, size_t stripe_stride) {
        for (int first = 0; first < padded; first += kRotatedSpan) {
            Span& span = Span::at(out, stripe_stride, first);
            float values[kRotatedSpan];
            rotate_span(row + first, width - first, values);
            int total = 0;
            if constexpr (Lines) {
                RoundedSpan<kRotatedSpan, kBlock> rounded;
                rounded.round(values, kZero, 63 - kZero, Halves, span.values);
                span.set_step(rounded.step);
                for (int sum : rounded.sums) total += sum;
                if constexpr (Halves)
                    for (int run = 0; run < 2; run++)
                        span.words[run] = rounded.start(true, kZero, run), span.words[2 + run] = rounded.sum_pair(run);
            } else {
                span.set_step(step_for_bytes(values));
                int32_t levels[kRotatedSpan];
                Lanes inverse = splat(1 / span.step);
                UNROLL_BY(2)
                for (int i = 0; i < kRotatedSpan; i += kPanel)
                    store_low_bytes(levels + i, fma(load(values + i), inverse, splat(kRounder)));
                for (int i = 0; i < kRotatedSpan; i++) span.values[i] = int8_t(levels[i]), total += levels[i];
                if constexpr (Halves) UNROLL_BY(1) for (int b = 0; b < kBlocks; b++) {
                        HalfSums sums = half_sums(levels + b * kBlock);
                        span.words[b] = start_of(true, kZero, sums.first, sums.second);
                    }
            }
            if constexpr (!Halves) span.words[0] = start_of(false, 128, total, 0);
        }
    }
};
