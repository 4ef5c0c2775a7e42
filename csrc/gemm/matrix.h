// A weight matrix in its final, packed form, or a stack of them with one for each expert.
#pragma once

#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"

namespace draftline {

class Matrix {
public:
    // Starts as zeros. With `factors`, each expert's weights are its factor times those that are packed.
    Matrix(Arena& arena, const Gemm& gemm, int outputs, int inputs, int experts = 1, std::vector<float> factors = {});

    static size_t bytes_for(const Gemm& gemm, int outputs, int inputs, int experts = 1);

    // Packs `count` outputs from `first`, which starts a band. `source` is [count][inputs].
    // Several threads may fill different bands at once.
    void fill(int first, int count, const void* source, Dtype dtype, int expert = 0);
    size_t row_bytes(Dtype dtype) const;

    // Reads one output's weights back.
    void read(int output, float* out) const;
    // As in Gemm, for the bands [first, last) of one expert.
    void multiply(int expert, int first, int last, const Inputs& inputs, float* out, size_t out_stride) const;

    const Gemm& gemm() const { return gemm_; }
    MatrixView view(int expert = 0) const;
    int experts() const { return experts_; }
    int outputs() const { return outputs_; }
    int inputs() const { return inputs_; }
    int bands() const { return (outputs_ + kBand - 1) / kBand; }

private:
    const Gemm& gemm_;
    int outputs_, inputs_, experts_;
    std::vector<float> factors_;
    std::shared_ptr<uint8_t> storage_;
    MatrixView view_;
};

}  // namespace draftline
