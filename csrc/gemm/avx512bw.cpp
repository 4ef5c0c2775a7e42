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

template <int WeightBits>
struct ByteDot {
    using Weights = __m512i;
    __m512i sum;

    static INLINE Weights load(const uint8_t* quads) { return load_quads<WeightBits>(quads); }
    INLINE void start(const InputBlock& block) { sum = splat_word(block.half_offsets); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16(weights, splat_word(quad)));
        pin(sum);
    }
    INLINE Lanes total(const InputBlock& block) const {
        return {{_mm512_cvtepi32_ps(_mm512_madd_epi16(sum, splat_word(block.half_steps)))}};
    }
};

#include "kernels/body.h"

}  // namespace

const Kernels kAvx512BwKernels = kernel_table("avx512bw");

}  // namespace draftline
