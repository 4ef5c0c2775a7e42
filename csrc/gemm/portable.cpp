// The kernels for any 64-bit processor, on the compiler's 128-bit vectors.
#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "kernels/prelude.h"

namespace draftline {
namespace {

constexpr int kTilePanels = 1, kWidePanels = 1;
constexpr bool kSignedWeights = false;

#include "kernels/floats128.h"
#include "kernels/lanes.h"

// Bytes are widened to 16 bits: a quad's first and third, and its second and fourth.
INLINE Quads add_quad_products(Quads sum, const Quads& weights, Bits inputs) {
    Bits even = Bits(SignedShorts(Shorts(inputs) << 8) >> 8), odd = Bits(SignedShorts(inputs) >> 8);
    FOR_PARTS {
        sum.parts[part] +=
            pair_products(weights.parts[part] & 0x00ff00ff, even) + pair_products(Bits(Shorts(weights.parts[part]) >> 8), odd);
#if defined(__SSE2__)
        asm("" : "+x"(sum.parts[part]));  // or GCC would hold a block's products at once
#endif
    }
    return sum;
}

// Each factor is the first half of its word.
INLINE Quads add_scaled(Quads total, const Quads& sum, const Quads& scale) {
    FOR_PARTS total.parts[part] += pair_products(sum.parts[part], scale.parts[part]);
    return total;
}

// This processor may have no FMA.
INLINE Lanes from_biased(const Quads& sum, float step, float) { return (read<Lanes>(&sum) - splat(kRounder)) * splat(step); }

#include "kernels/body.h"
#include "tiles.h"

}  // namespace

// Taller tiles would not fit x86-64's 16 registers, and each height lengthens the build.
const Kernels kPortableKernels = kernel_table<Compiled<3, 1, false>>("portable");

}  // namespace draftline
