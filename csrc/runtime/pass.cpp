#include "pass.h"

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

Pass::Pass(const Kernels& kernels, Pool& pool, const PassSizes& sizes, Workspace& space,
           const std::vector<SequenceInput>& batch, int last_layer, bool whole)
    : kernels_(kernels), pool_(pool), sizes_(sizes), space_(space), last_layer_(last_layer),
      projected_stride_(stride_for(sizes.projected)) {
    size_t count = 0, slots = 0, branches = 0;
    std::vector<History> histories;
    for (const SequenceInput& sequence : batch) {
        KvCache& cache = *sequence.cache;
        cache.reserve(sequence.tokens.size());
        if (cache.layout().is_recurrent()) {
            std::vector<int> parents = cache.parents_with(sequence.parents);
            Walk& walk = walks_.emplace_back(cache.recurrent().plan(parents, cache.pending(), whole));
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

    for (const SequenceInput& sequence : batch) {
        size_t first = tokens_.size();
        for (size_t i = 0; i < sequence.tokens.size(); i++) {
            Token& token = tokens_.emplace_back(Token{sequence.cache.get(), sequence.tokens[i], int(first + i)});
            if (sequence.hidden_states) token.hidden_state = sequence.hidden_states + i * sizes.hidden;
            if (!histories.empty()) token.history = histories[first + i];
            token.path = sequence.cache->append(sequence.parents[i], token.branch);
            live_.push_back(&token);
        }
        for (int index : sequence.logits_indices) tokens_[first + index].needs_logits = true;
    }
    for_tokens([&](const Token& token, int, float*) { compute_rotations(token); });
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
            float angle = float(token.path.position) * rope->frequencies[i];
            table[i] = std::cos(angle) * rope->scale;
            table[pairs + i] = std::sin(angle) * rope->scale;
        }
    }
}

void Pass::multiply(const Linear& linear) {
    for (size_t row = 0; row < live_.size(); row++) live_[row]->row = int(row);
    linear.multiply(pool_, space_.prepared.data(), int(live_.size()), space_.projected.data(), projected_stride_);
}

void Pass::multiply_for_logits(const Linear& linear, float* logits) {
    uint8_t* prepared = space_.prepared.data();
    size_t stride = linear.prepared_bytes();
    for (size_t row = 0, kept = 0; row < live_.size(); row++) {
        if (!live_[row]->needs_logits) continue;
        if (kept != row) std::copy_n(prepared + row * stride, stride, prepared + kept * stride);
        kept++;
    }
    drop_tokens_without_logits();
    linear.multiply(pool_, prepared, int(live_.size()), logits, linear.padded_outputs());
}

void Pass::drop_tokens_without_logits() {
    live_.erase(std::remove_if(live_.begin(), live_.end(), [](Token* token) { return !token->needs_logits; }),
                live_.end());
}

}  // namespace draftline
