// Blocks that read the same input and whose results are added, such as experts and a shared expert.
#pragma once

#include "block.h"
#include "runtime/require.h"

namespace draftline {

class Sum : public Sublayer {
public:
    explicit Sum(std::vector<Block> terms) : terms_(std::move(terms)) {
        require(!terms_.empty() && terms_[0].sublayer, "a sum needs a block");
        for (const Block& term : terms_)
            require(term.fits(inputs(), outputs()) && !dynamic_cast<const Sum*>(term.sublayer.get()),
                    "the blocks of a sum must have the same sizes, and not be sums");
    }

    int inputs() const override { return terms_[0].sublayer->inputs(); }
    int outputs() const override { return terms_[0].sublayer->outputs(); }
    StateShape state_shape(const CacheLayout& earlier) const override {
        for (const Block& term : terms_) require(!term.sublayer->state_shape(earlier).is_mixer(), "a sum cannot hold a mixer");
        return {};
    }
    void reserve(PassSizes& sizes) const override {
        sizes.reserve_token_scratch(inputs() + outputs(), kSumScratch);
        sizes.reserve_thread_scratch(inputs());
        for (const Block& term : terms_) term.sublayer->reserve(sizes);
    }

    void read(const Pass& pass, const Token& token, int, const float* input) const override {
        std::copy_n(input, inputs(), pass.scratch(token, kSumScratch));
        std::fill_n(total(pass, token), outputs(), 0.f);
    }
    void run(Pass& pass, int layer) const override {
        for (const Block& term : terms_) {
            pass.for_tokens([&](const Token& token, int row, float* normed) {
                if (&term != &terms_[0]) (&term - 1)->add_result(pass, token, row, total(pass, token));
                term.read(pass, token, row, pass.scratch(token, kSumScratch), normed);
            });
            term.sublayer->run(pass, layer);
        }
    }
    float* result(const Pass& pass, const Token& token, int row) const override {
        terms_.back().add_result(pass, token, row, total(pass, token));
        return total(pass, token);
    }

private:
    float* total(const Pass& pass, const Token& token) const { return pass.scratch(token, kSumScratch) + inputs(); }

    std::vector<Block> terms_;
};

}  // namespace draftline
