// The integer products of AVX-512 with VNNI. They give the same bits as AVX2.
#include "avx512.h"

namespace draftline {
namespace {

constexpr bool kNarrowSums = false;

INLINE void add_pair_products(__m512i& sum, __m512i weights, __m512i inputs) {
    sum = _mm512_dpwssd_epi32(sum, weights, inputs);
}

template <int Zero, bool Wide>
struct ByteDot : BiasedSum<Zero> {
    using Weights = Bits;
    using BiasedSum<Zero>::sum;

    static INLINE Weights load(const Quads& quads) { return pin(quads.parts[0]); }
    // With the intrinsic, GCC 12 copies each sum to another register and back.
    INLINE void add(Weights weights, const int8_t* quad) {
        Bits result = sum.parts[0];
        asm("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(weights), "v"(splat_word(read<int32_t>(quad))));
        sum.parts[0] = result;
    }
};

}  // namespace
}  // namespace draftline
