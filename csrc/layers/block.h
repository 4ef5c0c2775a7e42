// What a layer is made of: residual blocks, each around one sublayer.
#pragma once

#include <algorithm>
#include <cmath>

#include "linear.h"
#include "runtime/maths.h"
#include "runtime/pass.h"

namespace draftline {

inline float sigmoid(float value) { return 1 / (1 + maths::expf(-value)); }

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

// `read` and `result` handle one token, inside a parallel stage that the caller runs. One such stage
// ends a block and begins the next.
class Sublayer {
public:
    virtual ~Sublayer() = default;

    virtual int inputs() const = 0;
    virtual int outputs() const = 0;
    // What it keeps in the cache, given what the layers before it do.
    virtual StateShape state_shape(const CacheLayout&) const { return {}; }
    // Asks for working space.
    virtual void reserve(PassSizes&) const = 0;

    virtual void read(const Pass& pass, const Token& token, int row, const float* input) const = 0;
    virtual void run(Pass& pass, int layer) const = 0;
    // It lies in the pass's working space, and the caller may change it.
    virtual float* result(const Pass& pass, const Token& token, int row) const = 0;
};

// An input projection, some work on its results, and an output projection.
class ProjectedSublayer : public Sublayer {
public:
    ProjectedSublayer(Linear input, Linear output) : input_(std::move(input)), output_(std::move(output)) {}

    int inputs() const final { return input_.inputs(); }
    int outputs() const final { return output_.outputs(); }
    void reserve(PassSizes& sizes) const override {
        sizes.reserve_product(input_);
        sizes.reserve_product(output_);
    }

    void read(const Pass& pass, const Token&, int row, const float* input) const final { pass.prepare(input_, input, row); }
    void run(Pass& pass, int layer) const final {
        pass.multiply(input_);
        transform(pass, layer);
        pass.multiply(output_);
    }
    float* result(const Pass& pass, const Token& token, int) const final {
        output_.add_bias(pass.kernels(), pass.projected(token), 0, outputs());
        return pass.projected(token);
    }

protected:
    // Reads pass.projected(), which has no bias yet, and prepares each live token's row for `output_`.
    virtual void transform(Pass& pass, int layer) const = 0;

    Linear input_, output_;
};

// residual = residual_scale * (residual + scale * post_norm(sublayer(norm(residual))))
struct Block {
    Norm norm;
    std::shared_ptr<Sublayer> sublayer;
    Norm post_norm;
    float scale = 1, residual_scale = 1;

    bool fits(int inputs, int outputs) const {
        return sublayer && sublayer->inputs() == inputs && sublayer->outputs() == outputs && norm.fits(inputs) &&
               post_norm.fits(outputs);
    }

    // `normed` is scratch.
    void read(const Pass& pass, const Token& token, int row, const float* input, float* normed) const {
        norm.apply(pass.kernels(), input, normed, sublayer->inputs());
        sublayer->read(pass, token, row, normed);
    }

    void add_result(const Pass& pass, const Token& token, int row, float* sum) const {
        int width = sublayer->outputs();
        float* result = sublayer->result(pass, token, row);
        post_norm.apply(pass.kernels(), result, result, width);
        if (scale != 1) pass.kernels().scale(result, scale, width);
        pass.kernels().add(sum, result, width);
        if (residual_scale != 1) pass.kernels().scale(sum, residual_scale, width);
    }
};

// The mixer carries information between tokens, and owns the layer's state in the cache. The
// feed-forward blocks run one after another, and count as one when blocks are skipped.
struct Layer {
    Block mixer;
    std::vector<Block> feed_forward;
};

}  // namespace draftline
