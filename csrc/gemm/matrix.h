// A weight matrix in its final, packed form, or a stack of them with one for each expert.
#pragma once

#include <memory>

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace draftline {

class Matrix {
public:
    // Starts as zeros.
    Matrix(Arena& arena, const Gemm& gemm, int outputs, int inputs, int experts = 1);

    static size_t bytes_for(const Gemm& gemm, int outputs, int inputs, int experts = 1);

    // Packs `count` outputs from `first`, which starts a band. `source` is [count][inputs].
    // Several threads may fill different bands at once.
    void fill(int first, int count, const void* source, Dtype dtype, int expert = 0);
    size_t row_bytes(Dtype dtype) const;

    // Reads one output's weights back.
    void read(int output, float* out) const { gemm_.unpack(view_, output, out, inputs_); }

    const Gemm& gemm() const { return gemm_; }
    MatrixView view(int expert = 0) const;
    int experts() const { return experts_; }
    int outputs() const { return outputs_; }
    int inputs() const { return inputs_; }
    int bands() const { return (outputs_ + kBand - 1) / kBand; }

private:
    const Gemm& gemm_;
    int outputs_, inputs_, experts_;
    std::shared_ptr<uint8_t> storage_;
    MatrixView view_;
};

}  // namespace draftline
