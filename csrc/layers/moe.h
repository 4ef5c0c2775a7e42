// A mixture of experts. A pass's tokens are grouped by expert, and all groups run in one job. A
// token's experts are added in order of rank, so its result does not depend on the other tokens.
#pragma once

#include "block.h"

namespace draftline {

class Moe : public Sublayer {
public:
    struct Routing {
        int top_k;
        bool sigmoid;           // scores are the logits' sigmoids, and not their softmax
        bool normalises;        // the chosen experts' scores are made to sum to 1
        Vector selection_bias;  // added to sigmoid scores, for the choice alone; or empty
        Vector scales;          // on each expert's weight
        Norm norm;              // on the router's input
    };

    struct Experts {
        Linear gate_up, down;
        Activation activation;
        float alpha, limit;  // of clamped_swiglu, which replaces the activation if `limit` is not 0
        Norm norm;           // on their input
    };

    Moe(Linear router, Routing routing, Experts experts);

    int inputs() const override { return router_.inputs(); }
    int outputs() const override { return experts_.down.outputs(); }
    void reserve(PassSizes& sizes) const override;

    void read(const Pass& pass, const Token& token, int row, const float* input) const override;
    void run(Pass& pass, int layer) const override;
    float* result(const Pass& pass, const Token& token, int row) const override;

private:
    Route* routes_of(const Pass& pass, int row) const { return pass.experts().routes.data() + row * routing_.top_k; }
    void route(float* logits, float* keys, Route* routes) const;
    std::vector<RowGroup> group_by_expert(Route* routes, int count) const;

    Linear router_;
    Routing routing_;
    Experts experts_;
    size_t stride_;  // of the experts' results
};

}  // namespace draftline
