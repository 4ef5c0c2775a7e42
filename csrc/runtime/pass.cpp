#include "pass.h"

#include "maths.h"

#include <algorithm>
#include <cmath>

#include "layers/attention.h"

namespace draftline {

void PassSizes::reserve_product(const Linear& linear) {
    projected = std::max(projected, linear.padded_outputs());
    prepared_bytes = std::max(prepared_bytes, linear.prepared_bytes());
}

void PassSizes::reserve_token_scratch(size_t floats, ScratchPart part) {
    token_scratch[part] = std::max(token_scratch[part], floats);
}

void PassSizes::reserve_thread_scratch(size_t floats, size_t per_slot) {
    thread_scratch = std::max(thread_scratch, floats);
    thread_scratch_per_slot = std::max(thread_scratch_per_slot, per_slot);
}

void PassSizes::reserve_branch_scratch(size_t floats, size_t per_branch) {
    reserve_thread_scratch(floats);
    thread_scratch_per_branch = std::max(thread_scratch_per_branch, per_branch);
}

void PassSizes::reserve_experts(size_t top_k, size_t projected, size_t prepared_bytes) {
    routes = std::max(routes, top_k);
    expert_projected = std::max(expert_projected, projected);
    expert_prepared_bytes = std::max(expert_prepared_bytes, prepared_bytes);
}

void PassSizes::reserve_rotation(const Rope& rope) {
    if (std::count(ropes.begin(), ropes.end(), &rope)) return;
    ropes.push_back(&rope);
    rotations += 2 * rope.frequencies.size();
}

Pass::Pass(const Kernels& kernels, Pool& pool, const PassSizes& sizes, Workspace& space, const std::vector<SequenceInput>& batch,
           const std::vector<StateRows>& states, Options options)
    : kernels_(kernels), pool_(pool), sizes_(sizes), space_(space), options_(options),
      projected_stride_(stride_for(sizes.projected)) {
    size_t count = 0, slots = 0, branches = 0;
    std::vector<History> histories;
    for (const SequenceInput& sequence : batch) {
        KvCache& cache = *sequence.cache;
        if (!options.reads_only) cache.reserve(sequence.tokens.size());
        if (!options.reads_only && cache.layout().is_recurrent()) {
            std::vector<int> parents = cache.parents_with(sequence.parents);
            Walk& walk = walks_.emplace_back(cache.recurrent().plan(parents, cache.pending(), options.whole));
            walk.first_token = int(count);
            branches = std::max<size_t>(branches, walk.slots);
            for (int token = cache.pending(); token < int(parents.size()); token++)
                histories.push_back(cache.recurrent().history(parents, token));
        }
        count += sequence.tokens.size();
        slots = std::max(slots, cache.length() + cache.pending() + sequence.tokens.size());
    }
    thread_stride_ = stride_for(sizes.thread_scratch + std::max(sizes.thread_scratch_per_slot * round_up(slots, kPageSlots),
                                                                sizes.thread_scratch_per_branch * branches));
    for (int part = 0; part < kScratchParts; part++)
        token_offsets_[part + 1] = token_offsets_[part] + stride_for(sizes.token_scratch[part]);
    space.residual.reserve(count * stride_for(sizes.hidden));
    space.projected.reserve(count * projected_stride_);
    space.prepared.reserve(count * sizes.prepared_bytes);
    space.token_scratch.reserve(count * token_offsets_[kScratchParts]);
    space.experts.routes.reserve(count * sizes.routes);
    space.experts.projected.reserve(count * sizes.routes * sizes.expert_projected);
    space.experts.prepared.reserve(count * sizes.routes * sizes.expert_prepared_bytes);
    space.rotations.reserve(count * sizes.rotations);
    space.thread_scratch.reserve(pool.threads() * thread_stride_);
    tokens_.reserve(count);
    live_.reserve(count);

    int logits_rows = 0;
    for (size_t index = 0; index < batch.size(); index++) add_tokens(batch[index], states[index], logits_rows);
    for (size_t index = 0; index < histories.size(); index++) tokens_[index].history = histories[index];
    for_tokens([&](const Token& token, int, float*) { compute_rotations(token); });
}

void Pass::add_tokens(const SequenceInput& sequence, StateRows states, int& logits_rows) {
    KvCache& cache = *sequence.cache;
    size_t first = tokens_.size();
    for (size_t i = 0; i < sequence.tokens.size(); i++) {
        Token& token = tokens_.emplace_back(Token{&cache, sequence.tokens[i], int(first + i)});
        live_.push_back(&token);
        token.is_context = options_.with_context && i < states.rows;
        if (i < states.rows) token.hidden_state = states.data + i * states.width;
        if (options_.reads_only) token.path = {cache.length() - 1, cache.length() - 1, cache.length(), nullptr};
        else token.path = cache.path_of(cache.append(sequence.parents[i]), token.branch);
        token.position = token.path.position + options_.reads_only;
    }
    for (size_t index = first; index < tokens_.size(); index++) tokens_[index].last = &tokens_.back();
    for (int index : sequence.logits_indices) tokens_[first + index].logits_row = logits_rows++;
}

float* Pass::rotation(const Token& token, const Rope& rope) const {
    float* place = space_.rotations.data() + token.index * sizes_.rotations;
    for (auto earlier = sizes_.ropes.begin(); *earlier != &rope; ++earlier) place += 2 * (*earlier)->frequencies.size();
    return place;
}

void Pass::compute_rotations(const Token& token) const {
    for (const Rope* rope : sizes_.ropes) {
        float* table = rotation(token, *rope);
        for (size_t i = 0, pairs = rope->frequencies.size(); i < pairs; i++) {
            auto [cos, sin] = maths::cos_and_sin(float(token.position) * rope->frequencies[i]);
            table[i] = float(cos) * rope->scale;
            table[pairs + i] = float(sin) * rope->scale;
        }
    }
}

void Pass::multiply(const Linear& linear) {
    for (size_t row = 0; row < live_.size(); row++) live_[row]->row = int(row);
    linear.multiply(pool_, space_.prepared.data(), int(live_.size()), space_.projected.data(), projected_stride_);
}

void Pass::state_stored(int layer) {
    if (!options_.with_context && layer != options_.last_layer) return;
    auto is_done = [&](Token* token) { return options_.with_context ? token->is_context : token->logits_row < 0; };
    live_.erase(std::remove_if(live_.begin(), live_.end(), is_done), live_.end());
}

void Pass::join() {
    live_.clear();
    for (Token& token : tokens_) live_.push_back(&token);
}

}  // namespace draftline
