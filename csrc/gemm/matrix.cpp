#include "matrix.h"

#include <algorithm>

#include "runtime/require.h"

namespace draftline {

namespace {

size_t block_count(const Gemm& gemm, int outputs, int inputs) {
    constexpr int kLargest = 1 << 24;
    require(outputs > 0 && inputs > 0 && outputs <= kLargest && inputs <= kLargest, "a matrix's sides must be from 1 to 2^24");
    require(gemm.pack || inputs % gemm.span == 0, "this format's rows must be whole spans");
    return round_up(outputs, kBand) / kPanel * (round_up(inputs, gemm.span) / kBlock);
}

// The odd number of spare cache lines keeps the planes in different cache sets.
size_t plane_bytes(const Gemm& gemm, size_t blocks) { return blocks * gemm.slice_bytes + 17 * 64; }

void scale(float* values, int count, float factor) {
    for (int i = 0; i < count; i++) values[i] *= factor;
}

}  // namespace

size_t Matrix::bytes_for(const Gemm& gemm, int outputs, int inputs, int experts) {
    require(experts > 0 && experts <= 1 << 12, "a stack takes from 1 to 4096 experts");
    size_t blocks = experts * block_count(gemm, outputs, inputs);
    return gemm.planes * plane_bytes(gemm, blocks) + blocks * kBlock / gemm.span * gemm.scale_bytes;
}

Matrix::Matrix(Arena& arena, const Gemm& gemm, int outputs, int inputs, int experts, std::vector<float> factors)
    : gemm_(gemm), outputs_(outputs), inputs_(inputs), experts_(experts), factors_(std::move(factors)),
      storage_(arena.allocate(bytes_for(gemm, outputs, inputs, experts))) {
    require(factors_.empty() || int(factors_.size()) == experts, "each expert needs one factor");
    size_t plane = plane_bytes(gemm, experts * block_count(gemm, outputs, inputs));
    view_ = {int(round_up(inputs, gemm.span)), plane, storage_.get(), storage_.get() + gemm.planes * plane};
}

MatrixView Matrix::view(int expert) const {
    size_t blocks = size_t(expert) * bands() * (kBand / kPanel) * (view_.inputs / kBlock);
    return {view_.inputs, view_.plane_bytes, view_.planes + blocks * gemm_.slice_bytes,
            view_.scales + blocks * kBlock / gemm_.span * gemm_.scale_bytes};
}

void Matrix::read(int output, float* out) const {
    gemm_.unpack(view_, output, out, inputs_);
    if (!factors_.empty()) scale(out, inputs_, factors_[0]);
}

void Matrix::multiply(int expert, int first, int last, const Inputs& inputs, float* out, size_t out_stride) const {
    gemm_.multiply(view(expert), first, last, inputs, out, out_stride);
    for (int row = 0; !factors_.empty() && row < inputs.rows; row++)
        scale(out + row * out_stride + first * kBand, (last - first) * kBand, factors_[expert]);
}

size_t Matrix::row_bytes(Dtype dtype) const {
    if (dtype != Dtype::blocks) {
        require(gemm_.pack, "this format is not made from floats");
        return size_t(inputs_) * (dtype == Dtype::f32 ? 4 : 2);
    }
    require(gemm_.repack && inputs_ % gemm_.span == 0, "the rows are not whole blocks of a GGUF type");
    return inputs_ / gemm_.span * gemm_.stored_bytes;
}

void Matrix::fill(int first, int count, const void* source, Dtype dtype, int expert) {
    require(expert >= 0 && expert < experts_, "there is no such expert");
    require(first >= 0 && first % kBand == 0 && count >= 0 && count <= outputs_ - first,
            "the rows must start a band and lie within the matrix");
    for (int done = 0; done < count; done += kPanel) {
        const uint8_t* rows = static_cast<const uint8_t*>(source) + done * row_bytes(dtype);
        int panel = (first + done) / kPanel, outputs = std::min(kPanel, count - done);
        if (dtype == Dtype::blocks) gemm_.repack(view(expert), panel, rows, outputs);
        else gemm_.pack(view(expert), panel, rows, dtype, outputs, inputs_);
    }
}

}  // namespace draftline
