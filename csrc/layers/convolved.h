// DFlash 2's short convolutions along a block of masks, one before a sublayer and one after it.
#pragma once

#include "block.h"
#include "runtime/require.h"

namespace draftline {

// A tap's weight for a channel is `base` plus what `projection` of the token's own input gives for the
// channel's group. Context tokens go straight to the sublayer. The others must be a chain.
class Convolved : public Sublayer {
public:
    // `base` is [2][taps][channels], and `projection` gives [2][taps][groups].
    Convolved(std::shared_ptr<Sublayer> inner, Linear projection, Vector base, int taps)
        : inner_(std::move(inner)), projection_(std::move(projection)), base_(std::move(base)), taps_(taps) {
        require(inner_ && inner_->inputs() == inputs() && inner_->outputs() == inputs() &&
                    !dynamic_cast<const Convolved*>(inner_.get()),
                "a convolved sublayer must keep the size of its input, and not be convolved itself");
        require(taps > 0 && base_.size() == 2 * size_t(taps) * inputs() && projection_.outputs() % (2 * taps) == 0 &&
                    inputs() % groups() == 0,
                "the convolution's weights do not fit together");
    }

    int inputs() const override { return projection_.inputs(); }
    int outputs() const override { return inputs(); }
    StateShape state_shape(const CacheLayout& earlier) const override { return inner_->state_shape(earlier); }
    void reserve(PassSizes& sizes) const override {
        sizes.reserve_product(projection_);
        sizes.reserve_token_scratch(2 * inputs() + projection_.outputs(), kConvolvedScratch);
        sizes.reserve_thread_scratch(inputs());
        inner_->reserve(sizes);
    }

    void read(const Pass& pass, const Token& token, int row, const float* input) const override {
        std::copy_n(input, inputs(), values(pass, token, kBefore));
        pass.prepare(projection_, input, row);
    }
    void run(Pass& pass, int layer) const override {
        pass.multiply(projection_);
        pass.for_tokens([&](const Token& token, int row, float* mixed) {
            std::copy_n(pass.projected(token), projection_.outputs(), group_weights(pass, token));
            inner_->read(pass, token, row,
                         token.is_context ? values(pass, token, kBefore) : convolve(pass, token, kBefore, mixed));
        });
        inner_->run(pass, layer);
        pass.for_tokens([&](const Token& token, int row, float*) {
            std::copy_n(inner_->result(pass, token, row), inputs(), values(pass, token, kAfter));
        });
    }
    float* result(const Pass& pass, const Token& token, int) const override {
        return convolve(pass, token, kAfter, values(pass, token, kBefore));
    }

private:
    enum Side { kBefore, kAfter };

    int groups() const { return projection_.outputs() / (2 * taps_); }
    float* values(const Pass& pass, const Token& token, Side side) const {
        return pass.scratch(token, kConvolvedScratch) + side * inputs();
    }
    float* group_weights(const Pass& pass, const Token& token) const { return values(pass, token, kAfter) + inputs(); }

    float* convolve(const Pass& pass, const Token& token, Side side, float* out) const {
        int size = inputs() / groups();
        std::fill_n(out, inputs(), 0.f);
        for (int tap = 0; tap < taps_ && tap <= token.index; tap++) {
            const Token& earlier = pass.token(token.index - tap);
            if (earlier.is_context || earlier.last != token.last) break;
            const float *in = values(pass, earlier, side), *base = &base_[size_t(side * taps_ + tap) * inputs()];
            const float* added = group_weights(pass, token) + (side * taps_ + tap) * groups();
            for (int group = 0; group < groups(); group++)
                for (int k = group * size; k < (group + 1) * size; k++) out[k] += (base[k] + added[group]) * in[k];
        }
        return out;
    }

    std::shared_ptr<Sublayer> inner_;
    Linear projection_;
    Vector base_;
    int taps_;
};

}  // namespace draftline
