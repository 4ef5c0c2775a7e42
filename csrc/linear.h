// A weight matrix with its bias, and its product with some rows on a pool's threads.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "matrix.h"
#include "pool.h"

namespace draftline {

using Vector = std::vector<float>;

struct Linear {
    std::shared_ptr<Matrix> matrix;
    Vector bias;   // empty for none
};

// Rows are a cache line longer than they need be, so that a tile's rows fall in different sets.
inline size_t stride_for(size_t floats) { return round_up(floats, kBlock) + 16; }

// The caller holds the pool's lock.
inline void multiply(const Kernels& kernels, Pool& pool, const Matrix& matrix, const Inputs& inputs,
                     float* out, size_t out_stride) {
    // Narrow bands are grouped into tasks of about this many inputs: a microsecond or two.
    constexpr int kTaskInputs = 2048;
    if (inputs.rows == 0) return;
    int bands = matrix.bands(), each = std::max(1, kTaskInputs / matrix.inputs());
    pool.run((bands + each - 1) / each, [&](int task, int) {
        kernels.multiply(matrix.view(), task * each, std::min(bands, (task + 1) * each), inputs, out, out_stride);
    });
}

// A Linear that runs by itself, outside any model.
class Projection {
public:
    Projection(Linear linear, const Kernels& kernels, std::shared_ptr<Pool> pool);

    const Matrix& matrix() const { return *linear_.matrix; }
    size_t out_stride() const { return size_t(matrix().bands()) * kBand; }

    // From [count][inputs] to [count][out_stride].
    std::unique_ptr<float[]> apply(const float* rows, size_t count);

private:
    Linear linear_;
    const Kernels& kernels_;
    std::shared_ptr<Pool> pool_;
    Scratch<uint8_t> prepared_;   // guarded by the pool's lock
};

}  // namespace draftline
