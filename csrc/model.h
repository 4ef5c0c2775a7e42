// A decoder-only transformer, described by data, and its one forward pass.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cache.h"
#include "linear.h"
#include "pool.h"

namespace draftline {

struct Rope {
    Vector frequencies;   // one for each pair that turns, which may be none
    float scale;          // on cos and sin
};

// A norm that is empty is left out.
struct Layer {
    Vector attention_norm;
    Linear qkv;                      // queries, then keys, then values
    Vector query_norm, key_norm;     // over each head
    int rope;                        // an index into the architecture's
    int window;                      // 0 for none
    Linear attention_out;
    Vector attention_out_norm;
    Vector mlp_norm;
    Linear gate_up, down;
    Vector down_norm;
    // For EAGLE-3. Attention reads the token's embedding under this norm, then the usual input.
    Vector token_norm;
    bool normed_residual;            // the residual stream goes on from the output of attention_norm
};

struct Architecture {
    int heads, kv_heads, head_dim;
    float norm_epsilon, embedding_scale, query_scale;
    Activation activation;
    std::vector<Rope> ropes;
    std::shared_ptr<Matrix> embedding;
    std::vector<Layer> layers;
    Vector final_norm;
    std::shared_ptr<Matrix> output;
    // For EAGLE-1. It makes a row's first state from its token's embedding, then its input.
    std::optional<Linear> entry;
};

// New rows for one sequence. A parent is an index among the cache's pending rows, these included,
// or -1 for the committed end. `wanted` lists, in rising order, the rows here that need logits.
struct Rows {
    std::shared_ptr<Cache> cache;
    std::vector<int> tokens, parents, wanted;
    const float* inputs;   // [tokens][hidden size] to start from; if null, the tokens' embeddings
};

struct Outputs {
    size_t rows, wanted;
    size_t logits_stride;
    std::unique_ptr<float[]> logits;   // [wanted][logits_stride]
    std::unique_ptr<float[]> hidden;   // [hidden layers][rows][hidden size]
};

class Model {
public:
    Model(Architecture architecture, const Kernels& kernels, std::shared_ptr<Pool> pool);

    int hidden_size() const { return net_.embedding->inputs(); }
    int vocab_size() const { return net_.output->outputs(); }
    CacheShape cache_shape() const { return {int(net_.layers.size()), net_.kv_heads, net_.head_dim}; }
    std::unique_ptr<Cache> new_cache() const { return std::make_unique<Cache>(cache_shape(), meter_); }
    size_t kv_bytes() const { return *meter_; }

    // Leaves the rows pending in their caches. Hidden layer i is the input of layer i, and the
    // number of layers stands for the output of the final norm. One more stands for that norm's
    // input, in the wanted rows alone. Block 2i is layer i's attention and 2i + 1 its MLP; rows
    // that skip any must not be kept. Bad rows change nothing.
    Outputs forward(const std::vector<Rows>& batch, const std::vector<int>& hidden_layers,
                    const std::vector<int>& skipped_blocks);

private:
    class Pass;

    struct Workspace {
        Scratch<float> residual, projected, attended, rotation, per_thread;
        Scratch<uint8_t> prepared;
    };

    void check(const Rows& rows) const;

    Architecture net_;
    const Kernels& kernels_;
    std::shared_ptr<Pool> pool_;
    Cache::Meter meter_ = std::make_shared<std::atomic<size_t>>(0);
    Workspace space_;   // guarded by the pool's lock
};

}  // namespace draftline
