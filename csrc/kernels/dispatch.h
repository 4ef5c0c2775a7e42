// Picks kernels for the processor at run time.
#pragma once

#if defined(DRAFTLINE_X86)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

namespace draftline {

// The kernels that this processor can run, fastest first.
inline std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(DRAFTLINE_X86)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        if (__builtin_cpu_supports("avx512vnni"))
            usable.push_back(__builtin_cpu_is("amd") ? &kAvx512AmdKernels : &kAvx512VnniKernels);
        usable.push_back(&kAvx512BwKernels);
    }
    // Every processor with both of these has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        static const bool has_vnni = [] {  // older compilers have no name for it
            unsigned eax, ebx, ecx, edx;
            return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
        }();
        if (has_vnni) usable.push_back(&kAvxVnniKernels);
        usable.push_back(&kAvx2Kernels);
    }
#elif defined(DRAFTLINE_ARM) && defined(__APPLE__)
    usable.push_back(&kNeonKernels);
#elif defined(DRAFTLINE_ARM) && defined(__linux__)
    constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP
    if (getauxval(AT_HWCAP) & kDotProduct) usable.push_back(&kNeonKernels);
#endif
    usable.push_back(&kPortableKernels);
    return usable;
}

inline const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : usable_kernels())
        if (name == kernels->name) return *kernels;
    throw std::invalid_argument("this processor has no such kernels");
}

inline const Gemm& gemm_named(const Kernels& kernels, const std::string& format) {
    for (int index = 0; index < kernels.formats; index++)
        if (format == kernels.gemms[index].format) return kernels.gemms[index];
    throw std::invalid_argument("there is no such weight format");
}

}  // namespace draftline
