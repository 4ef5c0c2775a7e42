// A small random model, by which kernels are checked against the portable ones before first use.
#pragma once

#include <vector>

#include "model.h"

namespace draftline {

constexpr Format kFormats[] = {Format::f32, Format::f16, Format::bf16, Format::int8, Format::int4, Format::w8a8};

// No size is a multiple of a panel or a block, so every padded edge is used.
Model trial_model(const Kernels& kernels, Format format, int threads);

// The logits for `tokens` of a fixed text, read in passes of `rows`, then `rows + growth`, and so on.
std::vector<float> trial_logits(Model& model, int tokens, int rows, int growth);

// Whether, in every format and for every height of tile, the logits are those of the portable
// kernels up to rounding, and the same bits for any number of rows.
bool agrees_with_portable(const Kernels& kernels);

}  // namespace draftline
