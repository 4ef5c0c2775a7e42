// The kernels for 64-bit Arm with the dot product instructions.
#include <arm_neon.h>

#include "kernels/prelude.h"

namespace draftline {
namespace {

// 6 rows x 4 vectors of sums, 4 of weights and 1 of an input fill 29 of the 32 registers.
constexpr int kTilePanels = 1, kWidePanels = 1, kFloatTileRows = kTileRows, kIntegerTileRows = kTileRows;
constexpr int kFloatPlanesUnrolled = kPlanes;
constexpr bool kFetchThroughL2 = false, kNarrowSums = false;

#include "kernels/floats128.h"
#include "kernels/lanes.h"

// int8 weights times int16 inputs, by widening multiplies: sdot takes only bytes.
struct Int8Dot {
    struct Weights { int16x8_t even[2], odd[2]; };
    int32x4_t sums[kParts];

    static INLINE Weights load(const int8_t (*pairs)[2]) {
        Weights weights;
        UNROLL for (int half = 0; half < 2; half++) {
            int16x8_t both = read<int16x8_t>(pairs + 8 * half);
            weights.even[half] = vshrq_n_s16(vshlq_n_s16(both, 8), 8);
            weights.odd[half] = vshrq_n_s16(both, 8);
        }
        return weights;
    }
    INLINE void start() { FOR_PARTS sums[part] = vdupq_n_s32(0); }
    INLINE void add(const Weights& weights, const int16_t* pair) {
        int16x4_t input = vreinterpret_s16_s32(vdup_n_s32(read<int32_t>(pair)));
        UNROLL for (int half = 0; half < 2; half++) {
            int32x4_t &low = sums[2 * half], &high = sums[2 * half + 1];
            low = vmlal_lane_s16(low, vget_low_s16(weights.even[half]), input, 0);
            high = vmlal_high_lane_s16(high, weights.even[half], input, 0);
            low = vmlal_lane_s16(low, vget_low_s16(weights.odd[half]), input, 1);
            high = vmlal_high_lane_s16(high, weights.odd[half], input, 1);
        }
    }
    INLINE Lanes total() const { LANEWISE(vcvtq_f32_s32(sums[part])); }
};

// sdot takes signed bytes, so 8-bit levels lose their 128 as they are loaded, and need no offset.
template <int Zero, bool Wide>
struct ByteDot {
    using Step = float;
    struct Weights { int8x16_t parts[kParts]; };
    int32x4_t sums[kParts];

    static INLINE Step step_of(float step) { return step; }
    static INLINE int32_t start_of(int first, int second) { return -Zero * (first + second); }
    static INLINE Weights load(const Quads& quads) {
        Weights weights;
        FOR_PARTS weights.parts[part] = int8x16_t(quads.parts[part] ^ (Zero == 128 ? 0x80808080u : 0));
        return weights;
    }
    INLINE void start(int32_t word) { FOR_PARTS sums[part] = vdupq_n_s32(Zero % 128 ? word : 0); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        int8x16_t input = vreinterpretq_s8_s32(vdupq_n_s32(read<int32_t>(quad)));
        FOR_PARTS sums[part] = vdotq_s32(sums[part], weights.parts[part], input);
    }
    INLINE Lanes total(Step step) const { LANEWISE(vmulq_n_f32(vcvtq_f32_s32(sums[part]), step)); }
};

#include "kernels/body.h"

}  // namespace

const Kernels kNeonKernels = kernel_table("neon");

}  // namespace draftline
