// The kernels for x86-64 with AVX-512 and its VNNI instructions.
#include "avx512vnni.h"

namespace draftline {
namespace {

constexpr bool kFetchThroughL2 = false;

#include "kernels/body.h"

}  // namespace

const Kernels kAvx512Kernels = kernel_table("avx512");

}  // namespace draftline
