// How a head makes its own hidden states out of several of its target's, joined end to end.
#pragma once

#include "block.h"
#include "runtime/require.h"

namespace draftline {

// post_norm(projection(joint_norm(each part through its layer norm)))
class Fusion {
public:
    Fusion(std::vector<Norm> layer_norms, Norm joint_norm, Linear projection, Norm post_norm)
        : layer_norms_(std::move(layer_norms)), joint_norm_(std::move(joint_norm)), post_norm_(std::move(post_norm)),
          projection_(std::move(projection)) {
        require(joint_norm_.fits(inputs()) && post_norm_.fits(outputs()), "a norm does not fit the fusion");
        for (const Norm& norm : layer_norms_)
            require(norm.weight.size() * layer_norms_.size() == size_t(inputs()), "a norm does not fit the fusion");
    }

    int inputs() const { return projection_.inputs(); }
    int outputs() const { return projection_.outputs(); }
    size_t stride() const { return projection_.padded_outputs(); }

    // From [rows][inputs], which it changes, to [rows][stride]. The caller holds the pool's lock.
    Vector run(const Kernels& kernels, Pool& pool, Scratch<uint8_t>& prepared, Vector& features) const {
        int rows = int(features.size() / inputs());
        for (int row = 0; row < rows; row++) {
            float *joined = &features[size_t(row) * inputs()], *part = joined;
            for (const Norm& norm : layer_norms_) {
                norm.apply(kernels, part, part, int(norm.weight.size()));
                part += norm.weight.size();
            }
            joint_norm_.apply(kernels, joined, joined, inputs());
        }
        Vector states(rows * stride());
        projection_.apply(kernels, pool, prepared, features.data(), rows, states.data());
        for (int row = 0; row < rows; row++)
            post_norm_.apply(kernels, &states[row * stride()], &states[row * stride()], outputs());
        return states;
    }

private:
    std::vector<Norm> layer_norms_;
    Norm joint_norm_, post_norm_;
    Linear projection_;
};

}  // namespace draftline
