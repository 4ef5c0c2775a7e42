// A linear layer, and its product with some rows on a pool's threads.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "gemm/matrix.h"
#include "runtime/pool.h"

namespace draftline {

using Vector = std::vector<float>;

// Rows are a cache line longer than they need be, so that a tile's rows fall in different sets.
inline size_t stride_for(size_t floats) { return round_up(floats, kBlock) + 16; }

// Neighbouring rows that one expert multiplies.
struct RowGroup {
    int expert, first, rows;
};

// One or more matrices that read the same input, fused into one job of the pool. Each is a segment
// of the outputs, and has its own weight format.
class Linear {
public:
    // `bias` is [experts][outputs], or empty for none.
    Linear(std::vector<std::shared_ptr<Matrix>> matrices, Vector bias);

    int inputs() const { return segments_[0].matrix->inputs(); }
    int outputs() const { return outputs_; }
    int experts() const { return segments_[0].matrix->experts(); }
    // The floats that `multiply` writes in each row, since a segment is written in whole bands.
    size_t padded_outputs() const { return padded_outputs_; }
    size_t prepared_bytes() const { return activation_formats_.size() * activation_bytes_; }

    // Converts one row of a group to each activation format that a segment reads. A group's rows
    // share their part of `prepared`, which has prepared_bytes for each row.
    void prepare(const float* values, uint8_t* prepared, const RowGroup& group, int row) const;
    void copy_prepared(uint8_t* prepared, const RowGroup& from_group, int from, const RowGroup& to_group, int to) const;
    // The same for [rows][inputs], into space that it reserves. The caller holds the pool's lock.
    void prepare_rows(Pool& pool, const float* values, int rows, Scratch<uint8_t>& prepared) const;
    // A task calls this with its rows and its range of bands, while their results are still in its cache.
    using Epilogue = std::function<void(RowGroup rows, int first_band, int last_band)>;
    // From the prepared rows to [rows][out_stride], less the bias. The caller holds the pool's lock.
    void multiply(Pool& pool, uint8_t* prepared, int rows, float* out, size_t out_stride, const Epilogue& epilogue = {}) const {
        RowGroup all{0, 0, rows};
        multiply(pool, prepared, &all, rows > 0, out, out_stride, epilogue);
    }
    // The same for `count` groups, in one job.
    void multiply(Pool& pool, uint8_t* prepared, const RowGroup* groups, int count, float* out, size_t out_stride,
                  const Epilogue& epilogue = {}) const;
    // The same for only some bands of its one matrix.
    void multiply_bands(Pool& pool, uint8_t* prepared, int rows, const std::vector<int>& bands, float* out,
                        size_t out_stride) const;
    // All of it, from [rows][inputs] to [rows][padded_outputs].
    void apply(const Kernels& kernels, Pool& pool, Scratch<uint8_t>& prepared, const float* values, int rows, float* out) const;
    // To outputs [first, first + count) of one row of results.
    void add_bias(const Kernels& kernels, float* result, int first, int count, int expert = 0) const {
        if (!bias_.empty()) kernels.add(result + first, &bias_[size_t(expert) * outputs_ + first], count);
    }

private:
    struct ActivationFormat {
        const Gemm* gemm;
        int padded_inputs;

        int stripes() const { return (padded_inputs + gemm->stripe - 1) / gemm->stripe + 1; }
        bool operator==(const ActivationFormat& other) const {
            return gemm->prepare == other.gemm->prepare && padded_inputs == other.padded_inputs;
        }
    };

    struct Segment {
        std::shared_ptr<Matrix> matrix;
        size_t activation_format;  // an index
        int first_output;
        size_t padded_first_output;
    };

    struct Split {
        int bands, row_parts;  // a task's bands, and the tasks that share out a group's rows
    };

    // A group's activations in one format, from `row` on.
    Inputs inputs_of(uint8_t* prepared, const RowGroup& group, size_t format, int row) const;
    Split split_for(int threads, const RowGroup* groups, int count) const;

    std::vector<Segment> segments_;
    std::vector<ActivationFormat> activation_formats_;
    Vector bias_;
    int outputs_ = 0;
    size_t padded_outputs_ = 0, activation_bytes_ = 0;
};

}  // namespace draftline
