// The output stage: from final states to logits. A drafter may score only part of its vocabulary.
#pragma once

#include <optional>

#include "linear.h"

namespace draftline {

// For a token that is not scored.
constexpr float kMaskedLogit = -1e9f;

class OutputStage {
public:
    struct Config {
        float scale = 1;
        float cap = 0;                 // if not 0, logits = cap * tanh(logits / cap)
        std::vector<int> token_ids{};  // of the matrix's rows, or empty if row i is token i
        int vocab_size = 0;            // with `token_ids`
        // One for each equal run of rows. Only the `top_clusters` runs with the best scores are multiplied.
        std::optional<Linear> centroids{};
        int top_clusters = 0;
    };

    // What the stage needs beside its weights. It is guarded by the pool's lock.
    struct Space {
        Scratch<uint8_t> prepared;
        Scratch<float> products;
    };

    // Runs of kBand rows of the matrix, in any order. Empty stands for all.
    using Bands = std::vector<int>;

    OutputStage(std::shared_ptr<Matrix> matrix, Config config);

    int inputs() const { return linear_.inputs(); }
    int vocab_size() const { return config_.token_ids.empty() ? linear_.outputs() : config_.vocab_size; }
    size_t stride() const { return round_up(vocab_size(), kBand); }
    void check(const Bands& bands) const;

    // From [rows][inputs] to [rows][stride], with one entry of `scored` for each row.
    // `peaks` is [rows][stride / kBand], and gets the maximum of each band.
    void run(const Kernels& kernels, Pool& pool, Space& space, const float* states, const std::vector<const Bands*>& scored,
             float* logits, float* peaks) const;

private:
    struct Rows {
        int first, last;
    };

    std::vector<std::vector<Rows>> choose_rows(Pool& pool, Space& space, const float* states,
                                               const std::vector<const Bands*>& scored) const;
    void finish(const Kernels& kernels, float* logits, int count) const;

    Linear linear_;
    Config config_;
};

// An output stage that runs by itself, after any number of Medusa's blocks: x + silu(block(x)).
class Readout {
public:
    Readout(std::vector<Linear> blocks, OutputStage output, const Kernels& kernels, std::shared_ptr<Pool> pool);

    const OutputStage& output() const { return output_; }

    // From [count][inputs] to [count][stride].
    std::unique_ptr<float[]> logits(const float* states, size_t count, const OutputStage::Bands& bands);

private:
    std::vector<Linear> blocks_;
    OutputStage output_;
    const Kernels& kernels_;
    std::shared_ptr<Pool> pool_;
    OutputStage::Space space_;
};

}  // namespace draftline
