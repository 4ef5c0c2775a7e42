#include "model.h"

#include <algorithm>

#include "require.h"

namespace draftline {

Model::Model(ModelSpec spec, const Kernels& kernels, std::shared_ptr<Pool> pool)
    : spec_(std::move(spec)), output_({spec_.output}, {}), kernels_(kernels), pool_(std::move(pool)) {
    require(pool_ && spec_.input && !spec_.layers.empty(), "the model is incomplete");
    require(output_.inputs() == hidden_size() && spec_.final_norm.fits(hidden_size()),
            "the output must have the hidden size");
    sizes_.hidden = hidden_size();
    sizes_.prepared_bytes = output_.prepared_bytes();
    sizes_.reserve_thread_scratch(hidden_size());
    spec_.input->reserve(sizes_);
    int given = spec_.input->first_block_inputs();
    require(!given || spec_.layers[0].mixer.norm.weight.empty(), "this input stage replaces the first block's norm");
    for (const Layer& layer : spec_.layers) {
        add_block(layer.mixer, given && &layer == &spec_.layers[0] ? given : hidden_size());
        for (const Block& block : layer.feed_forward) {
            add_block(block, hidden_size());
            require(!block.sublayer->state_shape(*cache_layout_).is_mixer(), "only a mixer may use the cache");
        }
        StateShape shape = layer.mixer.sublayer->state_shape(*cache_layout_);
        if (shape.is_stored()) last_stored_layer_ = int(cache_layout_->layers.size());
        cache_layout_->add(shape);
    }
}

void Model::add_block(const Block& block, int inputs) {
    require(block.fits(inputs, hidden_size()), "a block and its norms must fit the hidden size");
    block.sublayer->reserve(sizes_);
}

void Model::check(const SequenceInput& sequence) const {
    require(sequence.cache->layout().layers == cache_layout_->layers, "the cache belongs to another model");
    require(sequence.tokens.size() == sequence.parents.size(), "each token needs one parent");
    for (size_t i = 0; i < sequence.tokens.size(); i++) {
        require(sequence.tokens[i] >= 0 && sequence.tokens[i] < spec_.input->vocab_size(),
                "a token is outside the vocabulary");
        require(sequence.parents[i] >= -1 && sequence.parents[i] < sequence.cache->pending() + int64_t(i),
                "a parent must come before its child");
    }
    require((sequence.hidden_states != nullptr) == spec_.input->takes_hidden_states(),
            "hidden states are for heads, and each head needs them");
    int previous = -1;
    for (int index : sequence.logits_indices) {
        require(index > previous && size_t(index) < sequence.tokens.size(), "logits indices must exist and rise");
        previous = index;
    }
}

Outputs Model::forward(const std::vector<SequenceInput>& batch, const std::vector<int>& hidden_layers,
                       const std::vector<int>& skipped_blocks) {
    int layers = int(spec_.layers.size());
    for (int layer : hidden_layers) require(layer >= 0 && layer <= layers + 1, "there is no such hidden layer");
    require(hidden_layers.empty() || skipped_blocks.empty(), "a pass that skips blocks has no hidden layers");
    std::vector<bool> skipped(2 * layers);
    for (int block : skipped_blocks) {
        require(block >= 0 && block < 2 * layers, "there is no such block");
        skipped[block] = true;
    }
    std::vector<KvCache::Claim> claims;
    Outputs out{0, 0, output_.padded_outputs(), nullptr, nullptr};
    for (const SequenceInput& sequence : batch) {
        require(sequence.cache != nullptr, "a sequence needs a cache");
        claims.emplace_back(*sequence.cache);
        check(sequence);
        out.tokens += sequence.tokens.size();
        out.logits_rows += sequence.logits_indices.size();
    }
    require(out.tokens <= 1 << 14, "a pass takes at most 16384 tokens");
    out.logits.reset(new float[out.logits_rows * out.logits_stride]);
    out.hidden.reset(new float[hidden_layers.size() * out.tokens * hidden_size()]());

    // A prefill token is done once the cache has all of its state, unless a later hidden state is wanted.
    int last_layer = last_stored_layer_;
    for (int layer : hidden_layers)
        if (layer <= layers) last_layer = std::max(last_layer, layer);
    auto lock = pool_->acquire();
    Pass pass(kernels_, *pool_, sizes_, space_, batch, last_layer < layers ? last_layer : -1, skipped_blocks.empty());
    run(pass, skipped, hidden_layers, out);
    if (cache_layout_->is_recurrent() && skipped_blocks.empty())
        for (const SequenceInput& sequence : batch) sequence.cache->recurrent().finish();
    return out;
}

void Model::run(Pass& pass, const std::vector<bool>& skipped, const std::vector<int>& hidden_layers,
                Outputs& out) const {
    int hidden = hidden_size(), layers = int(spec_.layers.size());
    auto report = [&](const Token& token, int layer, const float* state) {
        for (size_t asked = 0; asked < hidden_layers.size(); asked++)
            if (hidden_layers[asked] == layer)
                std::copy_n(state, hidden, &out.hidden[(asked * out.tokens + token.index) * hidden]);
    };

    // The stage that begins a block adds the result of the one before, which saves that a stage of its own.
    const Block* previous = nullptr;
    float skipped_scale = 1;
    auto add_residual = [&](const Token& token, int row) {
        if (previous) previous->add_result(pass, token, row, pass.residual(token));
        if (skipped_scale != 1) kernels_.scale(pass.residual(token), skipped_scale, hidden);
        return pass.residual(token);
    };
    auto run_block = [&](const Block& block, int index) {
        if (skipped[index]) return void(skipped_scale *= block.residual_scale);
        bool input_given = index == 0 && spec_.input->first_block_inputs();
        pass.for_tokens([&](const Token& token, int row, float* normed) {
            const float* residual = add_residual(token, row);
            if (index % 2 == 0) report(token, index / 2, residual);
            if (input_given) block.sublayer->read(pass, token, row, pass.scratch(token));
            else block.read(pass, token, row, residual, normed);
        });
        block.sublayer->run(pass, index / 2);
        previous = &block;
        skipped_scale = 1;
    };

    spec_.input->run(pass);
    for (int layer = 0; layer < layers; layer++) {
        run_block(spec_.layers[layer].mixer, 2 * layer);
        for (const Block& block : spec_.layers[layer].feed_forward) run_block(block, 2 * layer + 1);
    }
    pass.for_tokens([&](const Token& token, int row, float* normed) {
        const float* residual = add_residual(token, row);
        spec_.final_norm.apply(kernels_, residual, normed, hidden);
        pass.prepare(output_, normed, row);
        report(token, layers, normed);
        if (token.needs_logits) report(token, layers + 1, residual);
    });
    pass.multiply_for_logits(output_, out.logits.get());
    if (spec_.logit_scale == 1 && !spec_.logit_cap) return;
    pass.for_tokens([&](const Token&, int row, float*) {
        float* logits = &out.logits[row * out.logits_stride];
        kernels_.scale(logits, spec_.logit_scale, vocab_size());
        if (spec_.logit_cap) kernels_.soft_cap(logits, spec_.logit_cap, vocab_size());
    });
}

}  // namespace draftline
