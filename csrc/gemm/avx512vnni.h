// The integer products of AVX-512 with VNNI. They give the same bits as AVX2.
#include "avx512.h"

namespace draftline {
namespace {

INLINE void add_pair_products(__m512i& sum, __m512i weights, __m512i inputs) {
    sum = _mm512_dpwssd_epi32(sum, weights, inputs);
}

template <int WeightBits>
struct ByteDot {
    using Weights = __m512i;
    __m512i sum;

    static INLINE Weights load(const uint8_t* quads) { return load_quads<WeightBits>(quads); }
    INLINE void start(const InputBlock& block) { sum = _mm512_set1_epi32(block.offset); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        sum = _mm512_dpbusd_epi32(sum, weights, splat_word(quad));
    }
    INLINE Lanes total(const InputBlock& block) const { return Lanes{{_mm512_cvtepi32_ps(sum)}} * splat(block.step); }
};

}  // namespace
}  // namespace draftline
