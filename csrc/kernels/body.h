// The one kernel body, compiled once for each instruction set.
// The including file defines Lanes, Int8Dot, ByteDot, the shapes of its tiles and kFetchThroughL2.

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "gemm/multiply.h"
#include "gemm/pack.h"

template <class Format>
constexpr Gemm gemm_for() {
    using Activations = typename Format::Activations;
    Gemm gemm{Format::kName, Format::kSpan, Format::kPlaneCount, Format::kSliceBytes, Format::kScaleBytes,
              Format::kStoredBytes, Activations::kBits, Activations::kBlockBytes, nullptr, nullptr, unpack<Format>,
              Activations::prepare, multiply<Format>};
    if constexpr (Format::kFromFloats) gemm.pack = pack<Format>;
    if constexpr (Format::kStoredBytes > 0) gemm.repack = Format::repack;
    return gemm;
}

#include "quant/formats.h"

constexpr Kernels kernel_table(const char* name) {
    return {name, kGemms, sizeof kGemms / sizeof *kGemms, add, rms_norm, scale, multiply_add, activate,
            clamped_swiglu, soft_cap, rotate, store_kv, attend, delta_rule};
}
