// Turns drafters' confidence into accept probabilities, and learns from each committed token.
// It is a multinomial logistic model over the tokens proposed at a node, and "none of them".
#pragma once

#include <map>

#include "logits.h"

namespace draftline {

// One drafter's token at one node.
struct Proposal {
    int source, token;
    float log_odds;  // against all the tokens that the drafter did not propose
};

class Calibration {
public:
    // The accept probability of each distinct token.
    Picks probabilities(const std::vector<Proposal>& proposals) {
        Picks picks;
        for (auto [source, token, log_odds] : proposals) {
            auto pick = find(picks, token);
            if (pick == picks.end()) pick = picks.insert(pick, {token, 0});
            pick->second += weights_[source].bias + weights_[source].slope * log_odds;
        }
        float total = 1;
        for (Pick& pick : picks) total += pick.second = std::exp(std::min(pick.second, 12.f));
        for (Pick& pick : picks) pick.second /= total;
        return picks;
    }

    // One Newton step for each drafter. Steps are small where outcomes are mixed and large where they have all gone
    // one way, so trust is lost quickly, and won back quickly too.
    void learn(const std::vector<Proposal>& proposals, int actual) {
        Picks picks = probabilities(proposals);
        for (auto proposal = proposals.begin(); proposal != proposals.end();) {
            int source = proposal->source;
            auto& [bias, slope, ones, sum, squares] = weights_[source];
            float bias_gradient = 0, slope_gradient = 0;
            ones *= kMemory, sum *= kMemory, squares *= kMemory;
            for (; proposal != proposals.end() && proposal->source == source; ++proposal) {
                float probability = find(picks, proposal->token)->second, log_odds = proposal->log_odds;
                float variance = probability * (1 - probability), error = (proposal->token == actual) - probability;
                ones += variance, sum += variance * log_odds, squares += variance * log_odds * log_odds;
                bias_gradient += error, slope_gradient += error * log_odds;
            }
            float bias_evidence = ones + kBiasPrior, slope_evidence = squares + kSlopePrior;
            float determinant = bias_evidence * slope_evidence - sum * sum;
            bias += (slope_evidence * bias_gradient - sum * slope_gradient) / determinant;
            slope += (bias_evidence * slope_gradient - sum * bias_gradient) / determinant;
            bias = std::clamp(bias, -7.f, 7.f), slope = std::clamp(slope, 0.f, 3.f);
        }
    }

private:
    static constexpr float kMemory = 0.99f;                      // the share of the evidence that each token keeps
    static constexpr float kBiasPrior = 2.5f, kSlopePrior = 20;  // evidence that is always assumed, and bounds a step

    struct Weights {
        float bias = 0, slope = 1;  // at first, a drafter is taken at its word
        // Recent evidence: the sums of 1, the log-odds and their squares, each weighted by the variance of its outcome.
        float ones = 0, sum = 0, squares = 0;
    };

    static Picks::iterator find(Picks& picks, int token) {
        return std::find_if(picks.begin(), picks.end(), [&](Pick pick) { return pick.first == token; });
    }

    std::map<int, Weights> weights_;
};

}  // namespace draftline
