// The kernels for x86-64 with AVX-512 but no VNNI. The dot products are those of avx2.cpp, which
// explains them, at twice the width. They give the same bits.
#include "avx512.h"

namespace draftline {
namespace {

constexpr bool kFetchThroughL2 = false;

INLINE void pin(__m512i& sum) { asm("" : "+v"(sum)); }

INLINE void add_pair_products(__m512i& sum, __m512i weights, __m512i inputs) {
    sum = _mm512_add_epi32(sum, _mm512_madd_epi16(weights, inputs));
    pin(sum);
}

template <int Zero, bool Wide>
struct ByteDot {
    using Weights = __m512i;
    __m512i sum;

    static INLINE Weights load(const Quads& quads) { return __m512i(quads.parts[0]); }
    INLINE void start(const InputGroup& group) { sum = Wide ? splat_word(&group.offset) : splat_word(group.half_offsets); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        __m512i pairs = _mm512_maddubs_epi16(weights, splat_word(quad));
        if constexpr (Wide) return add_pair_products(sum, pairs, _mm512_set1_epi16(1));
        sum = _mm512_add_epi16(sum, pairs);
        pin(sum);
    }
    INLINE Lanes total(const InputStep& step) const {
        return {{Wide ? _mm512_cvtepi32_ps(sum) * step.whole : _mm512_cvtepi32_ps(_mm512_madd_epi16(sum, splat_word(step.halves)))}};
    }
};

#include "kernels/body.h"

}  // namespace

const Kernels kAvx512BwKernels = kernel_table("avx512bw");

}  // namespace draftline
