// Gemma 4's per-layer embeddings: an input stage that makes a small vector for each layer, and the
// sublayer that adds one of them in.
#pragma once

#include "input.h"

namespace draftline {

// layer inputs = (norm(projection(embedding) / sqrt(hidden size)) + sqrt(width) * table) / sqrt(2)
class PerLayerInput : public TokenInput {
public:
    PerLayerInput(const TokenInput& tokens, std::shared_ptr<Matrix> table, Linear projection, Norm norm)
        : TokenInput(tokens), table_(std::move(table)), projection_(std::move(projection)), norm_(std::move(norm)) {
        require(table_ && table_->outputs() >= vocab_size() && projection_.inputs() == hidden_size() &&
                    projection_.outputs() == table_->inputs() && !norm_.weight.empty() &&
                    table_->inputs() % norm_.weight.size() == 0,
                "the per-layer embeddings do not fit the model");
    }

    void reserve(PassSizes& sizes) const override {
        sizes.reserve_product(projection_);
        sizes.reserve_token_scratch(table_->inputs(), kLayerInputs);
    }

    void run(Pass& pass) const override {
        const Kernels& kernels = pass.kernels();
        int width = int(norm_.weight.size()), all = table_->inputs();
        pass.for_tokens([&](const Token& token, int row, float*) {
            embed(pass, token, pass.residual(token));
            pass.prepare(projection_, pass.residual(token), row);
        });
        pass.multiply(projection_);
        pass.for_tokens([&](const Token& token, int, float*) {
            float *inputs = pass.scratch(token, kLayerInputs), *projected = pass.projected(token);
            table_->read(token.id, inputs);
            kernels.scale(inputs, std::sqrt(float(width)), all);
            kernels.scale(projected, 1 / std::sqrt(float(hidden_size())), all);
            for (int first = 0; first < all; first += width) norm_.apply(kernels, projected + first, projected + first, width);
            kernels.add(inputs, projected, all);
            kernels.scale(inputs, std::sqrt(0.5f), all);
        });
    }

private:
    std::shared_ptr<Matrix> table_;
    Linear projection_;
    Norm norm_;
};

// output(activation(gate(x)) * the `index`th layer input)
class PerLayerGate : public ProjectedSublayer {
public:
    PerLayerGate(Linear gate, Linear output, Activation activation, int index)
        : ProjectedSublayer(std::move(gate), std::move(output)), activation_(activation), index_(index) {
        require(input_.outputs() == output_.inputs() && index >= 0 && index < 4096, "the gate does not fit its projection");
    }

    void reserve(PassSizes& sizes) const override {
        ProjectedSublayer::reserve(sizes);
        sizes.reserve_token_scratch((index_ + 1) * output_.inputs(), kLayerInputs);
    }

private:
    void transform(Pass& pass, int) const override {
        int width = output_.inputs();
        pass.for_tokens([&](const Token& token, int row, float*) {
            float* gate = pass.projected(token);
            pass.kernels().activate(activation_, gate, pass.scratch(token, kLayerInputs) + index_ * width, width);
            pass.prepare(output_, gate, row);
        });
    }

    Activation activation_;
    size_t index_;
};

}  // namespace draftline
