// The rotation that the formats of rotated.h give to each span of weights and of activations: fixed
// random signs, and then a Hadamard transform (as in QuaRot, Ashkboos et al. 2024). It keeps dot
// products and spreads outliers, so that one scale serves 128 inputs as well as it would 32.

constexpr int kRotatedSpan = 128;

struct RotationSigns {
    float values[kRotatedSpan] = {};   // each over the root of kRotatedSpan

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
INLINE void rotate_span(const float* row, int count, float (&out)[kRotatedSpan]) {
    float padded[kRotatedSpan];
    if (count < kRotatedSpan) {
        __builtin_memset(padded, 0, sizeof padded);
        row = static_cast<const float*>(__builtin_memcpy(padded, row, count * sizeof(float)));
    }
    UNROLL for (int i = 0; i < kRotatedSpan; i += kPanel) store(out + i, load(row + i) * load(kRotationSigns.values + i));
    hadamard(out);
}

INLINE void unrotate_span(float (&values)[kRotatedSpan]) {
    hadamard(values);
    for (int i = 0; i < kRotatedSpan; i++) values[i] *= kRotationSigns.values[i];
}

// The same rotation for a panel, where each lane is an output.
INLINE void rotate_panel(const float (*weights)[kPanel], Lanes (&out)[kRotatedSpan]) {
    for (int k = 0; k < kRotatedSpan; k++) out[k] = load(weights[k]) * splat(kRotationSigns.values[k]);
    for (int half = kRotatedSpan / 2; half > 0; half /= 2)
        for (int first = 0; first < kRotatedSpan; first += 2 * half)
            for (int k = first; k < first + half; k++) {
                Lanes low = out[k], high = out[k + half];
                out[k] = low + high;
                out[k + half] = low - high;
            }
}

// For sums in 16 bits (see Bound), 8-bit weights and inputs are both scaled so that each half of a
// block has at most this Euclidean length. Rounding 16 values adds at most 2, and by Cauchy-Schwarz
// a half's sum is then within 181^2 = 32761.
constexpr float kLongestHalf = 179;

using Quarter = float __attribute__((vector_size(kPanel / 4 * sizeof(float))));

INLINE Quarter larger(Quarter a, Quarter b) { return a > b ? a : b; }

INLINE float max_of(Quarter a) { return larger(larger(a, Quarter{a[1]}), larger(Quarter{a[2]}, Quarter{a[3]}))[0]; }

template <class Combine>
INLINE Quarter fold(Lanes a, Combine combine) {
    Quarter quarters[4];
    write(quarters, a);
    return combine(combine(quarters[0], quarters[2]), combine(quarters[1], quarters[3]));
}

// Lanes 0 and 1 change places, and so on.
INLINE Lanes swap_pairs(Lanes a) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    LANEWISE(Floats(Pairs(a.parts[part]) << 32 | Pairs(a.parts[part]) >> 32));
}

// Rotated int8 values, with a step for each span. They keep Bound::pairs and kLongestHalf. With narrow
// sums they are for levels on which `Zero` counts as nothing.
template <int Zero>
struct RotatedActivations {
    static constexpr int kBlocks = kRotatedSpan / kBlock;
    using SpanDot = ByteDot<128, true>;
    using BlockDot = ByteDot<Zero, false>;

    struct Span {
        int8_t values[kRotatedSpan];
        typename SpanDot::Step step;
        int32_t starts[kNarrowSums ? kBlocks + 2 : 1];   // if narrow, then the sums of blocks 0 and 2, and of 1 and 3
    };

    static constexpr int kBits = 8;
    static constexpr size_t kBlockBytes = sizeof(Span) / kBlocks;
    static_assert(sizeof(Span) % kBlocks == 0);

    // It has 16 significant bits, and is NaN if any value is not finite.
    static INLINE float step_for(const float (&values)[kRotatedSpan]) {
        Lanes largest = splat(0);
        Quarter longest{}, poison{};
        UNROLL for (int first = 0; first < kRotatedSpan; first += kBlock) {
            Lanes low = load(values + first), high = load(values + first + kPanel), squares = fma(low, low, high * high);
            largest = max(max(largest, max(abs(low), abs(high))), max(abs(low + swap_pairs(low)), abs(high + swap_pairs(high))));
            Quarter halves = fold(squares + swap_pairs(squares), [](Quarter a, Quarter b) { return a + b; });
            longest = larger(longest, halves);
            poison += halves * 0;
        }
        Quarter sizes = fold(largest, [](Quarter a, Quarter b) { return larger(a, b); });
        float for_length = __builtin_sqrtf(max_of(longest)) / kLongestHalf;
        float least = max_of(Quarter{for_length, max_of(sizes) / 127, 1e-18f});   // below which squares would vanish
        uint32_t bits = (read<uint32_t>(&least) | 255) + 1;
        return read<float>(&bits) + (poison[0] + poison[2]);
    }

    static void prepare(const float* row, int width, int padded, uint8_t* out) {
        auto* span = reinterpret_cast<Span*>(out);
        for (int first = 0; first < padded; first += kRotatedSpan, span++) {
            float values[kRotatedSpan];
            rotate_span(row + first, width - first, values);
            float step = step_for(values);
            int32_t levels[kRotatedSpan], sums[kBlocks];
            UNROLL for (int i = 0; i < kRotatedSpan; i += kPanel) {
                Lanes rounded = fma(load(values + i), splat(1 / step), splat(kRounder));
                FOR_PARTS write(levels + i + part * kWidth, Ints(Bits(rounded.parts[part]) << 24) >> 24);
            }
            for (int i = 0; i < kRotatedSpan; i++) span->values[i] = int8_t(levels[i]);
            span->step = SpanDot::step_of(step);
            if constexpr (kNarrowSums) {
                for (int b = 0; b < kBlocks; b++) {
                    HalfSums halves = half_sums<kBlock>(levels + b * kBlock);
                    span->starts[b] = BlockDot::start_of(halves.first, halves.second);
                    sums[b] = halves.first + halves.second;
                }
                for (int b = 0; b < 2; b++) span->starts[kBlocks + b] = halves_of(sums[b], sums[b + 2]);
            } else {
                int total = 0;
                for (int level : levels) total += level;
                span->starts[0] = SpanDot::start_of(total, 0);
            }
        }
    }

    static INLINE Lanes finish(Lanes sums, const uint8_t*, int) { return sums; }
};
