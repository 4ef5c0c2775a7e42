#include "model.h"

#include <algorithm>

#include "require.h"

namespace draftline {

Model::Model(ModelSpec spec, const Kernels& kernels, std::shared_ptr<Pool> pool)
    : spec_(std::move(spec)), kernels_(kernels), pool_(std::move(pool)) {
    require(pool_ && spec_.input && !spec_.layers.empty(), "the model is incomplete");
    require(spec_.output.inputs() == hidden_size() && spec_.final_norm.fits(hidden_size()),
            "the output must have the hidden size");
    const HeadSpec& head = spec_.head;
    require(!head.fusion || head.fusion->outputs() == state_size(), "the fusion must give the input stage's states");
    require(!head.state_projection || head.state_projection->inputs() == hidden_size(), "the states' projection does not fit");
    require(state_size() == 0 || given_state_size() == state_size() || (head.state_projection && spec_.input->takes_context()),
            "a head must give the states that it takes");
    if (head.target_cache) *cache_layout_ = *head.target_cache;
    sizes_.hidden = hidden_size();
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
        if (state_size()) shape.window = 0;  // a head's cache is small, and is worth more if it can go back
        require(!head.target_cache || !shape.is_stored(), "a head must not write to its target's cache");
        require(!spec_.input->takes_context() || shape.kv.heads, "each layer must store the context's keys and values");
        if (shape.is_stored()) last_stored_layer_ = int(cache_layout_->layers.size());
        if (!head.target_cache) cache_layout_->add(shape);
    }
}

void Model::add_block(const Block& block, int inputs) {
    require(block.fits(inputs, hidden_size()), "a block and its norms must fit the hidden size");
    block.sublayer->reserve(sizes_);
}

void Model::check(const SequenceInput& sequence) const {
    const KvCache& cache = *sequence.cache;
    size_t count = sequence.tokens.size();
    require(cache.layout().layers == cache_layout_->layers, "the cache belongs to another model");
    require(!spec_.head.target_cache || cache.length() > 0, "the target's cache is empty");
    require(sequence.parents.size() == count, "each token needs one parent");
    for (size_t i = 0; i < count; i++) {
        require(sequence.tokens[i] >= 0 && sequence.tokens[i] < spec_.input->vocab_size(), "a token is outside the vocabulary");
        require(sequence.parents[i] >= -1 && sequence.parents[i] < cache.pending() + int64_t(i),
                "a parent must come before its child");
    }

    const StateRows& given = sequence.states;
    require(given.rows == 0 || state_size(), "hidden states are for heads");
    size_t rows = spec_.input->takes_context() ? std::min(given.rows, count) : state_size() ? count : 0;
    size_t width = sequence.from_target ? feature_size() : state_size();
    require(given.rows == rows && (rows == 0 || given.width == width),
            "each token that takes a state needs one state of the right size");
    int previous = spec_.input->takes_context() ? int(rows) - 1 : -1;
    for (int index : sequence.logits_indices) {
        require(index > previous && size_t(index) < count, "logits indices must exist and rise");
        previous = index;
    }
    spec_.output.check(sequence.bands);
}

