// The kernels for x86-64 with AVX-512 and its VNNI instructions. They give the same bits as AVX2.
#include "avx512.h"

namespace draftline {
namespace {

constexpr bool kFetchThroughL2 = true;

INLINE void add_pair_products(__m512i& sum, __m512i weights, __m512i inputs) {
    sum = _mm512_dpwssd_epi32(sum, weights, inputs);
}

template <Format F>
struct ByteDot {
    using Weights = __m512i;
    __m512i sum;

    static INLINE Weights load(const uint8_t* quads) { return load_quads<F>(quads); }
    INLINE void start(const InputBlock& block) { sum = _mm512_set1_epi32(block.offset); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        sum = _mm512_dpbusd_epi32(sum, weights, splat_word(quad));
    }
    INLINE Lanes total(const InputBlock& block) const { return Lanes{{_mm512_cvtepi32_ps(sum)}} * splat(block.step); }
};

#include "body.h"

}  // namespace

const Kernels kAvx512Kernels = kernel_table("avx512");

}  // namespace draftline
