// Checks a model's description and the arguments of a pass. pass.h does the work.
#include "model.h"

#include "pass.h"
#include "require.h"

namespace draftline {

namespace {

bool has_shape(const Linear& linear, int64_t outputs, int64_t inputs) {
    return linear.matrix && linear.matrix->outputs() == outputs && linear.matrix->inputs() == inputs &&
           (linear.bias.empty() || int64_t(linear.bias.size()) == outputs);
}

void check_layer(const Layer& layer, const Architecture& net) {
    size_t hidden = net.embedding->inputs();
    int64_t dim = net.head_dim;
    for (const Vector* norm : {&layer.query_norm, &layer.key_norm})
        require(norm->empty() || int64_t(norm->size()) == dim, "a head's norm must have its size");
    for (const Vector* norm :
         {&layer.attention_norm, &layer.attention_out_norm, &layer.mlp_norm, &layer.down_norm, &layer.token_norm})
        require(norm->empty() || norm->size() == hidden, "a norm must have the hidden size");
    require(layer.rope >= 0 && size_t(layer.rope) < net.ropes.size(), "there is no such RoPE");
    require(layer.window >= 0, "a window cannot be negative");
    require(has_shape(layer.qkv, (net.heads + 2 * net.kv_heads) * dim, layer.token_norm.empty() ? hidden : 2 * hidden) &&
                has_shape(layer.attention_out, hidden, net.heads * dim),
            "the attention weights do not fit the heads");
    int64_t inner = layer.down.matrix ? layer.down.matrix->inputs() : 0;
    require(has_shape(layer.gate_up, 2 * inner, hidden) && has_shape(layer.down, hidden, inner),
            "the MLP weights do not fit together");
}

}  // namespace

Model::Model(Architecture architecture, const Kernels& kernels, std::shared_ptr<Pool> pool)
    : net_(std::move(architecture)), kernels_(kernels), pool_(std::move(pool)) {
    require(pool_ && net_.embedding && net_.output && !net_.layers.empty(), "the model is incomplete");
    require(net_.kv_heads > 0 && net_.heads > 0 && net_.heads <= 1 << 16 && net_.heads % net_.kv_heads == 0,
            "heads must be a multiple of kv_heads");
    require(net_.head_dim > 0, "a head cannot be empty");
    for (const Rope& rope : net_.ropes)
        require(2 * rope.frequencies.size() <= size_t(net_.head_dim), "RoPE cannot turn more than a head");
    require(net_.output->inputs() == hidden_size() &&
                (net_.final_norm.empty() || int(net_.final_norm.size()) == hidden_size()),
            "the output must have the hidden size");
    require(!net_.entry || has_shape(*net_.entry, hidden_size(), 2 * int64_t(hidden_size())),
            "the entry must join two states into one");
    for (const Layer& layer : net_.layers) check_layer(layer, net_);
}

void Model::check(const Rows& rows) const {
    require(rows.cache->shape() == cache_shape(), "the cache belongs to another model");
    require(rows.tokens.size() == rows.parents.size(), "each token needs one parent");
    for (size_t i = 0; i < rows.tokens.size(); i++) {
        require(rows.tokens[i] >= 0 && rows.tokens[i] < net_.embedding->outputs(),
                "a token is outside the vocabulary");
        require(rows.parents[i] >= -1 && rows.parents[i] < rows.cache->pending() + int64_t(i),
                "a parent must come before its child");
    }
    require(rows.inputs || !net_.entry, "this model's rows need inputs");
    int previous = -1;
    for (int row : rows.wanted) {
        require(row > previous && size_t(row) < rows.tokens.size(), "wanted rows must exist and rise");
        previous = row;
    }
}

Outputs Model::forward(const std::vector<Rows>& batch, const std::vector<int>& hidden_layers,
                       const std::vector<int>& skipped_blocks) {
    for (int layer : hidden_layers)
        require(layer >= 0 && size_t(layer) <= net_.layers.size() + 1, "there is no such hidden layer");
    require(hidden_layers.empty() || skipped_blocks.empty(), "a pass that skips blocks has no hidden layers");
    std::vector<bool> runs(2 * net_.layers.size(), true);
    for (int block : skipped_blocks) {
        require(block >= 0 && size_t(block) < runs.size(), "there is no such block");
        runs[block] = false;
    }
    std::vector<Cache::Claim> claims;
    size_t total = 0;
    for (const Rows& rows : batch) {
        require(rows.cache != nullptr, "rows need a cache");
        claims.emplace_back(*rows.cache);
        check(rows);
        total += rows.tokens.size();
    }
    require(total <= 1 << 14, "a pass takes at most 16384 rows");
    auto lock = pool_->acquire();
    return Pass(*this, batch, hidden_layers).run(runs);
}

}  // namespace draftline
