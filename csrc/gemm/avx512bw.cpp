// The kernels for x86-64 with AVX-512 but no VNNI. The dot products are those of avx2.cpp,
// at twice the width. They give the same bits.
#include "avx512.h"

namespace draftline {
namespace {

constexpr bool kFetchThroughL2 = false;

INLINE Bits byte_products(Bits weights, Bits inputs) { return Bits(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs))); }
INLINE Bits pair_products(Bits first, Bits second) { return Bits(_mm512_madd_epi16(__m512i(first), __m512i(second))); }

#include "narrow.h"

INLINE void add_pair_products(__m512i& sum, __m512i weights, __m512i inputs) {
    sum = __m512i(add_words(Bits(sum), pair_products(Bits(weights), Bits(inputs))));
}

#include "kernels/body.h"

}  // namespace

const Kernels kAvx512BwKernels = kernel_table("avx512bw");

}  // namespace draftline
