// Picks kernels for the processor at run time.
#pragma once

#if defined(DRAFTLINE_X86)
#include <cpuid.h>
#endif

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "runtime/system.h"

namespace draftline {

#if defined(DRAFTLINE_X86)
// Not every compiler's runtime has __builtin_cpu_supports. The bits are those of Intel's manual for CPUID.
struct X86Features {
    bool is_amd, avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false;

    X86Features() {
        auto all = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
        unsigned eax = 0, ebx = 0, ecx = 0, edx = 0, saved_registers;
        __get_cpuid(0, &eax, &ebx, &ecx, &edx);
        is_amd = ebx == signature_AMD_ebx;
        if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return;
        asm("xgetbv" : "=a"(saved_registers), "=d"(edx) : "c"(0));
        if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return;
        avx2 = all(saved_registers, 0x06) && all(ebx, bit_AVX2);
        avx512 = avx2 && all(saved_registers, 0xe0) && all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
        avx512_vnni = avx512 && all(ecx, bit_AVX512VNNI);
        avx_vnni = avx2 && eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && all(eax, 1 << 4);
    }
};
#endif

// The kernels that this processor can run, fastest first.
inline std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(DRAFTLINE_X86)
    static const X86Features has;
    if (has.avx512_vnni) usable.push_back(has.is_amd ? &kAvx512AmdKernels : &kAvx512VnniKernels);
    if (has.avx512) usable.push_back(&kAvx512BwKernels);
    if (has.avx_vnni) usable.push_back(&kAvxVnniKernels);
    if (has.avx2) usable.push_back(&kAvx2Kernels);
#elif defined(DRAFTLINE_ARM)
    if (os::has_arm_dot_product()) usable.push_back(&kNeonKernels);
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
