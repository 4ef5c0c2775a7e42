// A weight matrix in its final, packed form.
#pragma once

#include <memory>

#include "kernels/kernels.h"
#include "memory.h"

namespace draftline {

class Matrix {
public:
    // Starts as zeros.
    Matrix(Arena& arena, const Kernels& kernels, Format format, int outputs, int inputs);

    static size_t bytes_for(Format format, int outputs, int inputs);

    // Packs `count` outputs from `first`, which starts a band. `source` is [count][inputs].
    // Several threads may fill different bands at once.
    void fill(int first, int count, const void* source, Format source_format);

    const MatrixView& view() const { return view_; }
    int outputs() const { return outputs_; }
    int inputs() const { return inputs_; }
    int bands() const { return (outputs_ + kBand - 1) / kBand; }

private:
    const Kernels& kernels_;
    int outputs_, inputs_;
    std::shared_ptr<uint8_t> storage_;
    MatrixView view_;
};

}  // namespace draftline
