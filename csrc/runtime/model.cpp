#include "model.h"

#include <algorithm>

#include "require.h"

namespace draftline {

namespace {

// Adds the result of `block`, if there is one, to the token's residual stream, and returns that.
// The stage after a block does this, which saves the block a stage of its own.
float* add_residual(const Pass& pass, const Block* block, const Token& token, int row) {
    if (block) {
        const Linear& output = block->sublayer->output();
        float* result = pass.projected(row);
        output.add_bias(pass.kernels(), result, 0, output.outputs());
        block->post_norm.apply(pass.kernels(), result, result, output.outputs());
        if (block->scale != 1) pass.kernels().scale(result, block->scale, output.outputs());
        pass.kernels().add(pass.residual(token), result, output.outputs());
    }
    return pass.residual(token);
}

}  // namespace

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
        add_block(layer.feed_forward, hidden_size());
        require(!layer.feed_forward.sublayer->kv_shape().heads, "only a mixer may use the cache");
        kv_layout_->add(layer.mixer.sublayer->kv_shape());
    }
}

void Model::add_block(const Block& block, int inputs) {
    require(block.sublayer != nullptr, "a block needs a sublayer");
    require(block.norm.fits(hidden_size()) && block.post_norm.fits(hidden_size()), "a norm must have the hidden size");
    const Sublayer& sublayer = *block.sublayer;
    require(sublayer.input().inputs() == inputs && sublayer.output().outputs() == hidden_size(),
            "a block must fit the hidden size");
    sizes_.reserve_product(sublayer.input());
    sizes_.reserve_product(sublayer.output());
    sublayer.reserve(sizes_);
}

void Model::check(const SequenceInput& sequence) const {
    require(sequence.cache->layout().layers == kv_layout_->layers, "the cache belongs to another model");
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

    // A prefill token is done once the last layer has its keys and values, unless its final state is wanted.
    bool final_states = std::count(hidden_layers.begin(), hidden_layers.end(), layers) > 0;
    auto lock = pool_->acquire();
    Pass pass(kernels_, *pool_, sizes_, space_, batch, final_states ? -1 : layers - 1);
    run(pass, skipped, hidden_layers, out);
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

    spec_.input->run(pass);
    const Block* previous = nullptr;
    for (int index = 0; index < 2 * layers; index++) {
        if (skipped[index]) continue;
        int layer = index / 2;
        const Block& block = index % 2 ? spec_.layers[layer].feed_forward : spec_.layers[layer].mixer;
        const Sublayer& sublayer = *block.sublayer;
        bool input_given = index == 0 && spec_.input->first_block_inputs();
        pass.for_tokens([&](const Token& token, int row, float* normed) {
            const float* residual = add_residual(pass, previous, token, row);
            if (index % 2 == 0) report(token, layer, residual);
            block.norm.apply(kernels_, residual, normed, hidden);
            pass.prepare(sublayer.input(), input_given ? pass.scratch(token) : normed, row);
        });
        pass.multiply(sublayer.input());
        sublayer.run(pass, layer);
        pass.multiply(sublayer.output());
        previous = &block;
    }
    pass.for_tokens([&](const Token& token, int row, float* normed) {
        const float* residual = add_residual(pass, previous, token, row);
        spec_.final_norm.apply(kernels_, residual, normed, hidden);
        pass.prepare(output_, normed, row);
        report(token, layers, normed);
        if (token.needs_logits) report(token, layers + 1, residual);
    });
    pass.multiply_for_logits(output_, out.logits.get());
    if (spec_.logit_scale == 1) return;
    pass.for_tokens([&](const Token&, int row, float*) {
        kernels_.scale(&out.logits[row * out.logits_stride], spec_.logit_scale, vocab_size());
    });
}

}  // namespace draftline
