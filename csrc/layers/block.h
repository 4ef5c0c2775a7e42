// What a layer is made of: residual blocks, each around one sublayer.
#pragma once

#include <algorithm>

#include "cache/kv_cache.h"
#include "linear.h"

namespace draftline {

class Pass;
struct PassSizes;

// RMSNorm. One with no weights is left out.
struct Norm {
    Vector weight;
    float epsilon = 0;

    bool fits(int width) const { return weight.empty() || int(weight.size()) == width; }

    // `out` may be `values`.
    void apply(const Kernels& kernels, const float* values, float* out, int width) const {
        if (!weight.empty()) kernels.rms_norm(values, weight.data(), epsilon, out, width);
        else if (out != values) std::copy_n(values, width, out);
    }
};

// An input projection, some work on its results, and an output projection. The model runs the two
// projections, and a subclass does the work between them.
class Sublayer {
public:
    Sublayer(Linear input, Linear output) : input_(std::move(input)), output_(std::move(output)) {}
    virtual ~Sublayer() = default;

    const Linear& input() const { return input_; }
    const Linear& output() const { return output_; }

    // What it keeps in the cache for each token.
    virtual KvShape kv_shape() const { return {0, 0}; }
    // Asks for any working space beyond that of its projections.
    virtual void reserve(PassSizes&) const {}
    // Reads pass.projected(), which has no bias yet, and prepares each live token's row for `output`.
    virtual void run(Pass& pass, int layer) const = 0;

protected:
    Linear input_, output_;
};

// residual += scale * post_norm(sublayer(norm(residual)))
struct Block {
    Norm norm;
    std::shared_ptr<Sublayer> sublayer;
    Norm post_norm;
    float scale = 1;
};

// The mixer carries information between tokens, and owns the layer's state in the cache.
struct Layer {
    Block mixer, feed_forward;
};

}  // namespace draftline
