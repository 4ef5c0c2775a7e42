#include "output.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/require.h"
#include "step/logits.h"

namespace draftline {

OutputStage::OutputStage(std::shared_ptr<Matrix> matrix, Config config)
    : linear_({std::move(matrix)}, {}), config_(std::move(config)) {
    const std::vector<int>& ids = config_.token_ids;
    require(ids.empty() || int(ids.size()) == linear_.outputs(), "each row of the output needs one token");
    for (int id : ids) require(id >= 0 && id < config_.vocab_size, "a token is outside the vocabulary");
    if (const auto& centroids = config_.centroids)
        require(centroids->inputs() == inputs() && linear_.outputs() % centroids->outputs() == 0 && config_.top_clusters > 0 &&
                    config_.top_clusters <= centroids->outputs(),
                "the centroids do not fit the output");
}

void OutputStage::check(const Bands& bands) const {
    for (int band : bands) require(band >= 0 && band <= (linear_.outputs() - 1) / kBand, "there is no such band");
}

void OutputStage::run(const Kernels& kernels, Pool& pool, Space& space, const float* states,
                      const std::vector<const Bands*>& scored, float* logits, float* peaks) const {
    static_assert(kBand == kRun);
    int count = int(scored.size());
    const std::vector<int>& ids = config_.token_ids;
    if (ids.empty() && !config_.centroids &&
        std::all_of(scored.begin(), scored.end(), [](auto* bands) { return bands->empty(); })) {
        linear_.prepare_rows(pool, states, count, space.prepared);
        linear_.multiply(pool, space.prepared.data(), count, logits, stride(), [&](RowGroup group, int first, int last) {
            int size = std::min(last * kBand, vocab_size()) - first * kBand;
            for (int row = group.first; row < group.first + group.rows; row++) {
                size_t start = row * stride() + first * kBand;
                finish(kernels, logits + start, size);
                find_peaks(logits + start, size, peaks + start / kBand);
            }
        });
        return;
    }

    // A band that any row needs is multiplied for all of them, so that it is read once.
    std::vector<std::vector<Rows>> chosen = choose_rows(pool, space, states, scored);
    size_t width = linear_.padded_outputs();
    std::vector<bool> needed(width / kBand);
    for (const auto& runs : chosen)
        for (Rows run : runs) std::fill(needed.begin() + run.first / kBand, needed.begin() + (run.last - 1) / kBand + 1, true);
    Bands bands;
    for (size_t band = 0; band < needed.size(); band++)
        if (needed[band]) bands.push_back(int(band));
    space.products.reserve(count * width);
    linear_.prepare_rows(pool, states, count, space.prepared);
    linear_.multiply_bands(pool, space.prepared.data(), count, bands, space.products.data(), width);
    pool.run(count, [&](int row, int) {
        float *products = space.products.data() + row * width, *out = logits + row * stride();
        std::fill_n(out, stride(), kMaskedLogit);
        for (Rows run : chosen[row]) {
            finish(kernels, products + run.first, run.last - run.first);
            if (ids.empty()) std::copy(products + run.first, products + run.last, out + run.first);
            else
                for (int at = run.first; at < run.last; at++) out[ids[at]] = products[at];
        }
        find_peaks(out, vocab_size(), peaks + row * stride() / kBand);
    });
}

std::vector<std::vector<OutputStage::Rows>> OutputStage::choose_rows(Pool& pool, Space& space, const float* states,
                                                                     const std::vector<const Bands*>& scored) const {
    int count = int(scored.size()), outputs = linear_.outputs();
    std::vector<std::vector<Rows>> chosen(count);
    if (!config_.centroids) {
        for (int row = 0; row < count; row++) {
            if (scored[row]->empty()) chosen[row].push_back({0, outputs});
            for (int band : *scored[row]) chosen[row].push_back({band * kBand, std::min((band + 1) * kBand, outputs)});
        }
        return chosen;
    }
    const Linear& centroids = *config_.centroids;
    size_t width = centroids.padded_outputs();
    space.products.reserve(count * width);
    centroids.prepare_rows(pool, states, count, space.prepared);
    centroids.multiply(pool, space.prepared.data(), count, space.products.data(), width);
    std::vector<int> order(centroids.outputs());
    for (int row = 0, size = outputs / centroids.outputs(); row < count; row++) {
        float* scores = space.products.data() + row * width;
        std::replace_if(scores, scores + order.size(), [](float score) { return std::isnan(score); }, -INFINITY);
        std::iota(order.begin(), order.end(), 0);
        std::nth_element(order.begin(), order.begin() + config_.top_clusters - 1, order.end(),
                         [&](int first, int second) { return scores[first] > scores[second]; });
        for (int rank = 0; rank < config_.top_clusters; rank++)
            chosen[row].push_back({order[rank] * size, (order[rank] + 1) * size});
    }
    return chosen;
}

void OutputStage::finish(const Kernels& kernels, float* logits, int count) const {
    if (config_.scale != 1) kernels.scale(logits, config_.scale, count);
    if (config_.cap) kernels.soft_cap(logits, config_.cap, count);
}

Readout::Readout(std::vector<Linear> blocks, OutputStage output, const Kernels& kernels, std::shared_ptr<Pool> pool)
    : blocks_(std::move(blocks)), output_(std::move(output)), kernels_(kernels), pool_(std::move(pool)) {
    require(pool_ != nullptr, "a readout needs a pool");
    for (const Linear& block : blocks_)
        require(block.inputs() == output_.inputs() && block.outputs() == output_.inputs(), "a block must have the hidden size");
}

std::unique_ptr<float[]> Readout::logits(const float* states, size_t count, const OutputStage::Bands& bands) {
    require(count <= 1 << 14, "a readout takes at most 16384 rows");
    output_.check(bands);
    int hidden = output_.inputs();
    Vector residual(states, states + count * hidden);
    std::unique_ptr<float[]> out(new float[count * output_.stride()]);
    auto lock = pool_->acquire();
    for (const Linear& block : blocks_) {
        size_t width = block.padded_outputs();
        space_.products.reserve(count * width);
        block.apply(kernels_, *pool_, space_.prepared, residual.data(), int(count), space_.products.data());
        for (size_t row = 0; row < count; row++) {
            kernels_.activate(Activation::silu, space_.products.data() + row * width, nullptr, hidden);
            kernels_.add(&residual[row * hidden], space_.products.data() + row * width, hidden);
        }
    }
    output_.run(kernels_, *pool_, space_, residual.data(), std::vector(count, &bands), out.get(),
                Vector(count * output_.stride() / kBand).data());
    return out;
}

}  // namespace draftline
