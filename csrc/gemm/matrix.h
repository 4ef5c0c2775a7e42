// A weight matrix in its final, packed form.
#pragma once

#include <memory>

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace draftline {

class Matrix {
public:
    // Starts as zeros.
    Matrix(Arena& arena, const Gemm& gemm, int outputs, int inputs);

    static size_t bytes_for(const Gemm& gemm, int outputs, int inputs);

    // Packs `count` outputs from `first`, which starts a band. `source` is [count][inputs].
    // Several threads may fill different bands at once.
    void fill(int first, int count, const void* source, Dtype dtype);
    size_t row_bytes(Dtype dtype) const;

    // Reads one output's weights back.
    void read(int output, float* out) const { gemm_.unpack(view_, output, out, inputs_); }

    const Gemm& gemm() const { return gemm_; }
    const MatrixView& view() const { return view_; }
    int outputs() const { return outputs_; }
    int inputs() const { return inputs_; }
    int bands() const { return (outputs_ + kBand - 1) / kBand; }

private:
    const Gemm& gemm_;
    int outputs_, inputs_;
    std::shared_ptr<uint8_t> storage_;
    MatrixView view_;
};

}  // namespace draftline
