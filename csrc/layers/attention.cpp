#include "attention.h"

#include "runtime/pass.h"
#include "runtime/require.h"

namespace draftline {

namespace {

// The queries that read one KV head are numbered by live token, then by head within the group.
// Returns where each tile of them starts, and the end. No tile spans two sequences.
std::vector<int> query_tiles(const std::vector<Token*>& live, int group) {
    std::vector<int> starts{0};
    for (size_t first = 0, last = 0; first < live.size(); first = last) {
        while (last < live.size() && live[last]->cache == live[first]->cache) last++;
        int64_t queries = int64_t(last - first) * group, tiles = (queries + kTileRows - 1) / kTileRows;
        for (int t = 1; t <= tiles; t++) starts.push_back(int(first * group + queries * t / tiles));
    }
    return starts;
}

}  // namespace

Attention::Attention(Linear qkv, Linear output, Config config)
    : Sublayer(std::move(qkv), std::move(output)), config_(std::move(config)) {
    int64_t heads = config_.heads, kv_heads = config_.kv_heads, dim = config_.head_dim;
    require(kv_heads > 0 && heads > 0 && heads <= 1 << 16 && heads % kv_heads == 0,
            "heads must be a multiple of kv_heads");
    require(input_.outputs() == (heads + 2 * kv_heads) * dim && output_.inputs() == heads * dim,
            "the attention weights do not fit the heads");
    require(config_.query_norm.fits(int(dim)) && config_.key_norm.fits(int(dim)), "a head's norm must have its size");
    require(!config_.rope || 2 * config_.rope->frequencies.size() <= size_t(dim), "RoPE cannot rotate more than a head");
    require(config_.window >= 0, "a window cannot be negative");
}

void Attention::reserve(PassSizes& sizes) const {
    sizes.reserve_token_scratch(output_.inputs());
    sizes.reserve_thread_scratch(kTileRows * kv_shape().padded_dim(), kTileRows);
    if (config_.rope) sizes.reserve_rotation(*config_.rope);
}

void Attention::run(Pass& pass, int layer) const {
    store_kv(pass, layer);
    pass.state_stored(layer);
    attend(pass, layer);
    pass.for_tokens([&](const Token& token, int row, float*) { pass.prepare(output_, pass.scratch(token), row); });
}

// Applies the bias, the norm and RoPE to one head of a token's queries or keys, in place. Every
// token was live for the input projection, so its row there is its index.
float* Attention::finish_head(Pass& pass, const Token& token, int head, const Norm& norm) const {
    int dim = config_.head_dim;
    float* vector = pass.projected(token.index) + head * dim;
    input_.add_bias(pass.kernels(), pass.projected(token.index), head * dim, dim);
    norm.apply(pass.kernels(), vector, vector, dim);
    if (config_.rope) {
        int pairs = int(config_.rope->frequencies.size());
        const float* rotation = pass.rotation(token, *config_.rope);
        pass.kernels().rotate(vector, rotation, rotation + pairs, pairs);
    }
    return vector;
}

// Split by head, since the keys of neighbouring tokens share cache lines.
void Attention::store_kv(Pass& pass, int layer) const {
    int dim = config_.head_dim;
    pass.pool().run(config_.kv_heads, [&](int head, int) {
        int value = (config_.heads + config_.kv_heads + head) * dim;
        for (const Token* token : pass.live()) {
            const float* key = finish_head(pass, *token, config_.heads + head, config_.key_norm);
            float* qkv = pass.projected(token->index);
            input_.add_bias(pass.kernels(), qkv, value, dim);
            pass.kernels().store_kv(token->cache->head(layer, head), token->path.slot, key, qkv + value);
        }
    });
}

void Attention::attend(Pass& pass, int layer) const {
    const std::vector<Token*>& live = pass.live();
    int group = config_.heads / config_.kv_heads, dim = config_.head_dim;
    std::vector<int> starts = query_tiles(live, group);
    int tiles = int(starts.size()) - 1;
    pass.pool().run(config_.kv_heads * tiles, [&](int task, int thread) {
        int kv_head = task / tiles, first = starts[task % tiles], count = starts[task % tiles + 1] - first;
        Query queries[kTileRows];
        for (int q = 0; q < count; q++) {
            const Token& token = *live[(first + q) / group];
            int head = kv_head * group + (first + q) % group;
            float* query = finish_head(pass, token, head, config_.query_norm);
            pass.kernels().scale(query, config_.scale, dim);
            queries[q] = {&token.path, query, pass.scratch(token) + head * dim};
        }
        pass.kernels().attend(live[first / group]->cache->head(layer, kv_head), queries, count, config_.window,
                              pass.thread_scratch(thread));
    });
}

}  // namespace draftline
