// The kernels of avx512.cpp for AMD's processors. Only the prefetching differs: going through L2
// speeds Zen 4 up and slows Ice Lake down.
#include "avx512vnni.h"

namespace draftline {
namespace {

constexpr bool kFetchThroughL2 = true;

#include "body.h"

}  // namespace

const Kernels kAvx512AmdKernels = kernel_table("avx512");

}  // namespace draftline
