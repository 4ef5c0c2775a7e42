// The tokens and working memory of one forward pass, and the parallel stages that layers are built from.
#pragma once

#include <memory>
#include <vector>

#include "cache/kv_cache.h"
#include "layers/linear.h"

namespace draftline {

struct Rope;

struct StateRows {
    const float* data = nullptr;
    size_t rows = 0, width = 0;
};

// Tokens for one sequence. A parent is an index among the cache's pending tokens, these included, or
// -1 for the committed end. `logits_indices` rise.
struct SequenceInput {
    std::shared_ptr<KvCache> cache;
    std::vector<int> tokens, parents, logits_indices;
    // One for each token of a head, or each context token of a block drafter.
    StateRows states{};
    bool from_target = false;  // they are a target's, joined end to end
    std::vector<int> bands{};  // of the output matrix, to score. Empty for all.
};

struct Token {
    KvCache* cache;
    int id, index;            // in the vocabulary, and in the pass
    bool is_context = false;  // each layer makes its keys and values from `hidden_state`, and nothing else
    const float* hidden_state = nullptr;
    int logits_row = -1;
    int row = 0;       // in the last product
    int position = 0;  // for RoPE
    History history{};
    SlotPath path{};
    std::vector<int> branch{};    // what `path` points to
    const Token* last = nullptr;  // of its sequence, in this pass
};

// One of a token's experts, and its group and row in their products.
struct Route {
    int expert, group, row;
    float weight;
};

// The parts of a token's scratch. The first is any one sublayer's, and the others outlast it.
enum ScratchPart { kOwnScratch, kSumScratch, kConvolvedScratch, kLayerInputs, kScratchParts };

// The most working memory that any part of a model asks for. Sizes are in floats, unless named.
struct PassSizes {
    size_t hidden = 0, projected = 0, prepared_bytes = 0, token_scratch[kScratchParts] = {}, rotations = 0;
    size_t thread_scratch = 0, thread_scratch_per_slot = 0, thread_scratch_per_branch = 0;
    size_t routes = 0, expert_projected = 0, expert_prepared_bytes = 0;  // for a token, and for each route
    std::vector<const Rope*> ropes;

    void reserve_product(const Linear& linear);
    void reserve_token_scratch(size_t floats, ScratchPart part = kOwnScratch);
    // `per_slot` is for each slot of the longest cache in the pass.
    void reserve_thread_scratch(size_t floats, size_t per_slot = 0);
    // Thread scratch, with `per_branch` for each of a Walk's slots.
    void reserve_branch_scratch(size_t floats, size_t per_branch);
    void reserve_experts(size_t top_k, size_t projected, size_t prepared_bytes);
    void reserve_rotation(const Rope& rope);
};

struct ExpertSpace {
    Scratch<Route> routes;
    Scratch<float> projected;
    Scratch<uint8_t> prepared;
};

// It outlasts a pass, and is guarded by the pool's lock.
struct Workspace {
    Scratch<float> residual, projected, token_scratch, rotations, thread_scratch;
    Scratch<uint8_t> prepared;
    ExpertSpace experts;
};

// Matrix products take one row for each live token, in order. All tokens are live until the last
// layer that stores any state has done so. From there on, only those that need logits are.
class Pass {
public:
    struct Options {
        int last_layer;     // or -1 to keep all tokens live throughout
        bool whole;         // it skips no block
        bool reads_only;    // tokens are not added to their caches, and attend from just after the committed ones
        bool with_context;  // tokens that have a state are context
    };

    // Takes all the memory that the pass needs, and only then adds the tokens to their caches.
    // `states` stand in for the sequences' own.
    Pass(const Kernels& kernels, Pool& pool, const PassSizes& sizes, Workspace& space, const std::vector<SequenceInput>& batch,
         const std::vector<StateRows>& states, Options options);

    const Kernels& kernels() const { return kernels_; }
    Pool& pool() const { return pool_; }
    const std::vector<Token*>& live() const { return live_; }
    const Token& token(int index) const { return tokens_[index]; }
    // One for each sequence, if the model has recurrent layers.
    const std::vector<Walk>& walks() const { return walks_; }
    const ExpertSpace& experts() const { return space_.experts; }

    float* residual(const Token& token) const { return space_.residual.data() + token.index * stride_for(sizes_.hidden); }
    float* scratch(const Token& token, ScratchPart part = kOwnScratch) const {
        return space_.token_scratch.data() + token.index * token_offsets_[kScratchParts] + token_offsets_[part];
    }
    float* thread_scratch(int thread) const { return space_.thread_scratch.data() + thread * thread_stride_; }
    // The last product's results.
    float* projected(const Token& token) const { return space_.projected.data() + token.row * projected_stride_; }
    // The cosines for the token's position, then the sines.
    float* rotation(const Token& token, const Rope& rope) const;

    // Calls body(token, its row, the thread's scratch) for each live token, in parallel.
    template <class Body> void for_tokens(const Body& body) {
        pool_.run(int(live_.size()), [&](int row, int thread) { body(*live_[row], row, thread_scratch(thread)); });
    }

    // Sets one row of the next product's input.
    void prepare(const Linear& linear, const float* values, int row) const {
        linear.prepare(values, space_.prepared.data(), {0, 0, int(live_.size())}, row);
    }
    void multiply(const Linear& linear);

    // A mixer calls this once later tokens have all that they need from this layer.
    void state_stored(int layer);
    // Context tokens are live again, for the next layer.
    void join();

private:
    void add_tokens(const SequenceInput& sequence, StateRows states, int& logits_rows);
    void compute_rotations(const Token& token) const;

    const Kernels& kernels_;
    Pool& pool_;
    const PassSizes& sizes_;
    Workspace& space_;
    Options options_;
    size_t projected_stride_, thread_stride_, token_offsets_[kScratchParts + 1] = {};
    std::vector<Token> tokens_;
    std::vector<Token*> live_;
    std::vector<Walk> walks_;
};

}  // namespace draftline
