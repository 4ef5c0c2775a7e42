// A decoder-only model, put together from typed blocks, and its one forward pass.
#pragma once

#include <memory>
#include <vector>

#include "layers/block.h"
#include "layers/input.h"
#include "pass.h"

namespace draftline {

struct ModelSpec {
    std::shared_ptr<TokenInput> input;
    std::vector<Layer> layers;
    Norm final_norm;
    std::shared_ptr<Matrix> output;
    float logit_scale = 1;
    float logit_cap = 0;   // if not 0, logits = cap * tanh(logits / cap)
};

struct Outputs {
    size_t tokens, logits_rows;
    size_t logits_stride;
    std::unique_ptr<float[]> logits;   // [logits_rows][logits_stride]
    std::unique_ptr<float[]> hidden;   // [hidden layers][tokens][hidden size]
};

class Model {
public:
    Model(ModelSpec spec, const Kernels& kernels, std::shared_ptr<Pool> pool);

    int hidden_size() const { return spec_.input->hidden_size(); }
    int vocab_size() const { return output_.outputs(); }
    std::unique_ptr<KvCache> new_cache() const { return std::make_unique<KvCache>(cache_layout_, meter_); }
    size_t kv_bytes() const { return *meter_; }

    // Leaves the tokens pending in their caches. Hidden layer i is the input of layer i, and the
    // number of layers stands for the output of the final norm. One more stands for that norm's
    // input, for the tokens that need logits alone. Block 2i is layer i's mixer and 2i + 1 its
    // feed-forward block; tokens that skip any must not be kept. Bad input changes nothing.
    Outputs forward(const std::vector<SequenceInput>& batch, const std::vector<int>& hidden_layers,
                    const std::vector<int>& skipped_blocks);

private:
    void add_block(const Block& block, int inputs);
    void check(const SequenceInput& sequence) const;
    void run(Pass& pass, const std::vector<bool>& skipped, const std::vector<int>& hidden_layers, Outputs& out) const;

    ModelSpec spec_;
    Linear output_;
    const Kernels& kernels_;
    std::shared_ptr<Pool> pool_;
    std::shared_ptr<CacheLayout> cache_layout_ = std::make_shared<CacheLayout>();
    int last_stored_layer_ = 0;
    Meter meter_ = std::make_shared<std::atomic<size_t>>(0);
    PassSizes sizes_;
    Workspace space_;
};

}  // namespace draftline
