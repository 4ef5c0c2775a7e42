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
    virtual int hidden_size() const { return embedding_size(); }

    // Of the hidden state that comes with a token, or 0 if none does.
    virtual int state_size() const { return 0; }
    // Whether only a sequence's first tokens have one, and are its context.
    virtual bool takes_context() const { return false; }
    // If not 0, the first block reads this many values from pass.scratch(), and not the residual stream.
    virtual int first_block_inputs() const { return 0; }
    virtual void reserve(PassSizes&) const {}

    virtual void run(Pass& pass) const {
        pass.for_tokens([&](const Token& token, int, float*) { embed(pass, token, pass.residual(token)); });
    }

protected:
    int embedding_size() const { return embedding_->inputs(); }

    void embed(const Pass& pass, const Token& token, float* out) const {
        embedding_->read(token.id, out);
        pass.kernels().scale(out, scale_, embedding_size());
    }

private:
    std::shared_ptr<Matrix> embedding_;
    float scale_;
};

// A block drafter's: residual = embedding, for the tokens that are not context.
class ContextInput : public TokenInput {
public:
    explicit ContextInput(const TokenInput& tokens) : TokenInput(tokens) {}

    int state_size() const override { return hidden_size(); }
    bool takes_context() const override { return true; }
};

// EAGLE-1's, MTP's and the assistant's: residual = projection([norm(embedding), norm(hidden state)]).
class ProjectedInput : public TokenInput {
public:
    ProjectedInput(const TokenInput& tokens, Linear projection, Norm embedding_norm, Norm hidden_norm)
        : TokenInput(tokens), projection_(std::move(projection)), embedding_norm_(std::move(embedding_norm)),
          hidden_norm_(std::move(hidden_norm)) {
        require(projection_.inputs() == 2 * embedding_size(), "the input projection must join two states into one");
        require(embedding_norm_.fits(embedding_size()) && hidden_norm_.fits(embedding_size()),
                "a norm must have the hidden size");
    }

    int hidden_size() const override { return projection_.outputs(); }
    int state_size() const override { return embedding_size(); }
    void reserve(PassSizes& sizes) const override {
        sizes.reserve_product(projection_);
        sizes.reserve_thread_scratch(projection_.inputs());
    }

    void run(Pass& pass) const override {
        int hidden = hidden_size(), half = embedding_size();
        pass.for_tokens([&](const Token& token, int row, float* joined) {
            embed(pass, token, joined);
            embedding_norm_.apply(pass.kernels(), joined, joined, half);
            hidden_norm_.apply(pass.kernels(), token.hidden_state, joined + half, half);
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
    Norm embedding_norm_, hidden_norm_;
};

// EAGLE-3's: residual = hidden state, and the first block reads [norm(embedding), norm(hidden state)].
class ConcatenatedInput : public TokenInput {
public:
    ConcatenatedInput(const TokenInput& tokens, Norm embedding_norm, Norm hidden_norm, bool norm_before_residual)
        : TokenInput(tokens), embedding_norm_(std::move(embedding_norm)), hidden_norm_(std::move(hidden_norm)),
          norm_before_residual_(norm_before_residual) {
        require(embedding_norm_.fits(hidden_size()) && hidden_norm_.fits(hidden_size()), "a norm must have the hidden size");
    }

    int state_size() const override { return hidden_size(); }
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
