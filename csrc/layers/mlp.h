// The gated MLP: down(activation(gate(x)) * up(x)).
#pragma once

#include "block.h"
#include "runtime/require.h"

namespace draftline {

class Mlp : public ProjectedSublayer {
public:
    // If `gate_up` has one more output, the result is scaled by its sigmoid.
    Mlp(Linear gate_up, Linear down, Activation activation)
        : ProjectedSublayer(std::move(gate_up), std::move(down)), activation_(activation) {
        require(input_.outputs() / 2 == output_.inputs(), "the MLP weights do not fit together");
    }

private:
    void transform(Pass& pass, int) const override {
        int inner = output_.inputs();
        pass.for_tokens([&](const Token& token, int row, float*) {
            float* gate = pass.projected(token);
            input_.add_bias(pass.kernels(), gate, 0, input_.outputs());
            pass.kernels().activate(activation_, gate, gate + inner, inner);
            if (input_.outputs() % 2) pass.kernels().scale(gate, sigmoid(gate[2 * inner]), inner);
            pass.prepare(output_, gate, row);
        });
    }

    Activation activation_;
};

}  // namespace draftline
