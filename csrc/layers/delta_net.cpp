#include "delta_net.h"

namespace draftline {

DeltaNet::DeltaNet(Linear input, Linear output, Config config)
    : ProjectedSublayer(std::move(input), std::move(output)), config_(std::move(config)) {
    int heads = config_.value_heads, dim = config_.key_dim;
    for (int size : {config_.key_heads, heads, dim, config_.value_dim})
        require(size > 0 && size <= 4096, "a delta net's sizes must be from 1 to 4096");
    require(heads % config_.key_heads == 0, "value_heads must be a multiple of key_heads");
    require(output_.inputs() == heads * config_.value_dim && input_.outputs() == channels() + output_.inputs() + 2 * heads &&
                config_.convolution.fits(channels()) && config_.norm.fits(config_.value_dim) &&
                int(config_.rates.size()) == heads && int(config_.time_bias.size()) == heads,
            "the delta net's weights do not fit the heads");
    // As RMSNorms, these give keys of length 1, and queries of length 1 / sqrt(dim).
    key_norm_ = {Vector(dim, 1 / std::sqrt(float(dim))), 1e-6f / dim};
    query_norm_ = {Vector(dim, 1.f / dim), 1e-6f / dim};
}

StateShape DeltaNet::state_shape(const CacheLayout&) const {
    return {{}, {channels() + 2 * config_.value_heads, config_.convolution.taps, config_.value_heads * head_size()}};
}

void DeltaNet::reserve(PassSizes& sizes) const {
    ProjectedSublayer::reserve(sizes);
    sizes.reserve_token_scratch(output_.inputs());
    sizes.reserve_branch_scratch(kStepsTogether * step_size(), head_size());
}

void DeltaNet::write_record(const Pass& pass, const Token& token, float* record) const {
    float* projected = pass.projected(token);
    input_.add_bias(pass.kernels(), projected, 0, input_.outputs());
    std::copy_n(projected, channels(), record);
    const float *betas = projected + channels() + output_.inputs(), *times = betas + config_.value_heads;
    for (int head = 0; head < config_.value_heads; head++) {
        float time = times[head] + config_.time_bias[head];
        float exponent = config_.rates[head] * (time > 20 ? time : float(maths::log1p(maths::expf(time))));
        record[channels() + 2 * head] = sigmoid(betas[head]);
        record[channels() + 2 * head + 1] = exponent > 40 ? 0 : maths::expf(-exponent);  // subnormals are slow
    }
}

// One head takes the whole walk, so that its state is read from memory once.
void DeltaNet::run_head(const Pass& pass, const Walk& walk, int layer, int head, float* scratch) const {
    const Kernels& kernels = pass.kernels();
    int key_dim = config_.key_dim, value_dim = config_.value_dim, keys = config_.key_heads * key_dim;
    int key_head = config_.tiled ? head % config_.key_heads : head / (config_.value_heads / config_.key_heads);
    float* branches = scratch + kStepsTogether * step_size();
    size_t offset = walk.layout->record_offsets[layer], place = walk.layout->matrix_offsets[layer] + head * head_size();
    auto state = [&](int slot) {
        if (slot >= 0) return branches + slot * head_size();
        return (slot == Step::kBefore ? walk.before : slot == Step::kCommitted ? walk.committed : walk.after_chain) + place;
    };
    const struct {
        int first, count;
    } parts[] = {{key_head * key_dim, key_dim}, {keys + key_head * key_dim, key_dim}, {2 * keys + head * value_dim, value_dim}};
    DeltaStep ready[kStepsTogether];
    for (size_t index = 0; index < walk.steps.size(); index++) {
        const Step &step = walk.steps[index], &later = walk.steps[std::min(index + 2, walk.steps.size() - 1)];
        float *query = scratch + index % kStepsTogether * step_size(), *key = query + key_dim, *value = key + key_dim,
              *next = query;
        for (auto [first, count] : parts) {
            for (int at = 0; at < count; at += kPanel) __builtin_prefetch(later.history[0] + offset + first + at);
            config_.convolution.apply(kernels, step.history, offset, first, count, next);
            next += count;
        }
        kernels.activate(Activation::silu, query, nullptr, 2 * key_dim + value_dim);
        query_norm_.apply(kernels, query, query, key_dim);
        key_norm_.apply(kernels, key, key, key_dim);
        size_t gates_at = offset + channels() + 2 * head;
        __builtin_prefetch(later.history[0] + gates_at);
        const float* gates = step.history[0] + gates_at;
        float* out = step.token < 0 ? next : pass.scratch(pass.token(walk.first_token + step.token)) + head * value_dim;
        ready[index % kStepsTogether] = {state(step.from), state(step.to), query,   key,       value,
                                         gates[1],         gates[0],       key_dim, value_dim, out};
        if ((index + 1) % kStepsTogether == 0 || index + 1 == walk.steps.size())
            kernels.delta_rule(ready, index % kStepsTogether + 1);
    }
}

void DeltaNet::transform(Pass& pass, int layer) const {
    int heads = config_.value_heads, dim = config_.value_dim;
    pass.for_tokens([&](const Token& token, int, float*) {
        write_record(pass, token, token.history[0] + token.cache->layout().record_offsets[layer]);
    });
    pass.pool().run(int(pass.walks().size()) * heads, [&](int task, int thread) {
        run_head(pass, pass.walks()[task / heads], layer, task % heads, pass.thread_scratch(thread));
    });
    pass.state_stored(layer);
    pass.for_tokens([&](const Token& token, int row, float*) {
        float *mixed = pass.scratch(token), *gates = pass.projected(token) + channels();
        for (int head = 0; head < heads; head++) config_.norm.apply(pass.kernels(), mixed + head * dim, mixed + head * dim, dim);
        pass.kernels().activate(Activation::silu, gates, mixed, heads * dim);
        pass.prepare(output_, gates, row);
    });
}

}  // namespace draftline
