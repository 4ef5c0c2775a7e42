// A tree of tokens, as arrays, with each token's slot in the cache of each model that has computed it.
#pragma once

#include <map>
#include <tuple>

#include "logits.h"

namespace draftline {

// Nodes are numbered parent first. The root is the last committed token, which no cache holds yet.
// A source is any number that stands for a model's cache, such as a drafter's.
class Tree {
public:
    static constexpr int kRoot = 0, kNone = -1;
    using Nodes = std::vector<int>;
    using Placed = std::tuple<Nodes, std::vector<int>, std::vector<int>>;  // nodes, tokens, and their parents' slots

    explicit Tree(int root_token) { reset(root_token); }

    virtual ~Tree() = default;

    virtual void reset(int root_token) {
        tokens_ = {root_token}, parents_ = {kNone}, depths_ = {0};
        for (auto& [source, slots] : slots_) slots.clear();
    }

    int size() const { return int(tokens_.size()); }
    int token(int node) const { return tokens_.at(node); }
    int parent(int node) const { return parents_.at(node); }
    int depth(int node) const { return depths_.at(node); }

    Path path(int node) const {
        Path path(depth(node));
        for (; node != kRoot; node = parents_[node]) path[depths_[node] - 1] = tokens_[node];
        return path;
    }

    int child(int node, int token) const {
        for (int other = node + 1; other < size(); other++)
            if (parents_[other] == node && tokens_[other] == token) return other;
        return kNone;
    }

    // Equal siblings share one node.
    virtual int add(int node, int token) {
        int child_depth = depth(node) + 1;
        if (int found = child(node, token); found != kNone) return found;
        tokens_.push_back(token), parents_.push_back(node), depths_.push_back(child_depth);
        return size() - 1;
    }

    bool is_placed(int source) { return slots_of(source)[kRoot] != kNone; }

    // Gives slots, from `first_slot` on, to these nodes and their ancestors if they have none. The root's parent is
    // `root_parent`. With `one_level`, it leaves out the nodes whose parents had no slot.
    Placed place(int source, const Nodes& wanted, int first_slot, int root_parent, bool one_level) {
        std::vector<int>& slots = slots_of(source);
        std::vector<bool> is_new(size());
        for (int node : wanted)
            for (; node != kNone && slots.at(node) == kNone; node = parents_[node])
                is_new[node] = !one_level || node == kRoot || slots[parents_[node]] != kNone;
        Placed placed;
        auto& [nodes, tokens, parents] = placed;
        for (int node = 0; node < size(); node++) {
            if (!is_new[node]) continue;
            slots[node] = first_slot++;
            nodes.push_back(node), tokens.push_back(tokens_[node]);
            parents.push_back(node == kRoot ? root_parent : slots[parents_[node]]);
        }
        return placed;
    }

    // The slots of the root and of the nodes along `tokens`, as far as they have any.
    std::vector<int> slots_along(int source, const Path& tokens) {
        std::vector<int>&slots = slots_of(source), found;
        for (int node = kRoot; node != kNone && slots[node] != kNone;) {
            found.push_back(slots[node]);
            node = found.size() > tokens.size() ? kNone : child(node, tokens[found.size() - 1]);
        }
        return found;
    }

private:
    std::vector<int>& slots_of(int source) {
        std::vector<int>& slots = slots_[source];
        slots.resize(size(), kNone);
        return slots;
    }

    std::vector<int> tokens_, parents_, depths_;
    std::map<int, std::vector<int>> slots_;
};

}  // namespace draftline