Outputs Model::forward(const std::vector<SequenceInput>& batch, const std::vector<int>& hidden_layers,
                       const std::vector<int>& skipped_blocks) {
    int layers = int(spec_.layers.size());
    Plan plan{std::vector<bool>(2 * layers), hidden_layers};
    for (int block : skipped_blocks) {
        require(block >= 0 && block < 2 * layers, "there is no such block");
        plan.skipped[block] = true;
    }
    int first_skipped = int(std::find(plan.skipped.begin(), plan.skipped.end(), true) - plan.skipped.begin());
    for (int layer : hidden_layers)
        require(layer >= 0 && layer <= first_skipped / 2, "there is no such hidden layer in this pass");

    std::vector<KvCache::Claim> claims;
    std::vector<const OutputStage::Bands*> scored;
    Outputs out{0, 0, spec_.output.stride(), round_up(state_size(), kBand), nullptr, nullptr, nullptr, nullptr};
    for (const SequenceInput& sequence : batch) {
        require(sequence.cache != nullptr, "a sequence needs a cache");
        claims.emplace_back(*sequence.cache);
        check(sequence);
        out.tokens += sequence.tokens.size();
        scored.insert(scored.end(), sequence.logits_indices.size(), &sequence.bands);
    }
    require(out.tokens <= 1 << 14, "a pass takes at most 16384 tokens");
    const HeadSpec& head = spec_.head;
    out.logits_rows = scored.size();
    if (head.state_projection) out.states_stride = head.state_projection->padded_outputs();
    out.logits.reset(new float[out.logits_rows * out.logits_stride]);
    out.peaks.reset(new float[out.logits_rows * out.logits_stride / kBand]);
    out.hidden.reset(new float[hidden_layers.size() * out.tokens * hidden_size()]());
    out.states.reset(new float[out.logits_rows * out.states_stride]);
    Vector final_states(out.logits_rows * hidden_size());

    auto lock = pool_->acquire();
    Vector features, fused;
    auto is_fused = [&](const SequenceInput& sequence) { return head.fusion && sequence.from_target; };
    for (const SequenceInput& sequence : batch)
        if (is_fused(sequence))
            features.insert(features.end(), sequence.states.data, sequence.states.data + sequence.states.rows * feature_size());
    if (!features.empty()) fused = head.fusion->run(kernels_, *pool_, space_.prepared, features);
    std::vector<StateRows> states;
    const float* next_fused = fused.data();
    for (const SequenceInput& sequence : batch) {
        states.push_back(sequence.states);
        if (!is_fused(sequence)) continue;
        states.back() = {next_fused, sequence.states.rows, head.fusion->stride()};
        next_fused += sequence.states.rows * head.fusion->stride();
    }

    // A prefill token is done once the cache has all of its state, unless a later hidden state is wanted.
    int last_layer = last_stored_layer_;
    for (int layer : hidden_layers) last_layer = std::max(last_layer, layer);
    Pass pass(kernels_, *pool_, sizes_, space_, batch, states,
              {last_layer < layers ? last_layer : -1, skipped_blocks.empty(), head.target_cache != nullptr,
               spec_.input->takes_context()});
    run(pass, plan, out, final_states.data());
    if (cache_layout_->is_recurrent() && skipped_blocks.empty() && !head.target_cache)
        for (const SequenceInput& sequence : batch) sequence.cache->recurrent().finish();

    spec_.output.run(kernels_, *pool_, output_space_, final_states.data(), scored, out.logits.get(), out.peaks.get());
    if (head.state_projection)
        head.state_projection->apply(kernels_, *pool_, space_.prepared, final_states.data(), int(out.logits_rows),
                                     out.states.get());
    return out;
}

void Model::run(Pass& pass, const Plan& plan, Outputs& out, float* final_states) const {
    int hidden = hidden_size(), layers = int(spec_.layers.size());
    const std::vector<int>& hidden_layers = plan.hidden_layers;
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
    // Where no such stage follows, or the live tokens are about to change.
    auto finish_layers_before = [&](int layer) {
        pass.for_tokens([&](const Token& token, int row, float*) { report(token, layer, add_residual(token, row)); });
        previous = nullptr;
        skipped_scale = 1;
    };
    auto run_block = [&](const Block& block, int index) {
        if (plan.skipped[index]) return void(skipped_scale *= block.residual_scale);
        bool input_given = index == 0 && spec_.input->first_block_inputs();
        pass.for_tokens([&](const Token& token, int row, float* normed) {
            if (token.is_context) return block.sublayer->read(pass, token, row, token.hidden_state);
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
        if (layer > 0 && spec_.input->takes_context()) {
            finish_layers_before(layer);
            pass.join();
        } else if (plan.skipped[2 * layer] && std::count(hidden_layers.begin(), hidden_layers.end(), layer)) {
            finish_layers_before(layer);
        }
        run_block(spec_.layers[layer].mixer, 2 * layer);
        for (const Block& block : spec_.layers[layer].feed_forward) run_block(block, 2 * layer + 1);
    }
    pass.for_tokens([&](const Token& token, int row, float* normed) {
        const float* residual = add_residual(token, row);
        spec_.final_norm.apply(kernels_, residual, normed, hidden);
        report(token, layers, normed);
        if (token.logits_row < 0) return;
        std::copy_n(normed, hidden, final_states + size_t(token.logits_row) * hidden);
        if (state_size() && !spec_.head.state_projection)
            std::copy_n(spec_.head.normed_state ? normed : residual, hidden, &out.states[token.logits_row * out.states_stride]);
    });
}

}  // namespace draftline
