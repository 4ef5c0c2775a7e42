// The kernels for x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

#include "kernels/prelude.h"

namespace draftline {
namespace {

using Floats = __m256;
using Ints = int32_t __attribute__((vector_size(32)));

constexpr int kTilePanels = 1, kFloatTileRows = kTileRows, kIntegerTileRows = kTileRows;
constexpr int kFloatPlanesUnrolled = kPlanes;
constexpr bool kFetchThroughL2 = false;

INLINE Floats splat_part(float value) { return _mm256_set1_ps(value); }
INLINE Floats fma_part(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max_part(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min_part(Floats a, Floats b) { return _mm256_min_ps(a, b); }

// Interleaves the lanes of a and b: the first halves into `low`, the second into `high`.
INLINE void zip(Floats a, Floats b, Floats& low, Floats& high) {
    Floats first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
    low = _mm256_permute2f128_ps(first, second, 0x20);
    high = _mm256_permute2f128_ps(first, second, 0x31);
}

INLINE Floats load_f16_part(const uint16_t* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

INLINE void store_f16_part(uint16_t* to, Floats value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats load_bf16_part(const uint16_t* tile, int part) {
    __m256i both = read<__m256i>(tile);
    return Floats(part == 0 ? _mm256_slli_epi32(both, 16) : both & _mm256_set1_epi32(-65536));
}

// Replaces each byte, which is below 16, by that entry of `table`.
INLINE Ints look_up(const uint8_t* table, Ints bytes) {
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(bytes)));
}

#include "kernels/lanes.h"

INLINE __m256i splat_word(const void* from) {
    return _mm256_set1_epi32(read<int32_t>(from));
}

// Integer sums may be reassociated, and GCC then holds every product of a block at once and
// spills. This hides the sum from it.
INLINE void pin(__m256i& sum) { asm("" : "+x"(sum)); }

// int8 weights times int16 inputs. vpmaddwd takes as many multiply slots as the usual vpmaddubsw
// and vpmaddwd pair, needs no sign trick, and keeps 8 more bits of each input. Zen 3 does
// these multiplies and adds at most 1.6 times as fast as FMAs, before any scale.
struct Int8Dot {
    struct Weights { __m256i low, high; };
    __m256i low, high;

    static INLINE Weights load(const int8_t (*pairs)[2]) {
        auto* from = reinterpret_cast<const __m128i*>(pairs);
        return {_mm256_cvtepi8_epi16(_mm_loadu_si128(from)),
                _mm256_cvtepi8_epi16(_mm_loadu_si128(from + 1))};
    }
    INLINE void start() { low = high = _mm256_setzero_si256(); }
    INLINE void add(const Weights& weights, const int16_t* pair) {
        __m256i input = splat_word(pair);
        low = _mm256_add_epi32(low, _mm256_madd_epi16(weights.low, input));
        pin(low);
        high = _mm256_add_epi32(high, _mm256_madd_epi16(weights.high, input));
        pin(high);
    }
    INLINE Lanes total() const { return {{_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)}}; }
};

// A group's products, summed in 16 bits for each half: two instructions for 32 of them. A half ends
// in range once its offset is counted, however it wraps on the way; see Bound. A wide sum, in 32
// bits, takes a third instruction.
template <int Zero, bool Wide>
struct ByteDot {
    using Weights = Quads;
    __m256i sums[kParts];

    static INLINE Weights load(const Quads& quads) { return quads; }
    INLINE void start(const InputGroup& group) {
        FOR_PARTS sums[part] = Wide ? splat_word(&group.offset) : splat_word(group.half_offsets);
    }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        __m256i input = splat_word(quad);
        FOR_PARTS {
            __m256i pairs = _mm256_maddubs_epi16(__m256i(weights.parts[part]), input);
            sums[part] = Wide ? _mm256_add_epi32(sums[part], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
                              : _mm256_add_epi16(sums[part], pairs);
            pin(sums[part]);
        }
    }
    // The instruction that adds the halves multiplies by the step for nothing.
    INLINE Lanes total(const InputStep& step) const {
        LANEWISE(Wide ? _mm256_cvtepi32_ps(sums[part]) * step.whole
                      : _mm256_cvtepi32_ps(_mm256_madd_epi16(sums[part], splat_word(step.halves))));
    }
};

#include "kernels/body.h"

}  // namespace

const Kernels kAvx2Kernels = kernel_table("avx2");

}  // namespace draftline
