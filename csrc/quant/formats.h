// The weight formats. Each is a struct of traits in a header of its own:
//
//   kName         as `--weights` takes it
//   kSliceBytes   of one slice: kSlice inputs for each of kPanel outputs
//   kScaled       whether a block has an f16 scale for each output; if so, scale(block) chooses them
//   Activations   the activation format that it multiplies
//   pack_slice    writes a slice, given the inverses of its scales and the panel's place in its tile
//   weight_at     reads one weight back, before any scale
//   add_block     the dot product: adds one block's products to a tile's sums

#include "activations.h"
#include "bytes.h"
#include "floats.h"
#include "int4.h"
#include "int8.h"
#include "w8a8.h"

constexpr Gemm kGemms[] = {
    gemm_for<F32>(),
    gemm_for<F16>(),
    gemm_for<Bf16>(),
    gemm_for<Int8>(),
    gemm_for<Int4>(),
    gemm_for<W8a8>(),
};
