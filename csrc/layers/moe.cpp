#include "moe.h"

#include <utility>

#include "runtime/require.h"

namespace draftline {

Moe::Moe(Linear router, Routing routing, Experts experts)
    : router_(std::move(router)), routing_(std::move(routing)), experts_(std::move(experts)),
      stride_(stride_for(std::max(experts_.gate_up.padded_outputs(), experts_.down.padded_outputs()))) {
    const Linear &gate_up = experts_.gate_up, &down = experts_.down;
    int count = router_.outputs();
    require(gate_up.experts() == count && down.experts() == count && int(routing_.scales.size()) == count &&
                (routing_.selection_bias.empty() || int(routing_.selection_bias.size()) == count),
            "the router must have one output for each expert");
    require(routing_.top_k > 0 && routing_.top_k <= count, "a token takes from one expert to all of them");
    require(gate_up.inputs() == inputs() && gate_up.outputs() == 2 * down.inputs() && routing_.norm.fits(inputs()) &&
                experts_.norm.fits(inputs()),
            "the experts' weights do not fit together");
}

void Moe::reserve(PassSizes& sizes) const {
    sizes.reserve_product(router_);
    sizes.reserve_token_scratch(inputs());
    sizes.reserve_thread_scratch(router_.outputs());
    sizes.reserve_experts(routing_.top_k, stride_, std::max(experts_.gate_up.prepared_bytes(), experts_.down.prepared_bytes()));
}

void Moe::read(const Pass& pass, const Token& token, int row, const float* input) const {
    float* normed = pass.scratch(token);
    routing_.norm.apply(pass.kernels(), input, normed, inputs());
    pass.prepare(router_, normed, row);
    experts_.norm.apply(pass.kernels(), input, normed, inputs());
}

// Of experts that tie, the one with the lower index comes first. `keys` is scratch.
void Moe::route(float* logits, float* keys, Route* routes) const {
    int count = router_.outputs();
    const Vector& bias = routing_.selection_bias;
    for (int expert = 0; expert < count; expert++) {
        float key = routing_.sigmoid ? sigmoid(logits[expert]) + (bias.empty() ? 0 : bias[expert]) : logits[expert];
        keys[expert] = std::isfinite(key) ? key : 0;
    }
    float largest = *std::max_element(logits, logits + count);
    auto score = [&](int expert) { return routing_.sigmoid ? sigmoid(logits[expert]) : maths::expf(logits[expert] - largest); };
    float chosen = 0;
    for (Route* route = routes; route < routes + routing_.top_k; route++) {
        route->expert = int(std::max_element(keys, keys + count) - keys);
        keys[route->expert] = -INFINITY;
        chosen += route->weight = score(route->expert);
    }
    float total = routing_.normalises ? chosen + (routing_.sigmoid ? 1e-6f : 0) : routing_.sigmoid ? 1 : 0;
    if (!routing_.normalises && !routing_.sigmoid)
        for (int expert = 0; expert < count; expert++) total += score(expert);
    for (Route* route = routes; route < routes + routing_.top_k; route++) route->weight *= routing_.scales[route->expert] / total;
}

// Gives each route its group and its row.
std::vector<RowGroup> Moe::group_by_expert(Route* routes, int count) const {
    std::vector<int> next(router_.outputs()), group_of(router_.outputs());
    for (int i = 0; i < count; i++) next[routes[i].expert]++;
    std::vector<RowGroup> groups;
    for (int expert = 0, first = 0; first < count; expert++) {
        group_of[expert] = int(groups.size());
        if (next[expert]) groups.push_back({expert, first, next[expert]});
        first += std::exchange(next[expert], first);
    }
    for (Route* route = routes; route < routes + count; route++)
        route->group = group_of[route->expert], route->row = next[route->expert]++;
    return groups;
}

void Moe::run(Pass& pass, int) const {
    const Kernels& kernels = pass.kernels();
    const Linear &gate_up = experts_.gate_up, &down = experts_.down;
    uint8_t* prepared = pass.experts().prepared.data();
    float* results = pass.experts().projected.data();
    Route* routes = routes_of(pass, 0);
    int count = int(pass.live().size()) * routing_.top_k, inner = down.inputs();

    pass.multiply(router_);
    pass.for_tokens([&](const Token& token, int row, float* keys) {
        router_.add_bias(kernels, pass.projected(token), 0, router_.outputs());
        route(pass.projected(token), keys, routes_of(pass, row));
    });
    std::vector<RowGroup> groups = group_by_expert(routes, count);
    pass.for_tokens([&](const Token& token, int row, float*) {
        const Route* own = routes_of(pass, row);
        gate_up.prepare(pass.scratch(token), prepared, groups[own->group], own->row);
        for (int rank = 1; rank < routing_.top_k; rank++)
            gate_up.copy_prepared(prepared, groups[own->group], own->row, groups[own[rank].group], own[rank].row);
    });
    gate_up.multiply(pass.pool(), prepared, groups.data(), int(groups.size()), results, stride_);
    pass.pool().run(count, [&](int index, int) {
        const Route& route = routes[index];
        float* gate = results + route.row * stride_;
        gate_up.add_bias(kernels, gate, 0, 2 * inner, route.expert);
        if (experts_.limit) kernels.clamped_swiglu(gate, gate + inner, experts_.alpha, experts_.limit, inner);
        else kernels.activate(experts_.activation, gate, gate + inner, inner);
        down.prepare(gate, prepared, groups[route.group], route.row);
    });
    down.multiply(pass.pool(), prepared, groups.data(), int(groups.size()), results, stride_);
}

float* Moe::result(const Pass& pass, const Token&, int row) const {
    float* sum = nullptr;
    for (int rank = 0; rank < routing_.top_k; rank++) {
        const Route& route = routes_of(pass, row)[rank];
        float* term = pass.experts().projected.data() + route.row * stride_;
        experts_.down.add_bias(pass.kernels(), term, 0, outputs(), route.expert);
        pass.kernels().scale(term, route.weight, outputs());
        if (sum) pass.kernels().add(sum, term, outputs());
        else sum = term;
    }
    return sum;
}

}  // namespace draftline
