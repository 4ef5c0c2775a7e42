// One request's logits processors and noise. The target's logits and its drafters' both go through them.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "noise.h"

namespace draftline {

// In order: bias, repetition, frequency and presence penalties, grammar, temperature, top-k, top-p and min-p.
// The repetition penalty counts the prompt, as in transformers; the other two do not, as in OpenAI's API.
class Sampler {
public:
    struct Options {
        double temperature, top_p, min_p;
        float repetition_penalty, presence_penalty, frequency_penalty;
        int top_k;  // 0 for all
        int vocab_size, min_tokens;
        std::optional<uint64_t> seed;  // without one there is no noise
        uint64_t choice;
        std::vector<int> eos_ids;  // masked until there are `min_tokens`, unless there is a grammar
        std::vector<int> prompt;   // its distinct tokens, sorted, if they are penalised
    };
    // A flag for each token that a grammar allows after a path. It must last until the next call.
    using Mask = std::function<const bool*(const Path&)>;

    Sampler(Options options, const Picks& biases, Mask mask);

    int vocab_size() const { return options_.vocab_size; }
    const bool* allowed(const Path& path) const { return mask_ ? mask_(path) : nullptr; }
    void commit(int token);

    // The next token: the argmax of the scores plus the noise. It is -1 if the logits are not finite.
    int sample(Logits row) const;
    // A drafter's likeliest tokens after a path. With the noise known, what is left to chance is the drafter's
    // error in the logits, so their probabilities are on the scale of the logits and not the temperature's.
    Picks likeliest(Logits row, const Path& path, size_t count) const;
    // What `sample` takes the argmax of, on the scale of the logits.
    double score(Logits row, int token) const;
    // Each token's probability after a path, or nothing if the logits are not finite.
    std::vector<double> distribution(Logits row, const Path& path) const;

private:
    struct Adjustment {
        float bias = 0;
        int count = 0;  // in the answer
    };

    float adjusted(int token, float logit, const Path& path) const;
    Logits processed(Logits row, const Path& path) const;
    float floor_of(const Peaks& peaks, float negligible) const;
    // The tokens whose perturbed logits may be within `window` of the best one's, and that best one.
    std::pair<Picks, Pick> perturbed(const Peaks& peaks, float floor, size_t depth, float window) const;

    Options options_;
    Mask mask_;
    bool has_penalties_;
    int generated_ = 0;
    std::unordered_map<int, Adjustment> adjustments_;
};

}  // namespace draftline
