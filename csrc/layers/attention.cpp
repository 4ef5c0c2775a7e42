#include "attention.h"

#include "runtime/require.h"

namespace draftline {

namespace {

// The queries that read one KV head are numbered by live token, then by head within the group.
// Returns where each tile of them starts, and the end. No tile spans two sequences.
std::vector<int> query_tiles(const std::vector<Token*>& live, int group, int tallest) {
    std::vector<int> starts{0};
    for (size_t first = 0, last = 0; first < live.size(); first = last) {
        while (last < live.size() && live[last]->cache == live[first]->cache) last++;
        int64_t queries = int64_t(last - first) * group, tiles = (queries + tallest - 1) / tallest;
        for (int t = 1; t <= tiles; t++) starts.push_back(int(first * group + queries * t / tiles));
    }
    return starts;
}

}  // namespace

Attention::Attention(Linear qkv, Linear output, Config config)
    : ProjectedSublayer(std::move(qkv), std::move(output)), config_(std::move(config)) {
    int64_t heads = config_.heads, kv_heads = config_.kv_heads, dim = config_.head_dim;
    require(kv_heads > 0 && heads > 0 && heads <= 1 << 16 && heads % kv_heads == 0, "heads must be a multiple of kv_heads");
    int64_t stored = config_.kv_layer >= 0 ? 0 : config_.keys_as_values ? kv_heads : 2 * kv_heads;
    require(input_.outputs() == ((1 + config_.gated) * heads + stored) * dim + config_.head_gates * heads &&
                output_.inputs() == heads * dim,
            "the attention weights do not fit the heads");
    require(config_.query_norm.fits(int(dim)) && config_.key_norm.fits(int(dim)) && config_.value_norm.fits(int(dim)),
            "a head's norm must have its size");
    require(config_.sinks.empty() || int(config_.sinks.size()) == heads, "each head needs one sink");
    require(config_.scale_period > 0, "the period of the queries' scale must be positive");
    require(!config_.rope || 2 * config_.rope->frequencies.size() <= size_t(dim), "RoPE cannot rotate more than a head");
    require(config_.window >= 0, "a window cannot be negative");
}

StateShape Attention::state_shape(const CacheLayout& earlier) const {
    KvShape shape{config_.kv_heads, config_.head_dim};
    if (config_.kv_layer < 0) return {shape, {}, false, config_.window};
    require(size_t(config_.kv_layer) < earlier.layers.size() && earlier.layers[config_.kv_layer].kv == shape,
            "shared keys and values must come from an earlier layer of the same shape");
    int kept = earlier.layers[config_.kv_layer].window;
    require(!kept || (config_.window && config_.window - kHeadReach <= kept),
            "shared keys and values are kept for a shorter window");
    return {{}, {}, true};
}

void Attention::reserve(PassSizes& sizes) const {
    ProjectedSublayer::reserve(sizes);
    sizes.reserve_token_scratch(output_.inputs());
    sizes.reserve_thread_scratch(kSharedQueries * round_up(config_.head_dim, kPanel), kSharedQueries);
    if (config_.rope) sizes.reserve_rotation(*config_.rope);
}

void Attention::transform(Pass& pass, int layer) const {
    if (config_.kv_layer < 0) store_kv(pass, layer);
    pass.state_stored(layer);
    attend(pass, config_.kv_layer < 0 ? layer : config_.kv_layer);
    pass.for_tokens([&](const Token& token, int row, float*) {
        int dim = config_.head_dim;
        for (int head = 0; config_.gated && head < config_.heads; head++) {
            float *gate = biased(pass, token, head * query_stride() + dim), *result = pass.scratch(token) + head * dim;
            pass.kernels().activate(Activation::sigmoid, gate, result, dim);
            std::copy_n(gate, dim, result);
        }
        if (config_.head_gates) {
            int first = input_.outputs() - config_.heads;
            float* gates = pass.projected(token) + first;
            input_.add_bias(pass.kernels(), pass.projected(token), first, config_.heads);
            for (int head = 0; head < config_.heads; head++)
                pass.kernels().scale(pass.scratch(token) + head * dim, sigmoid(gates[head]), dim);
        }
        pass.prepare(output_, pass.scratch(token), row);
    });
}

// Adds the bias to the head that starts at output `first`, in place, and returns that head.
float* Attention::biased(const Pass& pass, const Token& token, int first) const {
    input_.add_bias(pass.kernels(), pass.projected(token), first, config_.head_dim);
    return pass.projected(token) + first;
}

void Attention::norm_and_rotate(const Pass& pass, const Token& token, float* head, const Norm& norm) const {
    norm.apply(pass.kernels(), head, head, config_.head_dim);
    if (!config_.rope) return;
    int pairs = int(config_.rope->frequencies.size());
    const float* rotation = pass.rotation(token, *config_.rope);
    pass.kernels().rotate(head, rotation, rotation + pairs, pairs);
}

// Split by head, since the keys of neighbouring tokens share cache lines.
void Attention::store_kv(Pass& pass, int layer) const {
    int dim = config_.head_dim;
    pass.pool().run(config_.kv_heads, [&](int head, int thread) {
        int first = config_.heads * query_stride() + head * dim;
        float* value = pass.thread_scratch(thread);
        for (const Token* token : pass.live()) {
            float* key = biased(pass, *token, first);
            const float* raw = config_.keys_as_values ? key : biased(pass, *token, first + config_.kv_heads * dim);
            config_.value_norm.apply(pass.kernels(), raw, value, dim);
            norm_and_rotate(pass, *token, key, config_.key_norm);
            pass.kernels().store_kv(token->cache->head(layer, head), token->path.slot, key, value);
        }
    });
}

void Attention::attend(Pass& pass, int layer) const {
    const std::vector<Token*>& live = pass.live();
    int group = config_.heads / config_.kv_heads, dim = config_.head_dim;
    // With few KV heads and many threads, shorter tiles give each thread a task.
    int64_t per_thread = (int64_t(live.size()) * config_.heads - 1) / pass.pool().threads() + 1;
    std::vector<int> starts = query_tiles(live, group, int(std::clamp<int64_t>(per_thread, 1, kSharedQueries)));
    int tiles = int(starts.size()) - 1;
    pass.pool().run(config_.kv_heads * tiles, [&](int task, int thread) {
        int kv_head = task / tiles, first = starts[task % tiles], count = starts[task % tiles + 1] - first;
        Query queries[kSharedQueries];
        for (int q = 0; q < count; q++) {
            const Token& token = *live[(first + q) / group];
            int head = kv_head * group + (first + q) % group;
            float* query = biased(pass, token, head * query_stride());
            norm_and_rotate(pass, token, query, config_.query_norm);
            float growth = config_.scale_growth;
            if (growth) growth *= float(maths::log1p(token.position / config_.scale_period));
            pass.kernels().scale(query, config_.scale * (1 + growth), dim);
            queries[q] = {config_.bidirectional ? &token.last->path : &token.path, query, pass.scratch(token) + head * dim,
                          config_.sinks.empty() ? -INFINITY : config_.sinks[head]};
        }
        HeadView head = live[first / group]->cache->head(layer, kv_head);
        if (!(config_.bidirectional || config_.window_from_block) || !config_.window)
            return pass.kernels().attend(head, queries, count, config_.window, pass.thread_scratch(thread));
        // The kernel counts a window back from the end of a query's path, which may lie further on.
        for (int q = 0; q < count; q++) {
            int from = (first + q) / group;
            while (config_.window_from_block && from > 0 && live[from - 1]->cache == live[from]->cache) from--;
            int ahead = std::max(queries[q].path->position - live[from]->path.position, 0);
            pass.kernels().attend(head, &queries[q], 1, std::min(config_.window, 1 << 24) + ahead, pass.thread_scratch(thread));
        }
    });
}

}  // namespace draftline
