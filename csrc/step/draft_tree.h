// All that one request's drafters have proposed in a step, with the probability that each token is accepted.
#pragma once

#include <memory>

#include "calibration.h"
#include "sampler.h"
#include "runtime/require.h"
#include "tree.h"

namespace draftline {

class DraftTree : public Tree {
public:
    static constexpr size_t kAlternatives = 4;  // taken from one proposal

    // A node where a drafter could be asked: its path's probability, and its best child's accept probability so far.
    using Prospect = std::tuple<int, double, float>;
    // For the root and each chosen node: its token, its parent, its depth, the source that gets the credit for it, and
    // its accept probability.
    using Draft = std::tuple<std::vector<int>, std::vector<int>, std::vector<int>, std::vector<int>, std::vector<float>>;

    // The `favoured` source gets the credit for every token that it proposed, even if another was surer.
    DraftTree(std::shared_ptr<Sampler> sampler, std::shared_ptr<Calibration> calibration, int favoured)
        : Tree(0), sampler_(std::move(sampler)), calibration_(std::move(calibration)), favoured_(favoured), nodes_(1) {}

    double floor = 0;          // the least path probability of a node at which drafters are asked
    std::vector<int> sources;  // those that take part, from the next step on

    const Sampler& sampler() const { return *sampler_; }
    void reset(int root_token) override;
    int add(int node, int token) override;
    // Begins a step. A draft may have `max_nodes` beside the root, and with `is_chain`, no branch.
    void start(int root_token, int max_nodes, int max_depth, bool is_chain);

    // Adds a drafter's tokens and their confidence under a node, unless it has already had its turn there.
    void propose(int source, int node, Picks picks);
    const std::vector<Proposal>& proposals(int node) const { return nodes_.at(node).proposals; }
    // Ends a drafter's turn at these nodes. Returns the highest accept probability among its tokens under each.
    std::vector<float> settle(int source, const Nodes& nodes);
    // The drafter has no more to say in this step.
    void retire(int source) { active_.erase(std::remove(active_.begin(), active_.end(), source), active_.end()); }
    // The nodes where a drafter has not had its turn, and where a child could still be among the chosen.
    Nodes frontier(int source);
    std::vector<Prospect> prospects(int source);
    // These nodes, and their ancestors where a drafter has not had its turn, parents first.
    Nodes with_ancestors(int source, const Nodes& nodes) const;

    // Proposes picks_after(path) at these nodes, and then at the frontier until none is left.
    template <class PicksAfter> void expand(int source, Nodes nodes, const PicksAfter& picks_after) {
        for (; !nodes.empty(); nodes = frontier(source))
            for (int node : nodes) propose(source, node, picks_after(path(node)));
    }

    // The path probabilities of the best nodes, which are the tokens that each is expected to add, highest first.
    std::vector<double> probabilities();
    // Chooses the root and the `count` best nodes for the target.
    Draft choose(int count);
    // The nodes that were chosen, in the order of the target's pass.
    const Nodes& chosen() const { return chosen_; }

    // Whether a drafter proposed this token at the root, or nothing if it had no turn.
    std::optional<bool> foresaw(int source, int token) const;
    // The committed tokens calibrate every proposal along their path, whether it was chosen or not.
    void learn(const Path& tokens);

private:
    struct Node {
        float accept = 1;        // given that its parent is accepted
        double probability = 1;  // of its whole path
        std::vector<int> asked{};
        std::vector<Proposal> proposals{};
    };

    bool was_asked(int source, int node) const;
    // Best first, without the root. A child is never likelier than its parent, so any number from the front are a tree.
    const Nodes& ranked();

    std::shared_ptr<Sampler> sampler_;
    std::shared_ptr<Calibration> calibration_;
    int favoured_, max_nodes_ = 0, max_depth_ = 0;
    bool is_chain_ = false, is_ranked_ = false;
    std::vector<Node> nodes_;
    std::vector<int> active_;
    Nodes ranked_, chosen_;
};

}  // namespace draftline
