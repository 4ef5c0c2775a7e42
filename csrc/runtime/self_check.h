// A small random model, by which kernels are checked against the portable ones before first use.
#pragma once

#include <vector>

#include "model.h"

namespace draftline {

// A matrix of a GGUF type, from random bytes that give weights of about 1. Every instruction set
// gets the same values.
std::shared_ptr<Matrix> sample_blocks(const Gemm& gemm, int outputs, int inputs);

// `format` is an index into kernels.gemms, and not of a GGUF type. No size is a multiple of a panel
// or a block, so every padded edge is used.
Model sample_model(const Kernels& kernels, int format, int threads);

// The logits for `tokens` of a fixed text, in passes of `chunk` tokens, then `chunk + growth`, and so on.
std::vector<float> sample_logits(Model& model, int tokens, int chunk, int growth);

// Whether, in every format and for every height of tile, the results are those of the portable
// kernels up to rounding, and the same bits for any number of tokens in a pass.
bool agrees_with_portable(const Kernels& kernels);

}  // namespace draftline
