// The kernels for x86-64 with AVX-512, with or without VNNI. All give the same bits as AVX2.
#include <immintrin.h>

#include "kernels/prelude.h"

// GCC 12 takes the undefined vectors that its own intrinsics start from for a mistake.
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace draftline {
namespace {

using Floats = __m512;
using Ints = int32_t __attribute__((vector_size(64)));

// A vector holds a whole panel, so it takes two to give each input that is loaded two products.
constexpr int kTilePanels = 2, kWidePanels = 4;

INLINE Floats splat_part(float value) { return _mm512_set1_ps(value); }
INLINE Floats fma_part(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// Left to itself, GCC 12 picks a form that overwrites a factor, and then moves the sums back.
INLINE Floats accumulate_part(Floats a, Floats b, Floats sum) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
INLINE Floats max_part(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats min_part(Floats a, Floats b) { return _mm512_min_ps(a, b); }

INLINE void zip(Floats a, Floats b, Floats& low, Floats& high) {
    Ints order{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    low = _mm512_permutex2var_ps(a, __m512i(order), b);
    high = _mm512_permutex2var_ps(a, __m512i(order + 8), b);
}

INLINE Floats load_f16_part(const uint16_t* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }

INLINE void store_f16_part(uint16_t* to, Floats value) { write(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }

INLINE Floats load_bf16_part(const uint16_t* tile, int part) {
    __m512i both = read<__m512i>(tile);
    return Floats(part == 0 ? _mm512_slli_epi32(both, 16) : both & _mm512_set1_epi32(-65536));
}

INLINE Ints look_up(const uint8_t* table, Ints bytes) {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(bytes)));
}

#include "kernels/lanes.h"

#include "kernels/body.h"
#include "generated.h"

#include "avx512_tiles.h"

}  // namespace

const Kernels kAvx512BwKernels = kernel_table<Generated<Avx512Bw>>("avx512bw");
const Kernels kAvx512VnniKernels = kernel_table<Generated<Avx512Vnni>>("avx512");
const Kernels kAvx512AmdKernels = kernel_table<Generated<Avx512Amd>>("avx512");  // only its prefetching differs

}  // namespace draftline
