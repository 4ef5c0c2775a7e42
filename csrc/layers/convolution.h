// The causal convolution over a token and the few before it, and LFM2's mixer that is little more.
#pragma once

#include "block.h"
#include "runtime/require.h"

namespace draftline {

// Each channel by itself. Its inputs are at the start of the layer's part of each token's record.
struct Convolution {
    Vector weights;  // [taps][channels], with the token's own tap last
    Vector bias;     // or empty
    int taps;

    bool fits(int channels) const {
        return taps > 0 && taps <= kMaxTaps && weights.size() == size_t(taps) * channels &&
               (bias.empty() || int(bias.size()) == channels);
    }

    // Channels [first, first + count). `offset` is the layer's, in a record.
    void apply(const Kernels& kernels, const History& history, size_t offset, int first, int count, float* out) const {
        std::fill_n(out, count, 0.f);
        if (!bias.empty()) kernels.add(out, &bias[first], count);
        size_t channels = weights.size() / taps;
        for (int back = 0; back < taps && history[back]; back++)
            kernels.multiply_add(out, history[back] + offset + first, &weights[(taps - 1 - back) * channels + first], count);
    }
};

// output(c * convolution(b * x)), where `input` gives b, c and x.
class ShortConvolution : public ProjectedSublayer {
public:
    ShortConvolution(Linear input, Linear output, Convolution convolution)
        : ProjectedSublayer(std::move(input), std::move(output)), convolution_(std::move(convolution)) {
        require(input_.outputs() == 3 * output_.inputs() && convolution_.fits(output_.inputs()),
                "the convolution's weights do not fit together");
    }

    StateShape state_shape(const CacheLayout&) const override { return {{}, {output_.inputs(), convolution_.taps, 0}}; }
    void reserve(PassSizes& sizes) const override {
        ProjectedSublayer::reserve(sizes);
        sizes.reserve_thread_scratch(output_.inputs());
    }

private:
    void transform(Pass& pass, int layer) const override {
        int width = output_.inputs();
        pass.for_tokens([&](const Token& token, int, float*) {
            float *projected = pass.projected(token), *record = token.history[0] + token.cache->layout().record_offsets[layer];
            input_.add_bias(pass.kernels(), projected, 0, 3 * width);
            for (int i = 0; i < width; i++) record[i] = projected[i] * projected[2 * width + i];
        });
        pass.state_stored(layer);
        pass.for_tokens([&](const Token& token, int row, float* mixed) {
            convolution_.apply(pass.kernels(), token.history, token.cache->layout().record_offsets[layer], 0, width, mixed);
            const float* gate = pass.projected(token) + width;
            for (int i = 0; i < width; i++) mixed[i] *= gate[i];
            pass.prepare(output_, mixed, row);
        });
    }

    Convolution convolution_;
};

}  // namespace draftline
