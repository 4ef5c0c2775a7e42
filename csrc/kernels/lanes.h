// Lanes: one float for each output of a panel, held in as many native vectors as that takes.
// The including file defines Floats, Ints, zip, look_up and the *_part functions.

constexpr int kWidth = sizeof(Floats) / sizeof(float);
constexpr int kParts = kPanel / kWidth;

#define FOR_PARTS UNROLL for (int part = 0; part < kParts; part++)

struct Lanes {
    Floats parts[kParts];
};

#define LANEWISE(expression)                   \
    Lanes result;                              \
    FOR_PARTS result.parts[part] = expression; \
    return result

INLINE Lanes splat(float value) { LANEWISE(splat_part(value)); }
INLINE Lanes load(const float* from) { LANEWISE(read<Floats>(from + part * kWidth)); }
INLINE Lanes load_f16(const uint16_t* from) { LANEWISE(load_f16_part(from + part * kWidth)); }
INLINE void store(void* to, Lanes a) { FOR_PARTS write(static_cast<Floats*>(to) + part, a.parts[part]); }

INLINE Lanes operator+(Lanes a, Lanes b) { LANEWISE(a.parts[part] + b.parts[part]); }
INLINE Lanes operator-(Lanes a, Lanes b) { LANEWISE(a.parts[part] - b.parts[part]); }
INLINE Lanes operator*(Lanes a, Lanes b) { LANEWISE(a.parts[part] * b.parts[part]); }
INLINE Lanes operator/(Lanes a, Lanes b) { LANEWISE(a.parts[part] / b.parts[part]); }
INLINE Lanes operator-(Lanes a) { LANEWISE(-a.parts[part]); }

// Both give `b` where either is NaN.
INLINE Lanes max(Lanes a, Lanes b) { LANEWISE(max_part(a.parts[part], b.parts[part])); }
INLINE Lanes min(Lanes a, Lanes b) { LANEWISE(min_part(a.parts[part], b.parts[part])); }

INLINE Lanes fma(Lanes a, Lanes b, Lanes c) { LANEWISE(fma_part(a.parts[part], b.parts[part], c.parts[part])); }

// The same, for the sums of a tile, which are to stay in their registers.
INLINE Lanes accumulate(Lanes a, Lanes b, Lanes sum) { LANEWISE(accumulate_part(a.parts[part], b.parts[part], sum.parts[part])); }

// a > b ? yes : no
INLINE Lanes where_greater(Lanes a, Lanes b, Lanes yes, Lanes no) {
    Lanes result;
    FOR_PARTS {
        Ints mask = a.parts[part] > b.parts[part];
        result.parts[part] = Floats((mask & Ints(yes.parts[part])) | (~mask & Ints(no.parts[part])));
    }
    return result;
}

INLINE Lanes abs(Lanes a) { return max(a, -a); }

// Lanes 0 and 1 change places, and so on.
INLINE Lanes swap_neighbours(Lanes a) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
    LANEWISE(Floats(Pairs(a.parts[part]) << 32 | Pairs(a.parts[part]) >> 32));
}

// Keeps NaN, so that a damaged model shows in its logits.
INLINE Lanes clamp(Lanes a, float low, float high) { return min(splat(high), max(splat(low), a)); }

// Adding this leaves a float of size below 2^22 rounded to an integer, in the low mantissa bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Lanes round(Lanes a) { return (a + splat(kRounder)) - splat(kRounder); }

// Rounds to the nearest integer in [low, high]. NaN becomes `low`.
INLINE Lanes round_within(Lanes a, float low, float high) { return round(min(max(a, splat(low)), splat(high))); }

INLINE void store_rounded(int32_t* to, Lanes a, float low, float high) {
    Lanes whole = round_within(a, low, high);
    FOR_PARTS write(to + part * kWidth, __builtin_convertvector(whole.parts[part], Ints));
}

// Saturates where a plain conversion would give infinity.
INLINE void store_f16(uint16_t* to, Lanes a) {
    a = clamp(a, -65504.0f, 65504.0f);
    FOR_PARTS store_f16_part(to + part * kWidth, a.parts[part]);
}

using Bits = uint32_t __attribute__((vector_size(sizeof(Floats))));

// Four bytes for each output of a panel: its levels for four neighbouring inputs.
struct Quads {
    Bits parts[kParts];
};

// The same bits as 16-bit numbers, and one such number for each word.
using Shorts = uint16_t __attribute__((vector_size(sizeof(Floats))));
using SignedShorts = int16_t __attribute__((vector_size(sizeof(Floats))));
using HalfBits = uint16_t __attribute__((vector_size(sizeof(Floats) / 2)));

INLINE Bits splat_word(int32_t word) { return Bits{} + uint32_t(word); }

