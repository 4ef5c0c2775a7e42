#include "linear.h"

#include <algorithm>
#include <cstring>

#include "runtime/require.h"

namespace draftline {

Linear::Linear(std::vector<std::shared_ptr<Matrix>> matrices, Vector bias) : bias_(std::move(bias)) {
    require(!matrices.empty() && matrices.size() <= 64, "a linear layer takes from 1 to 64 matrices");
    for (const auto& matrix : matrices) {
        require(matrix && matrix->inputs() == matrices[0]->inputs(), "fused matrices must have the same inputs");
        require(matrix->experts() == matrices[0]->experts(), "fused matrices must have the same experts");
        auto& formats = activation_formats_;
        ActivationFormat own{&matrix->gemm(), matrix->view().inputs};
        activation_bytes_ = std::max(activation_bytes_, own.stripes() * own.gemm->stripe_bytes);
        size_t format = std::find(formats.begin(), formats.end(), own) - formats.begin();
        if (format == formats.size()) formats.push_back(own);
        segments_.push_back({matrix, format, outputs_, padded_outputs_});
        outputs_ += matrix->outputs();
        padded_outputs_ += size_t(matrix->bands()) * kBand;
    }
    require(bias_.empty() || bias_.size() == size_t(experts()) * outputs_, "the bias does not fit the matrix");
}

Inputs Linear::inputs_of(uint8_t* prepared, const RowGroup& group, size_t format, int row) const {
    size_t bytes = activation_formats_[format].gemm->stripe_bytes;
    uint8_t* data = prepared + group.first * prepared_bytes() + format * group.rows * activation_bytes_;
    return {group.first + group.rows - row, bytes, group.rows * bytes, data + (row - group.first) * bytes};
}

void Linear::prepare(const float* values, uint8_t* prepared, const RowGroup& group, int row) const {
    for (size_t index = 0; index < activation_formats_.size(); index++) {
        const ActivationFormat& format = activation_formats_[index];
        Inputs place = inputs_of(prepared, group, index, row);
        format.gemm->prepare(values, inputs(), format.padded_inputs, place.data, place.stripe_stride);
    }
}

void Linear::copy_prepared(uint8_t* prepared, const RowGroup& from_group, int from, const RowGroup& to_group, int to) const {
    for (size_t index = 0; index < activation_formats_.size(); index++) {
        const ActivationFormat& format = activation_formats_[index];
        Inputs source = inputs_of(prepared, from_group, index, from), copy = inputs_of(prepared, to_group, index, to);
        for (int stripe = 0; stripe < format.stripes(); stripe++)
            std::memcpy(copy.data + stripe * copy.stripe_stride, source.data + stripe * source.stripe_stride,
                        format.gemm->stripe_bytes);
    }
}

void Linear::prepare_rows(Pool& pool, const float* values, int rows, Scratch<uint8_t>& prepared) const {
    prepared.reserve(rows * prepared_bytes());
    pool.run(rows, [&](int row, int) { prepare(values + size_t(row) * inputs(), prepared.data(), {0, 0, rows}, row); });
}

// Narrow bands are grouped into tasks of a microsecond or two, but not at the cost of an idle thread.
// Many rows need bands in pairs, and are shared out too if the pairs are few. A single group
// of very many goes in parts, since its activations would not stay in cache from task to task.
Linear::Split Linear::split_for(int threads, const RowGroup* groups, int count) const {
    constexpr int kTaskInputs = 2048;
    int rows = std::max_element(groups, groups + count, [](auto& one, auto& other) { return one.rows < other.rows; })->rows;
    int64_t bands = int64_t(padded_outputs_ / kBand) * count;
    if (rows < kManyRows) return {int(std::max<int64_t>(std::min<int64_t>(kTaskInputs / inputs(), bands / threads), 1)), 1};
    return {2, int(std::clamp<int64_t>(8 * threads / bands, count > 1 ? 1 : (rows - 1) / kHeldRows + 1, rows / kManyRows))};
}

void Linear::multiply(Pool& pool, uint8_t* prepared, const RowGroup* groups, int count, float* out, size_t out_stride,
                      const Epilogue& epilogue) const {
    if (count == 0) return;
    Split split = split_for(pool.threads(), groups, count);
    auto tasks_of = [&](const Segment& segment) { return (segment.matrix->bands() + split.bands - 1) / split.bands; };
    int tasks = 0;
    for (const Segment& segment : segments_) tasks += tasks_of(segment);
    pool.run(count * split.row_parts * tasks, [&](int index, int) {
        int task = index % tasks, part = index / tasks % split.row_parts;
        const RowGroup& group = groups[index / tasks / split.row_parts];
        const Segment* segment = segments_.data();
        while (task >= tasks_of(*segment)) task -= tasks_of(*segment++);
        const Matrix& matrix = *segment->matrix;
        int first = group.first + group.rows * part / split.row_parts;
        Inputs inputs = inputs_of(prepared, group, segment->activation_format, first);
        inputs.rows = group.first + group.rows * (part + 1) / split.row_parts - first;
        int first_band = task * split.bands, last_band = std::min(matrix.bands(), first_band + split.bands);
        matrix.multiply(group.expert, first_band, last_band, inputs, out + first * out_stride + segment->padded_first_output,
                        out_stride);
        if (epilogue) epilogue({group.expert, first, inputs.rows}, first_band, last_band);
    });
    // A segment that ends inside a band leaves a gap before the next. In real models only small ones follow.
    float* end = out + (groups[count - 1].first + groups[count - 1].rows) * out_stride;
    for (const Segment& segment : segments_) {
        if (segment.padded_first_output == size_t(segment.first_output)) continue;
        for (float* row = out; row < end; row += out_stride)
            std::memmove(row + segment.first_output, row + segment.padded_first_output,
                         segment.matrix->outputs() * sizeof(float));
    }
}

void Linear::multiply_bands(Pool& pool, uint8_t* prepared, int rows, const std::vector<int>& bands, float* out,
                            size_t out_stride) const {
    const Matrix& matrix = *segments_[0].matrix;
    pool.run(rows ? int(bands.size()) : 0, [&](int task, int) {
        matrix.multiply(0, bands[task], bands[task] + 1, inputs_of(prepared, {0, 0, rows}, 0, 0), out, out_stride);
    });
}

void Linear::apply(const Kernels& kernels, Pool& pool, Scratch<uint8_t>& prepared, const float* values, int rows,
                   float* out) const {
    prepare_rows(pool, values, rows, prepared);
    multiply(pool, prepared.data(), rows, out, padded_outputs_);
    for (int row = 0; row < rows; row++) add_bias(kernels, out + row * padded_outputs_, 0, outputs_);
}

}  // namespace draftline
