// The gated MLP: down(activation(gate(x)) * up(x)).
#pragma once

#include "block.h"
#include "runtime/pass.h"
#include "runtime/require.h"

namespace draftline {

class Mlp : public Sublayer {
public:
    Mlp(Linear gate_up, Linear down, Activation activation)
        : Sublayer(std::move(gate_up), std::move(down)), activation_(activation) {
        require(input_.outputs() == 2 * output_.inputs(), "the MLP weights do not fit together");
    }

    void run(Pass& pass, int) const override {
        int inner = output_.inputs();
        pass.for_tokens([&](const Token&, int row, float*) {
            float* gate = pass.projected(row);
            input_.add_bias(pass.kernels(), gate, 0, 2 * inner);
            pass.kernels().activate(activation_, gate, gate + inner, inner);
            pass.prepare(output_, gate, row);
        });
    }

private:
    Activation activation_;
};

}  // namespace draftline
