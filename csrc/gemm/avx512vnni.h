// The integer products of AVX-512 with VNNI. They give the same bits as AVX2.
#include "avx512.h"

namespace draftline {
namespace {

INLINE void add_pair_products(__m512i& sum, __m512i weights, __m512i inputs) {
    sum = _mm512_dpwssd_epi32(sum, weights, inputs);
}

template <int Zero, bool Wide>
struct ByteDot {
    using Weights = __m512i;
    __m512i sum;

    static INLINE Weights load(const Quads& quads) { return __m512i(quads.parts[0]); }
    INLINE void start(const InputGroup& group) { sum = _mm512_set1_epi32(Zero ? group.offset : 0); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        sum = _mm512_dpbusd_epi32(sum, weights, splat_word(quad));
    }
    INLINE Lanes total(const InputStep& step) const { return {{_mm512_cvtepi32_ps(sum) * step.whole}}; }
};

}  // namespace
}  // namespace draftline