INLINE Quads splat_quads(int32_t word) {
    Quads quads;
    FOR_PARTS quads.parts[part] = splat_word(word);
    return quads;
}

INLINE Lanes to_floats(const Quads& words) { LANEWISE(__builtin_convertvector(Ints(words.parts[part]), Floats)); }

// The first or second 16-bit number of each word.
INLINE Bits signed_half(Bits pairs, int half) { return Bits(Ints(half ? pairs : pairs << 16) >> 16); }

// In bf16 the panels of a tile share their slices, so that a shift and a mask widen one load into
// two vectors. For each input, a 32-bit word holds an output of the tile's first half in its low
// bits, and the same of its second half. This is where input k lies, from the slice of panel p.
INLINE int bf16_place(int p, int k) { return (k * kTilePanels - p * kSlice) * kPanel; }

INLINE Lanes load_bf16(const uint16_t* slice, int p, int k) {
    LANEWISE(load_bf16_part(slice + bf16_place(p, k), p * kParts + part));
}

// Rounds to nearest even. NaN is set apart, since rounding could carry out of it.
// A tile's panels must be stored in order.
INLINE void store_bf16(uint16_t* slice, int p, int k, Lanes a) {
    constexpr int kWords = kTilePanels * kPanel / 2;
    uint16_t* to = slice + bf16_place(p, k);
    uint32_t rounded[kPanel], words[kWords];
    FOR_PARTS {
        Bits bits = Bits(a.parts[part]), is_nan = Bits(a.parts[part] != a.parts[part]);
        write(rounded + part * kWidth, Bits(((bits + 0x7fff + ((bits >> 16) & 1)) | is_nan) & 0xffff0000u));
    }
    for (int i = 0; i < kWords; i++) {
        if constexpr (kTilePanels == 1) words[i] = rounded[i] >> 16 | rounded[i + kWords];
        else words[i] = p == 0 ? rounded[i] >> 16 : read<uint32_t>(to + 2 * i) | rounded[i];
    }
    write(to, words);
}

// Loads min(count, kPanel) values, and `fill` for the rest.
INLINE Lanes load_first(const float* from, int count, float fill = 0) {
    if (count >= kPanel) return load(from);
    float padded[kPanel];
    for (int i = 0; i < kPanel; i++) padded[i] = i < count ? from[i] : fill;
    return load(padded);
}

INLINE void store_first(float* to, int count, Lanes a) {
    if (count >= kPanel) return store(to, a);
    float all[kPanel];
    store(all, a);
    for (int i = 0; i < count; i++) to[i] = all[i];
}

template <class T> struct Four {
    typedef T Vector __attribute__((vector_size(16)));
};

// Combines the two halves of `values`, again and again, until four lanes are left.
template <class T, class Values, class Combine> INLINE typename Four<T>::Vector fold(const Values& values, Combine combine) {
    typename Four<T>::Vector fours[sizeof values / 16];
    write(fours, values);
    UNROLL for (int half = sizeof values / 32; half > 0; half /= 2) UNROLL for (int i = 0; i < half; i++) fours[i] =
        combine(fours[i], fours[i + half]);
    return fours[0];
}

// The same, down to one.
template <class T, class Values, class Combine> INLINE T reduce(const Values& values, Combine combine) {
    auto four = fold<T>(values, combine);
    four = combine(four, decltype(four){four[2], four[3], four[2], four[3]});
    return combine(four, decltype(four){four[1], four[1], four[1], four[1]})[0];
}

constexpr auto kPlus = [](auto x, auto y) INLINE_LAMBDA { return x + y; };
constexpr auto kLarger = [](auto x, auto y) INLINE_LAMBDA { return x > y ? x : y; };

INLINE int sum_of(Ints a) { return reduce<int32_t>(a, kPlus); }
INLINE float sum_of(Lanes a) { return reduce<float>(a, kPlus); }
INLINE float max_of(Lanes a) { return reduce<float>(a, kLarger); }

// e^x to about one unit in the last place. Below -60 it is 0, which keeps slow subnormal numbers
// out of the products that follow.
INLINE Lanes exp(Lanes x) {
    constexpr float kLowest = -60;
    Lanes bounded = clamp(x, kLowest, 88);
    Lanes shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
    Lanes power = shifted - splat(kRounder);
    // ln 2 in two pieces; the first has few enough bits that its product is exact.
    Lanes rest = fma(power, splat(-0.693359375f), bounded);
    rest = fma(power, splat(2.12194440e-4f), rest);
    constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Lanes series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = fma(series, rest, splat(kTaylor[i]));
    Lanes scale;
    FOR_PARTS scale.parts[part] = Floats((Bits(shifted.parts[part]) + 127) << 23);
    return where_greater(splat(kLowest), x, splat(0), series * scale);
}
