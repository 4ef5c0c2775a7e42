// A decoder-only model or a draft head, put together from typed blocks, and its one forward pass.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layers/block.h"
#include "layers/fusion.h"
#include "layers/input.h"
#include "layers/output.h"
#include "pass.h"

namespace draftline {

// What a draft head has beside its decoder.
struct HeadSpec {
    std::optional<Fusion> fusion{};            // without one, a token's features are its hidden state
    bool normed_state = false;                 // a token's children start from the final norm's output, not its input
    std::optional<Linear> state_projection{};  // of the final norm's output, in that state's place
    // If set, it has no cache of its own. Each token reads a target's committed keys and values, from the position after them.
    std::shared_ptr<const CacheLayout> target_cache{};
};

struct ModelSpec {
    std::shared_ptr<TokenInput> input;
    std::vector<Layer> layers;
    Norm final_norm;
    OutputStage output;
    HeadSpec head{};
};

struct Outputs {
    size_t tokens, logits_rows;
    size_t logits_stride, states_stride;
    std::unique_ptr<float[]> logits;  // [logits_rows][logits_stride]
    std::unique_ptr<float[]> peaks;   // [logits_rows][logits_stride / kBand]
    std::unique_ptr<float[]> hidden;  // [hidden layers][tokens][hidden size]
    std::unique_ptr<float[]> states;  // [logits_rows][states_stride], which a head's next tokens start from
};

class Model {
public:
    Model(ModelSpec spec, const Kernels& kernels, std::shared_ptr<Pool> pool);

    int hidden_size() const { return spec_.input->hidden_size(); }
    int vocab_size() const { return spec_.output.vocab_size(); }
    // Both are 0 for a model that is no head.
    int state_size() const { return spec_.input->state_size(); }
    int given_state_size() const { return spec_.head.state_projection ? spec_.head.state_projection->outputs() : hidden_size(); }
    int feature_size() const { return spec_.head.fusion ? spec_.head.fusion->inputs() : state_size(); }
    std::shared_ptr<const CacheLayout> cache_layout() const { return cache_layout_; }
    std::unique_ptr<KvCache> new_cache() const { return std::make_unique<KvCache>(cache_layout_, meter_); }
    size_t kv_bytes() const { return *meter_; }

    // Leaves the tokens pending in their caches. Hidden layer i is the input of layer i, and the
    // number of layers stands for the output of the final norm. Block 2i is layer i's mixer and
    // 2i + 1 its feed-forward block; tokens that skip any must not be kept. Bad input changes nothing.
    Outputs forward(const std::vector<SequenceInput>& batch, const std::vector<int>& hidden_layers,
                    const std::vector<int>& skipped_blocks);

private:
    struct Plan {
        std::vector<bool> skipped;
        const std::vector<int>& hidden_layers;
    };

    void add_block(const Block& block, int inputs);
    void check(const SequenceInput& sequence) const;
    void run(Pass& pass, const Plan& plan, Outputs& out, float* final_states) const;

    ModelSpec spec_;
    const Kernels& kernels_;
    std::shared_ptr<Pool> pool_;
    std::shared_ptr<CacheLayout> cache_layout_ = std::make_shared<CacheLayout>();
    int last_stored_layer_ = 0;
    Meter meter_ = std::make_shared<std::atomic<size_t>>(0);
    PassSizes sizes_;
    Workspace space_;
    OutputStage::Space output_space_;
};

}  // namespace draftline
