#include "draft_tree.h"

#include <numeric>
#include <set>

namespace draftline {

constexpr float kLeastResidual = 0.002f;  // a proposal always leaves this much for the tokens that it does not name

void DraftTree::reset(int root_token) {
    Tree::reset(root_token);
    nodes_.assign(1, Node());
    chosen_.clear();
    active_ = sources, is_ranked_ = false;
}

int DraftTree::add(int node, int token) {
    int added = Tree::add(node, token);
    nodes_.resize(size());
    is_ranked_ = false;
    return added;
}

void DraftTree::start(int root_token, int max_nodes, int max_depth, bool is_chain) {
    reset(root_token);
    max_nodes_ = std::max(max_nodes, 0), max_depth_ = max_depth, is_chain_ = is_chain;
}

void DraftTree::propose(int source, int node, Picks picks) {
    if (was_asked(source, node)) return;
    nodes_[node].asked.push_back(source);
    if (picks.empty() || depth(node) >= max_depth_) return;
    const bool* allowed = sampler_->allowed(path(node));
    auto is_unusable = [&](Pick pick) {
        auto [token, confidence] = pick;
        return token < 0 || token >= sampler_->vocab_size() || !(confidence > 0) || (allowed && !allowed[token]);
    };
    picks.erase(std::remove_if(picks.begin(), picks.end(), is_unusable), picks.end());
    keep_best(picks, kAlternatives);
    float residual = 1;
    for (Pick& pick : picks) residual -= pick.second = std::clamp(pick.second, 1e-4f, 1.f);
    for (auto [token, confidence] : picks)
        nodes_[node].proposals.push_back({source, token, std::log(confidence / std::max(residual, kLeastResidual))});
    for (auto [token, accept] : calibration_->probabilities(nodes_[node].proposals)) {
        int added = add(node, token);
        nodes_[added].accept = accept;
    }
}

std::vector<float> DraftTree::settle(int source, const Nodes& nodes) {
    std::vector<float> best;
    for (int node : nodes) {
        propose(source, node, {});
        best.push_back(0);
        for (const Proposal& proposal : nodes_[node].proposals)
            if (proposal.source == source) best.back() = std::max(best.back(), nodes_[child(node, proposal.token)].accept);
    }
    return best;
}

const Tree::Nodes& DraftTree::ranked() {
    if (std::exchange(is_ranked_, true)) return ranked_;
    for (int node = 1; node < size(); node++) nodes_[node].probability = nodes_[parent(node)].probability * nodes_[node].accept;
    ranked_.resize(size() - 1);
    std::iota(ranked_.begin(), ranked_.end(), 1);
    std::sort(ranked_.begin(), ranked_.end(), [&](int first, int second) {
        return std::pair(nodes_[first].probability, second) > std::pair(nodes_[second].probability, first);
    });
    if (is_chain_) {
        Nodes chain;
        for (int node : ranked_)
            if (parent(node) == (chain.empty() ? kRoot : chain.back())) chain.push_back(node);
        ranked_ = chain;
    }
    ranked_.resize(std::min<size_t>(ranked_.size(), max_nodes_));
    return ranked_;
}

Tree::Nodes DraftTree::frontier(int source) {
    Nodes found;
    if (!std::count(active_.begin(), active_.end(), source)) return found;
    const Nodes& best = ranked();
    for (int rank = 0; rank <= int(best.size()) && rank < max_nodes_; rank++) {
        int node = rank ? best[rank - 1] : kRoot;
        if (nodes_[node].probability < floor) break;
        if (depth(node) < max_depth_ && !was_asked(source, node)) found.push_back(node);
    }
    return found;
}

std::vector<DraftTree::Prospect> DraftTree::prospects(int source) {
    std::vector<Prospect> found;
    for (int node : frontier(source)) {
        float known = 0;
        for (const Proposal& proposal : nodes_[node].proposals)
            known = std::max(known, nodes_[child(node, proposal.token)].accept);
        found.emplace_back(node, nodes_[node].probability, known);
    }
    return found;
}

Tree::Nodes DraftTree::with_ancestors(int source, const Nodes& nodes) const {
    std::set<int> found;
    for (int node : nodes)
        for (; node != kNone && !was_asked(source, node); node = parent(node)) found.insert(node);
    return {found.begin(), found.end()};
}

std::vector<double> DraftTree::probabilities() {
    std::vector<double> found;
    for (int node : ranked()) found.push_back(nodes_[node].probability);
    return found;
}

DraftTree::Draft DraftTree::choose(int count) {
    require(chosen_.empty(), "a step has one draft");
    Nodes best = ranked(), waiting{kRoot};
    best.resize(std::clamp<int>(count, 0, int(best.size())));
    std::vector<int> tokens, parents;
    // Depth first, so that the likeliest path lies in order and a cache need not move it to keep it.
    while (!waiting.empty()) {
        int node = waiting.back();
        waiting.pop_back();
        parents.push_back(int(std::find(chosen_.begin(), chosen_.end(), parent(node)) - chosen_.begin()) - (node == kRoot));
        chosen_.push_back(node), tokens.push_back(token(node));
        std::copy_if(best.rbegin(), best.rend(), std::back_inserter(waiting), [&](int other) { return parent(other) == node; });
    }
    std::vector<int> depths{0}, credited{kNone};
    std::vector<float> accepts{1};
    for (int node : chosen_) {
        if (node == kRoot) continue;
        std::pair<float, int> surest{-INFINITY, kNone};
        for (auto [source, proposed, log_odds] : nodes_[parent(node)].proposals)
            if (float claim = source == favoured_ ? INFINITY : log_odds; proposed == token(node) && claim > surest.first)
                surest = {claim, source};
        depths.push_back(depth(node)), credited.push_back(surest.second), accepts.push_back(nodes_[node].accept);
    }
    return {tokens, parents, depths, credited, accepts};
}

std::optional<bool> DraftTree::foresaw(int source, int token) const {
    if (!was_asked(source, kRoot)) return {};
    const std::vector<Proposal>& proposals = nodes_[kRoot].proposals;
    return std::any_of(proposals.begin(), proposals.end(),
                       [&](const Proposal& proposal) { return proposal.source == source && proposal.token == token; });
}

void DraftTree::learn(const Path& tokens) {
    for (int node = kRoot, index = 0; node != kNone && index < int(tokens.size()); node = child(node, tokens[index++]))
        calibration_->learn(nodes_[node].proposals, tokens[index]);
}

bool DraftTree::was_asked(int source, int node) const {
    const std::vector<int>& asked = nodes_.at(node).asked;
    return std::count(asked.begin(), asked.end(), source);
}

}  // namespace draftline
