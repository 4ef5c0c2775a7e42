#include "pass.h"

#include <algorithm>
#include <cmath>

#include "layers/attention.h"

namespace draftline {

void PassSizes::reserve_product(const Linear& linear) {
    projected = std::max(projected, linear.padded_outputs());
    prepared_bytes = std::max(prepared_bytes, linear.prepared_bytes());
}

void PassSizes::reserve_token_scratch(size_t floats) { token_scratch = std::max(token_scratch, floats); }

void PassSizes::reserve_thread_scratch(size_t floats, size_t per_slot) {
    thread_scratch = std::max(thread_scratch, floats);
    thread_scratch_per_slot = std::max(thread_scratch_per_slot, per_slot);
}

void PassSizes::reserve_rotation(const Rope& rope) {
    if (std::count(ropes.begin(), ropes.end(), &rope)) return;
    ropes.push_back(&rope);
    rotations += 2 * rope.frequencies.size();
}

Pass::Pass(const Kernels& kernels, Pool& pool, const PassSizes& sizes, Workspace& space,
           const std::vector<SequenceInput>& batch, int last_layer)
    : kernels_(kernels), pool_(pool), sizes_(sizes), space_(space), last_layer_(last_layer),
      projected_stride_(stride_for(sizes.projected)), token_stride_(stride_for(sizes.token_scratch)) {
    size_t count = 0, slots = 0;
    for (const SequenceInput& sequence : batch) {
        sequence.cache->reserve(sequence.tokens.size());
        count += sequence.tokens.size();
        slots = std::max(slots, sequence.cache->length() + sequence.cache->pending() + sequence.tokens.size());
    }
    thread_stride_ = stride_for(sizes.thread_scratch + sizes.thread_scratch_per_slot * round_up(slots, kPageSlots));
    space.residual.reserve(count * stride_for(sizes.hidden));
    space.projected.reserve(count * projected_stride_);
    space.prepared.reserve(count * sizes.prepared_bytes);
    space.token_scratch.reserve(count * token_stride_);
    space.rotations.reserve(count * sizes.rotations);
    space.thread_scratch.reserve(pool.threads() * thread_stride_);
    tokens_.reserve(count);
    live_.reserve(count);

    for (const SequenceInput& sequence : batch) {
        size_t first = tokens_.size();
        for (size_t i = 0; i < sequence.tokens.size(); i++) {
            Token& token = tokens_.emplace_back(Token{sequence.cache.get(), sequence.tokens[i], int(first + i)});
            if (sequence.hidden_states) token.hidden_state = sequence.hidden_states + i * sizes.hidden;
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
