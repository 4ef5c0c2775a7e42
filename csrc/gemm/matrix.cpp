#include "matrix.h"

#include <algorithm>

#include "runtime/require.h"

namespace draftline {

namespace {

size_t block_count(int outputs, int inputs) {
    constexpr int kLargest = 1 << 24;
    require(outputs > 0 && inputs > 0 && outputs <= kLargest && inputs <= kLargest,
            "a matrix's sides must be from 1 to 2^24");
    return round_up(outputs, kBand) / kPanel * (round_up(inputs, kBlock) / kBlock);
}

// The odd number of spare cache lines keeps the planes in different cache sets.
size_t plane_bytes(const Gemm& gemm, size_t blocks) { return blocks * gemm.slice_bytes + 17 * 64; }

}  // namespace

size_t Matrix::bytes_for(const Gemm& gemm, int outputs, int inputs) {
    size_t blocks = block_count(outputs, inputs);
    return kPlanes * plane_bytes(gemm, blocks) + (gemm.scaled ? blocks * kPanel * sizeof(uint16_t) : 0);
}

Matrix::Matrix(Arena& arena, const Gemm& gemm, int outputs, int inputs)
    : gemm_(gemm),
      outputs_(outputs),
      inputs_(inputs),
      storage_(arena.allocate(bytes_for(gemm, outputs, inputs))) {
    size_t plane = plane_bytes(gemm, block_count(outputs, inputs));
    view_ = {int(round_up(inputs, kBlock)), plane, storage_.get(),
             reinterpret_cast<uint16_t*>(storage_.get() + kPlanes * plane)};
}

void Matrix::fill(int first, int count, const void* source, Dtype dtype) {
    require(first >= 0 && first % kBand == 0 && count >= 0 && count <= outputs_ - first,
            "the rows must start a band and lie within the matrix");
    size_t row_bytes = size_t(inputs_) * (dtype == Dtype::f32 ? 4 : 2);
    for (int done = 0; done < count; done += kPanel)
        gemm_.pack(view_, (first + done) / kPanel, static_cast<const uint8_t*>(source) + done * row_bytes, dtype,
                   std::min(kPanel, count - done), inputs_);
}

}  // namespace draftline
