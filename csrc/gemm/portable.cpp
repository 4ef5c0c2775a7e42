// The kernels for any 64-bit processor, on the compiler's 128-bit vectors.
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/prelude.h"

namespace draftline {
namespace {

// Taller tiles would not fit x86-64's 16 registers, and with wide ones they take minutes to compile.
constexpr int kTilePanels = 1, kWidePanels = 0, kFloatTileRows = 3, kIntegerTileRows = 3;
constexpr int kFloatPlanesUnrolled = kPlanes;
constexpr bool kFetchThroughL2 = false, kNarrowSums = false;

#include "kernels/floats128.h"
#include "kernels/lanes.h"

// The integer products run on the float units. They stay exact: a span's sum is below 2^24 for
// byte levels, and for int8 the two products of a pair are, before they are added as integers.
struct Int8Dot {
    struct Weights { Lanes even, odd; };
    Ints sums[kParts];

    static INLINE Weights load(const int8_t (*pairs)[2]) {
        using Pairs = int16_t __attribute__((vector_size(8)));
        Weights weights;
        FOR_PARTS {
            Ints both = __builtin_convertvector(read<Pairs>(pairs + 4 * part), Ints);
            weights.even.parts[part] = __builtin_convertvector(((both & 255) ^ 128) - 128, Floats);
            weights.odd.parts[part] = __builtin_convertvector(both >> 8, Floats);
        }
        return weights;
    }
    INLINE void start() { FOR_PARTS sums[part] = Ints{}; }
    INLINE void add(const Weights& weights, const int16_t* pair) {
        Lanes sum = fma(weights.even, splat(pair[0]), weights.odd * splat(pair[1]));
        FOR_PARTS sums[part] += __builtin_convertvector(sum.parts[part], Ints);
    }
    INLINE Lanes total() const {
        Lanes sum;
        FOR_PARTS sum.parts[part] = __builtin_convertvector(sums[part], Floats);
        return sum;
    }
};

template <int Zero, bool Wide>
struct ByteDot {
    using Step = float;
    struct Weights { Lanes inputs[4]; };
    Lanes sum;

    static INLINE Step step_of(float step) { return step; }
    static INLINE int32_t start_of(int first, int second) { return -Zero * (first + second); }
    static INLINE Weights load(const Quads& quads) {
        Weights weights;
        FOR_PARTS UNROLL for (int i = 0; i < 4; i++)
            weights.inputs[i].parts[part] = __builtin_convertvector(Ints(quads.parts[part] >> 8 * i & 255), Floats);
        return weights;
    }
    INLINE void start(int32_t word) { sum = splat(float(word)); }
    INLINE void add(const Weights& weights, const int8_t* quad) {
        UNROLL for (int i = 0; i < 4; i++) sum = fma(weights.inputs[i], splat(quad[i]), sum);
    }
    INLINE Lanes total(Step step) const { return sum * splat(step); }
};

#include "kernels/body.h"

}  // namespace

const Kernels kPortableKernels = kernel_table("portable");

}  // namespace draftline
