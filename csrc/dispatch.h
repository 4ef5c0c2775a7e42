// Picks kernels for the processor at run time.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace draftline {

// The kernels that this processor can run, fastest first.
inline std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(DRAFTLINE_X86)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
        usable.push_back(&kAvx512Kernels);
    // Every processor with both of these has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        usable.push_back(&kAvx2Kernels);
#endif
    usable.push_back(&kPortableKernels);
    return usable;
}

}  // namespace draftline
