// The one kernel body, compiled once for each width of vector. The including file defines Lanes,
// kTilePanels and kWidePanels. Instruction sets of one width share all but their tiles.

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "gemm/pack.h"
#include "gemm/tile.h"

#include "gemm/multiply.h"
#include "quant/formats.h"

template <class Set> constexpr Kernels kernel_table(const char* name) {
    return {name,         kGemms<Set>, sizeof kGemms<Set> / sizeof(Gemm),
            add,          rms_norm,    scale,
            multiply_add, activate,    clamped_swiglu,
            soft_cap,     rotate,      store_kv,
            attend,       delta_rule};
}
