// The kernels for x86-64 with AVX2, FMA and F16C, with or without AVX-VNNI. Both give the same bits.
#include <immintrin.h>

#include "kernels/prelude.h"

namespace draftline {
namespace {

using Floats = __m256;
using Ints = int32_t __attribute__((vector_size(32)));

constexpr int kTilePanels = 1, kWidePanels = 1;

INLINE Floats splat_part(float value) { return _mm256_set1_ps(value); }
INLINE Floats fma_part(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats accumulate_part(Floats a, Floats b, Floats sum) { return fma_part(a, b, sum); }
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
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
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

#include "kernels/body.h"
#include "generated.h"

#include "avx2_tiles.h"

}  // namespace

const Kernels kAvx2Kernels = kernel_table<Generated<Avx2>>("avx2");
const Kernels kAvxVnniKernels = kernel_table<Generated<AvxVnni>>("avxvnni");

}  // namespace draftline
