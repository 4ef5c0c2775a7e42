// The weight formats. Each is a struct of traits:
//
//   kName         as `--weights` takes it, or as GGUF names the type
//   kSpan         the inputs that are packed together: from kBlock to kLongestSpan
//   kPlaneCount, kSliceBytes, kScaleBytes, kStoredBytes, kFromFloats      as in Gemm
//   kTallestTile  in rows
//   Activations   the activation format that it multiplies
//   pack_span     writes a panel's span, from floats
//   repack        writes a panel, from a GGUF file's rows
//   unpack_span   reads one output's span back
//   add_span      the dot product: adds one span's products to a tile's sums
//   kSumsInMemory whether a tile's float sums are touched too seldom to deserve registers
//
// For gemm/wide.h, unless kWideTileRows is 0:
//
//   Expanded      one span of kWidePanels, unpacked. `expand` writes a panel's part
//   add_expanded  add_span from that. It calls its Lookahead kLookaheads times
//
// BlockFormat derives most of these from a few constants.

#include "activations.h"
#include "floats.h"
#include "int8.h"
#include "levels.h"
// Each group builds on those above it.
#include "blocks.h"
#include "rotation.h"

#include "gguf_blocks.h"
#include "quantiser.h"

#include "k_quants.h"
#include "rotated.h"

constexpr Gemm kGemms[] = {
    gemm_for<F32>(),
    gemm_for<F16>(),
    gemm_for<Bf16>(),
    gemm_for<Int8>(),
    gemm_for<RotatedFormat<8>>(),
    gemm_for<RotatedFormat<6>>(),
    gemm_for<RotatedFormat<5>>(),
    gemm_for<RotatedFormat<4>>(),
    gemm_for<BlockFormat<Q8_0>>(),
    gemm_for<BlockFormat<Q4_0>>(),
    gemm_for<BlockFormat<Q4_1>>(),
    gemm_for<BlockFormat<Q5_0>>(),
    gemm_for<BlockFormat<Q5_1>>(),
    gemm_for<BlockFormat<Q2K>>(),
    gemm_for<BlockFormat<Q3K>>(),
    gemm_for<BlockFormat<Q4K>>(),
    gemm_for<BlockFormat<Q5K>>(),
    gemm_for<BlockFormat<Q6K>>(),
    gemm_for<BlockFormat<Iq4Nl>>(),
    gemm_for<BlockFormat<Iq4Xs>>(),
    gemm_for<BlockFormat<Mxfp4>>(),
};
