// The kernels for 64-bit Arm with the dot product instructions.
#include <arm_neon.h>

#include "kernels/prelude.h"

namespace draftline {
namespace {

constexpr int kTilePanels = 1, kWidePanels = 1;
constexpr bool kSignedWeights = true;  // sdot takes no others

#include "kernels/floats128.h"
#include "kernels/lanes.h"

INLINE Quads add_quad_products(Quads sum, const Quads& weights, Bits inputs) {
    FOR_PARTS sum.parts[part] = Bits(vdotq_s32(int32x4_t(sum.parts[part]), int8x16_t(weights.parts[part]), int8x16_t(inputs)));
    return sum;
}

// Each factor is the first half of its word.
INLINE Quads add_scaled(Quads total, const Quads& sum, const Quads& scale) {
    FOR_PARTS total.parts[part] = Bits(
        vmlal_s16(int32x4_t(total.parts[part]), vmovn_s32(int32x4_t(sum.parts[part])), vmovn_s32(int32x4_t(scale.parts[part]))));
    return total;
}

INLINE Lanes from_biased(const Quads& sum, float step, float bias) { return fma(read<Lanes>(&sum), splat(step), splat(bias)); }

#include "kernels/body.h"
#include "tiles.h"

}  // namespace

// 6 rows x 4 vectors of sums, 4 of weights and 1 of an input fill 29 of the 32 registers.
const Kernels kNeonKernels = kernel_table<Compiled<kTileRows, kTileRows, true>>("neon");

}  // namespace draftline
