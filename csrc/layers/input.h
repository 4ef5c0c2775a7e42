// Input stages: how a token, and perhaps a target's hidden state, starts the residual stream.
#pragma once

#include "block.h"
#include "runtime/require.h"

namespace draftline {

// A language model's: residual = embedding.
class TokenInput {
public:
    TokenInput(std::shared_ptr<Matrix> embedding, float scale) : embedding_(std::move(embedding)), scale_(scale) {
        require(embedding_ != nullptr, "an input stage needs an embedding");
    }
    virtual ~TokenInput() = default;

    int vocab_size() const { return embedding_->outputs(); }
    int hidden_size() const { return embedding_->inputs(); }

    virtual bool takes_hidden_states() const { return false; }
    // If not 0, the first block reads this many values from pass.scratch(), and not the residual stream.
    virtual int first_block_inputs() const { return 0; }
    virtual void reserve(PassSizes&) const {}

    virtual void run(Pass& pass) const {
        pass.for_tokens([&](const Token& token, int, float*) { embed(pass, token, pass.residual(token)); });
    }

protected:
    void embed(const Pass& pass, const Token& token, float* out) const {
        embedding_->read(token.id, out);
        pass.kernels().scale(out, scale_, hidden_size());
    }

private:
    std::shared_ptr<Matrix> embedding_;
    float scale_;
};

// EAGLE-1's: residual = projection([embedding, hidden state]).
class ProjectedInput : public TokenInput {
public:
    ProjectedInput(const TokenInput& tokens, Linear projection) : TokenInput(tokens), projection_(std::move(projection)) {
        require(projection_.inputs() == 2 * hidden_size() && projection_.outputs() == hidden_size(),
                "the input projection must join two states into one");
    }

    bool takes_hidden_states() const override { return true; }
    void reserve(PassSizes& sizes) const override {
        sizes.reserve_product(projection_);
        sizes.reserve_thread_scratch(projection_.inputs());
    }

    void run(Pass& pass) const override {
        int hidden = hidden_size();
        pass.for_tokens([&](const Token& token, int row, float* joined) {
            embed(pass, token, joined);
            std::copy_n(token.hidden_state, hidden, joined + hidden);
            pass.prepare(projection_, joined, row);
        });
        pass.multiply(projection_);
        pass.for_tokens([&](const Token& token, int, float*) {
            projection_.add_bias(pass.kernels(), pass.projected(token), 0, hidden);
            std::copy_n(pass.projected(token), hidden, pass.residual(token));
        });
    }

private:
    Linear projection_;
};

// EAGLE-3's: residual = hidden state, and the first block reads [norm(embedding), norm(hidden state)].
class ConcatenatedInput : public TokenInput {
public:
    ConcatenatedInput(const TokenInput& tokens, Norm embedding_norm, Norm hidden_norm, bool norm_before_residual)
        : TokenInput(tokens), embedding_norm_(std::move(embedding_norm)), hidden_norm_(std::move(hidden_norm)),
          norm_before_residual_(norm_before_residual) {
        require(embedding_norm_.fits(hidden_size()) && hidden_norm_.fits(hidden_size()),
                "a norm must have the hidden size");
    }

    bool takes_hidden_states() const override { return true; }
    int first_block_inputs() const override { return 2 * hidden_size(); }
    void reserve(PassSizes& sizes) const override { sizes.reserve_token_scratch(first_block_inputs()); }

    void run(Pass& pass) const override {
        int hidden = hidden_size();
        pass.for_tokens([&](const Token& token, int, float*) {
            float *embedding = pass.scratch(token), *normed = embedding + hidden;
            embed(pass, token, embedding);
            embedding_norm_.apply(pass.kernels(), embedding, embedding, hidden);
            hidden_norm_.apply(pass.kernels(), token.hidden_state, normed, hidden);
            std::copy_n(norm_before_residual_ ? normed : token.hidden_state, hidden, pass.residual(token));
        });
    }

private:
    Norm embedding_norm_, hidden_norm_;
    bool norm_before_residual_;
};

}  // namespace draftline
