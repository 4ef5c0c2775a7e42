// The kernels of avx512.cpp for AMD's processors. Only the prefetching differs. Going through L2
// makes a pass of up to four tokens 1.1 to 1.4 times as fast on Zen 4, and changes nothing on Zen 5.
// On Ice Lake one token runs at 0.82 to 0.87 times the speed, and other distances lose too.
#include "avx512vnni.h"

namespace draftline {
namespace {

constexpr bool kFetchThroughL2 = true;

#include "kernels/body.h"

}  // namespace

const Kernels kAvx512AmdKernels = kernel_table("avx512");

}  // namespace draftline
