#include "linear.h"

#include "require.h"

namespace draftline {

Projection::Projection(Linear linear, const Kernels& kernels, std::shared_ptr<Pool> pool)
    : linear_(std::move(linear)), kernels_(kernels), pool_(std::move(pool)) {
    require(pool_ && linear_.matrix, "the projection is incomplete");
    require(linear_.bias.empty() || int(linear_.bias.size()) == matrix().outputs(),
            "the bias does not fit the matrix");
}

std::unique_ptr<float[]> Projection::apply(const float* rows, size_t count) {
    require(count <= 1 << 14, "a pass takes at most 16384 rows");
    int width = matrix().inputs();
    size_t stride = stride_for(width) * sizeof(float);
    std::unique_ptr<float[]> out(new float[count * out_stride()]);
    auto lock = pool_->acquire();
    prepared_.reserve(count * stride);
    for (size_t i = 0; i < count; i++)
        kernels_.prepare(matrix().view(), rows + i * width, width, prepared_.data() + i * stride);
    multiply(kernels_, *pool_, matrix(), {int(count), stride, prepared_.data()}, out.get(), out_stride());
    for (size_t i = 0; i < count; i++)
        kernels_.add(&out[i * out_stride()], linear_.bias.data(), int(linear_.bias.size()));
    return out;
}

}  // namespace draftline
